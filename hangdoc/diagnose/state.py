"""One rank: where it is in the step, what it waits for, and whether it moved."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from hangdoc.diagnose import meaning, motion
from hangdoc.diagnose.code.index import CodeIndex
from hangdoc.diagnose.meaning import Role
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Snapshot
from hangdoc.evidence.values import Value

State = Literal["collective", "device", "rendezvous", "running", "sleeping", "blocked", "prompt", "stopped", "unknown"]
Variables = dict[str, Value]

_ASLEEP_SHARE = 0.03


@dataclass
class RankState:
    rank: Rank
    frames: list[Frame] = field(default_factory=list)  # of the working thread, innermost first
    variables: list[Variables] = field(default_factory=list)  # one for each frame
    thread: str | None = None
    state: State = "unknown"
    operation: str | None = None
    still_seconds: float = 0.0
    still_samples: int = 0
    moved: bool = False  # at any time in the samples
    busy: bool = False  # it, or a child of it, computes or moves data
    asleep: bool = False  # every sample in this place finds it off the CPU

    @property
    def id(self) -> str:
        return self.rank.id

    @property
    def last(self) -> Sample | None:
        return self.rank.samples[-1] if self.rank.samples else None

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


def rank_state(snapshot: Snapshot, code: CodeIndex, rank: Rank, native_frames: dict[str, list[str]]) -> RankState:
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
    still = rank.samples[motion.still_since(snapshot, rank.samples) :]
    found.still_samples, found.still_seconds = len(still), last.time - still[0].time
    found.moved = len(still) < len(rank.samples)
    first = still[0] if len(still) > 1 else rank.samples[0]
    share = motion.cpu_share(first, last)
    spinning = share > motion.BUSY_SHARE or all(sample.state == "R" for sample in still)
    found.busy = spinning or motion.children_work(first, last) or motion.moves_data(first, last)
    found.asleep = share < _ASLEEP_SHARE and all(sample.state == "S" for sample in still)
    native = [name for thread in threads for name in native_frames.get(thread.stack, [])]
    found.state, found.operation = _activity(found, last, code, native, spinning)
    return found


def _activity(
    rank: RankState, last: Sample, code: CodeIndex, native: list[str], spinning: bool
) -> tuple[State, str | None]:
    if last.state in ("T", "t"):
        return "stopped", None
    if not rank.frames:
        return "unknown", None
    innermost = next((frame for frame in rank.frames if meaning.role(frame) is not Role.WRAPPER), rank.frames[0])
    known = meaning.meaning(innermost)
    line = (code.line(innermost.file, innermost.line) or "") if meaning.is_user_code(innermost) else ""
    if Role.PROMPT in rank.roles or (meaning.PROMPT_IN_SOURCE.search(line) and not spinning):
        return "prompt", None
    if known and known.role in (Role.COLLECTIVE, Role.POINT_TO_POINT):
        return "collective", known.operation
    if known and known.role is Role.RENDEZVOUS:
        return "rendezvous", None
    for call, operation in meaning.NATIVE_WAITS:
        if any(map(call.search, native)):
            return "collective", operation
    if (known and known.role is Role.DEVICE_WAIT) or (spinning and _spins_on_gpu(rank, innermost, line)):
        return "device", None
    if rank.busy:
        return "running", None
    if "nanosleep" in last.kernel_wait or meaning.SLEEP_IN_SOURCE.search(line):
        return "sleeping", None
    return "running" if rank.still_samples == 1 else "blocked", None


def _spins_on_gpu(rank: RankState, innermost: Frame, line: str) -> bool:
    """NCCL calls return at once. The rank rests later, at 100% CPU, in whatever next needs the GPU's result."""
    if not rank.rank.uses_cuda or rank.still_samples == 1 or rank.roles & {Role.DATA_LOADING, Role.HOST_WORK}:
        return False
    if meaning.is_user_code(innermost):
        return rank.phase is not None or bool(meaning.DEVICE_WAIT_IN_SOURCE.search(line))
    return meaning.origin(innermost) == "framework"
