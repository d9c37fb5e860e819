"""One rank: where it is in the step, what it waits for, and whether it moved."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal

from hangdoc.diagnose import meaning, motion
from hangdoc.diagnose.code.index import CodeIndex
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.work import BUSY_SHARE, Interval, Work
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Snapshot, Thread
from hangdoc.evidence.values import Value

State = Literal[
    "collective", "device", "rendezvous", "running", "sleeping", "blocked", "prompt", "stopped", "unknown",
    "idle",  # a Ray worker without a call
    "ray",  # in ray.get() or the like
]  # fmt: skip
Variables = dict[str, Value]

_ASLEEP_SHARE = 0.03
_ASLEEP_WITH_OTHER_THREADS_SHARE = 0.25
# Work comes in bursts, so a rank is busy if it worked between any of its last few samples.
_BUSY_INTERVALS = 3
_ENDLESS_KERNEL_PERCENT = 95


@dataclass
class RankState:
    rank: Rank
    frames: list[Frame] = field(default_factory=list)  # of the working thread, innermost first
    variables: list[Variables] = field(default_factory=list)  # one for each frame
    native: list[str] = field(default_factory=list)
    awaits: str | None = None
    batch: Value | None = None  # the model's arguments, of a rank as it was in an earlier pass
    thread: str | None = None
    state: State = "unknown"
    operation: str | None = None
    still_seconds: float = 0.0  # in one place
    still_samples: int = 0
    quiet_seconds: float = 0.0  # in one place and without work: no progress of any kind
    quiet_samples: int = 0
    quiet_since: float = 0.0  # the time of the first of those samples
    moved: bool = False  # at any time in the samples
    work: Work | None = None
    polls: bool = False  # in a loop that does nothing else
    asleep: bool = False  # every sample in this place finds it off the CPU

    @property
    def id(self) -> str:
        return self.rank.id

    @property
    def last(self) -> Sample | None:
        return self.rank.samples[-1] if self.rank.samples else None

    @property
    def busy(self) -> bool:
        return self.work is not None

    @property
    def readable(self) -> bool:
        return bool(self.frames)

    @property
    def waits(self) -> bool:
        """For other ranks, as far as can be told: a wait on the device may be for its own kernels."""
        return self.state in ("collective", "device", "rendezvous")

    @cached_property
    def roles(self) -> set[Role | None]:
        return {meaning.role(frame) for frame in self.frames}

    @property
    def user_frames(self) -> list[tuple[Frame, Variables]]:
        return [pair for pair in zip(self.frames, self.variables, strict=True) if meaning.is_user_code(pair[0])]

    @property
    def phase(self) -> Literal["forward", "backward", "step"] | None:
        if self.roles & {Role.AUTOGRAD, Role.ENGINE_BACKWARD}:
            return "backward"
        if Role.OPTIMIZER_STEP in self.roles:
            return "step"
        return "forward" if Role.MODULE_CALL in self.roles else None


def rank_state(snapshot: Snapshot, code: CodeIndex, rank: Rank, unwound: dict[str, Thread]) -> RankState:
    found = RankState(rank)
    if not rank.samples:
        return found
    last = rank.samples[-1]
    threads = motion.working_threads(snapshot, last)
    for thread in threads:
        frames = snapshot.stacks[thread.stack]
        found.frames += frames
        found.variables += [thread.locals.get(index, {}) for index in range(len(frames))]
        found.thread = thread.name or ("MainThread" if thread.main else None)
    alike = [unwound[thread.stack] for thread in threads if thread.stack in unwound]
    found.native = [name for thread in alike for name in thread.native]
    found.awaits = next((thread.awaits for thread in alike if thread.awaits), None)
    found.polls = motion.polling(snapshot, found.frames) is not None
    still = rank.samples[motion.still_since(snapshot, rank) :]
    found.still_samples, found.still_seconds = len(still), last.time - still[0].time
    found.moved = len(still) < len(rank.samples)
    window = Interval(snapshot, still[0] if len(still) > 1 else rank.samples[-2:][0], last)
    # A busy thread beside the working one may be about to make the call that the others wait for.
    off_the_cpu = window.cpu_share < _ASLEEP_SHARE and window.whole_cpu_share < _ASLEEP_WITH_OTHER_THREADS_SHARE
    found.asleep = off_the_cpu and all(sample.state == "S" for sample in still)
    found.state, found.operation = _activity(found, last, code, window.computes)
    if found.state != "stopped" and motion.ray_tasks(snapshot, last) == []:
        found.state, found.operation = "idle", None
    _add_work(found, snapshot, still, window)
    return found


def _add_work(rank: RankState, snapshot: Snapshot, still: list[Sample], window: Interval) -> None:
    done = [_work(rank, Interval(snapshot, *pair)) for pair in pairwise(still)]
    quiet_from = max((index + 1 for index, work in enumerate(done) if work), default=0)
    rank.quiet_samples, rank.quiet_since = len(still) - quiet_from, still[quiet_from].time
    rank.quiet_seconds = still[-1].time - rank.quiet_since
    rank.work = next(filter(None, reversed(done[-_BUSY_INTERVALS:])), None) if done else _work(rank, window)
    if rank.state in ("blocked", "sleeping") and rank.busy and not rank.polls:
        rank.state = "running"


def _work(rank: RankState, interval: Interval) -> Work | None:
    """Ray's own threads send and log all the time. Any thread may be at work for an actor that has no call."""
    work = interval.work(rank.waits)
    if rank.state not in ("idle", "ray") or work in ("cpu", "gpu", "child"):
        return work
    return "cpu" if interval.whole_cpu_share > BUSY_SHARE else interval.work(waits_for_ranks=True)


def _activity(rank: RankState, last: Sample, code: CodeIndex, spinning: bool) -> tuple[State, str | None]:
    if motion.is_stopped(last):
        return "stopped", None
    if not rank.frames:
        return "unknown", None
    innermost = meaning.innermost(rank.frames)
    known = meaning.meaning(innermost)
    line = (code.line(innermost.file, innermost.line) or "") if meaning.is_user_code(innermost) else ""
    if Role.PROMPT in rank.roles or (meaning.PROMPT_IN_SOURCE.search(line) and not spinning):
        return "prompt", None
    if known and known.role in (Role.COLLECTIVE, Role.POINT_TO_POINT):
        return "collective", known.operation
    if known and known.role is Role.RENDEZVOUS:
        return "rendezvous", None
    for call, operation in meaning.NATIVE_WAITS:
        if any(map(call.search, rank.native)):
            return "collective", operation
    if rank.awaits or (not spinning and _awaits_a_request(rank, line)):
        return "collective", rank.awaits
    if (known and known.role is Role.DEVICE_WAIT) or (spinning and _spins_on_gpu(rank, last, innermost, line)):
        return "device", None
    if motion.ray_wait(rank.frames) is not None:
        return "ray", None
    if Role.FILE_LOCK in rank.roles and rank.still_samples > 1:  # it sleeps between its tries
        return "blocked", None
    if rank.polls or "nanosleep" in last.kernel_wait or meaning.SLEEP_IN_SOURCE.search(line):
        return "sleeping", None
    return "running" if rank.still_samples == 1 else "blocked", None


def _awaits_a_request(rank: RankState, line: str) -> bool:
    """That wait is in C++, so only the user's line shows it."""
    waited = meaning.REQUEST_WAIT_IN_SOURCE.search(line)
    request = rank.variables[0].get(waited["name"] or "") if waited else None
    return waited is not None and (not waited["name"] or (request is not None and request.type == "Work"))


def _spins_on_gpu(rank: RankState, last: Sample, innermost: Frame, line: str) -> bool:
    """NCCL calls return at once. The rank rests later, at 100% CPU, in whatever next needs the GPU's result."""
    if not rank.rank.uses_cuda or rank.still_samples == 1 or Role.DATA_LOADING in rank.roles:
        return False
    # While the host works on one line, it launches nothing. So a kernel that never ends is what it waits for.
    kernel_runs_on = last.gpu is not None and last.gpu.least_kernel_percent >= _ENDLESS_KERNEL_PERCENT
    if tasks := meaning.host_tasks(rank.frames):
        return kernel_runs_on and tasks[0] == "saving"  # which copies from the GPU
    if kernel_runs_on or (last.gpu and last.gpu.kernel_percent == 0):
        return kernel_runs_on
    if meaning.is_user_code(innermost):
        return rank.phase is not None or bool(meaning.DEVICE_WAIT_IN_SOURCE.search(line))
    return meaning.origin(innermost) == "framework"
