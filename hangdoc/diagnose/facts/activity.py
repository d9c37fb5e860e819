"""What a rank is doing, from its samples."""

from __future__ import annotations

from itertools import pairwise

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts import engines, motion
from hangdoc.diagnose.facts.pauses import only_polls
from hangdoc.diagnose.facts.records import is_on_a_device, queue_of, record_of
from hangdoc.diagnose.facts.work import BUSY_SHARE, ENDLESS_KERNEL_PERCENT, Interval
from hangdoc.diagnose.frameworks.engines import idle_loop
from hangdoc.diagnose.frameworks.names import (
    DEVICE_WAIT_IN_SOURCE,
    PROMPT_IN_SOURCE,
    REQUEST_WAIT_IN_SOURCE,
    SLEEP_IN_SOURCE,
)
from hangdoc.diagnose.frameworks.pytorch import NATIVE_WAITS
from hangdoc.diagnose.model.engines import Stance
from hangdoc.diagnose.model.rank import RankState, State, Variables, Work
from hangdoc.diagnose.model.roles import CALLS, Role
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Snapshot, Thread

_ASLEEP_SHARE = 0.03
_SHARE_OF_A_GROUP = 0.005  # each of gloo's has a thread that wakes on a timer, and an engine makes many
_ASLEEP_WITH_OTHER_THREADS_SHARE = 0.25
# Work comes in bursts, so a rank is busy if it worked between any of its last few samples.
_BUSY_INTERVALS = 3


def rank_state(snapshot: Snapshot, code: CodeIndex, rank: Rank, unwound: dict[str, Thread]) -> RankState:
    found = RankState(rank)
    if not rank.samples:
        return found
    last = rank.samples[-1]
    threads = motion.working_threads(snapshot, last)
    for thread in threads:
        frames = snapshot.stacks[thread.stack]
        variables = [thread.locals.get(index, {}) for index in range(len(frames))]
        put_at(found, found.frames + frames, found.variables + variables)
        found.thread = thread.name or ("MainThread" if thread.main else None)
    alike = [unwound[thread.stack] for thread in threads if thread.stack in unwound]
    found.native = [name for thread in alike for name in thread.native]
    found.awaits = next((thread.awaits for thread in alike if thread.awaits), None)
    found.record = record_of(rank)
    found.polls = motion.polling(snapshot, found.frames) is not None
    still = rank.samples[motion.still_since(snapshot, rank) :]
    found.still_samples, found.still_seconds = len(still), last.time - still[0].time
    found.moved = len(still) < len(rank.samples)
    window = Interval(snapshot, still[0] if len(still) > 1 else rank.samples[-2:][0], last)
    # A busy thread beside the working one may be about to make the call that the others wait for.
    of_gloo = sum(group.backend == "gloo" for group in rank.process_groups[1:])
    is_calm = window.cpu_share < _ASLEEP_SHARE + _SHARE_OF_A_GROUP * of_gloo
    off_the_cpu = is_calm and window.whole_cpu_share < _ASLEEP_WITH_OTHER_THREADS_SHARE
    # The first may catch it on its way into the wait, and is kept for as long as it stays.
    found.asleep = off_the_cpu and all(sample.state == "S" for sample in still[1:] or still)
    found.state, found.operation = _activity(found, last, code, window.computes)
    if found.state != "stopped" and motion.ray_tasks(snapshot, last) == []:
        found.state, found.operation = "idle", None
    window.leaves_the_job = engines.leaves_the_job(found)
    _add_engines_state(found, snapshot, last, window.leaves_the_job)
    _add_work(found, snapshot, still, window)
    if engines.is_overdue(found) and (own := engines.state_of(found)):
        found.work, found.quiet_since, found.quiet_samples = None, rank.samples[0].time, len(rank.samples)
        found.still_seconds, found.still_samples = own.step_seconds, len(rank.samples)
        found.quiet_seconds = own.step_seconds
    return found


def _add_engines_state(rank: RankState, snapshot: Snapshot, last: Sample, leaves_the_job: bool) -> None:
    if rank.state in ("stopped", "prompt"):
        return
    if motion.is_idle_in_an_engine(last, rank.frames):
        rank.state, rank.operation = "idle", None
    elif engines.is_a_worker(rank) and engines.stance_of(rank) is Stance.AWAITS_WEIGHTS:
        rank.state = "weights"
    elif leaves_the_job and engines.awaits_an_engine(snapshot, rank):
        rank.state = "engine"


def put_at(rank: RankState, frames: list[Frame], variables: list[Variables]) -> None:
    rank.frames, rank.variables, rank.roles = frames, variables, set(map(frameworks.role, frames))
    rank.user_frames = [pair for pair in zip(frames, variables, strict=True) if frameworks.is_user_code(pair[0])]


def _add_work(rank: RankState, snapshot: Snapshot, still: list[Sample], window: Interval) -> None:
    done = [_work(rank, Interval(snapshot, *pair, window.leaves_the_job)) for pair in pairwise(still)]
    quiet_from = max((index + 1 for index, work in enumerate(done) if work), default=0)
    rank.quiet_samples, rank.quiet_since = len(still) - quiet_from, still[quiet_from].time
    rank.quiet_seconds = still[-1].time - rank.quiet_since
    rank.work = next(filter(None, reversed(done[-_BUSY_INTERVALS:])), None) if done else _work(rank, window)
    if rank.state in ("blocked", "sleeping") and rank.busy and not rank.polls:
        rank.state = "running"


def _work(rank: RankState, interval: Interval) -> Work | None:
    """Ray's own threads send and log all the time. Any thread may be at work for an actor that has no call."""
    if rank.state == "idle" and idle_loop(rank.frames) is not None:  # it may spin, and its ranks talk
        return "gpu" if interval.work(waits_for_ranks=True) == "gpu" else None
    if rank.state in ("engine", "weights"):  # its children may be the engine, which spins when idle
        computes = interval.computes and not rank.rank.uses_cuda and not only_polls(interval.snapshot, rank.frames)
        return interval.work(waits_for_ranks=True) or ("cpu" if computes else None)
    work = interval.work(rank.waits)
    if rank.state not in ("idle", "ray") or work in ("cpu", "gpu", "child"):
        return work
    return "cpu" if interval.whole_cpu_share > BUSY_SHARE else interval.work(waits_for_ranks=True)


def _activity(rank: RankState, last: Sample, code: CodeIndex, spinning: bool) -> tuple[State, str | None]:
    if motion.is_stopped(last):
        return "stopped", None
    if not rank.frames:
        return "unknown", None
    innermost = frameworks.innermost(rank.frames)
    known = frameworks.meaning(innermost)
    line = code.line_of(innermost) if frameworks.is_user_code(innermost) else ""
    if Role.PROMPT in rank.roles or (PROMPT_IN_SOURCE.search(line) and not spinning):
        return "prompt", None
    if known and known.role in CALLS:
        return "collective", known.operation
    if known and known.role is Role.RENDEZVOUS:
        return "rendezvous", None
    for call, operation in NATIVE_WAITS:
        if any(map(call.search, rank.native)):
            return "collective", operation
    if rank.awaits or (not spinning and _awaits_a_request(rank, line)):
        return "collective", rank.awaits
    in_backward = known is not None and known.role is Role.AUTOGRAD
    if (on_the_host := [op for op in rank.record.ops if not op.on_device]) and in_backward and not spinning:
        return "collective", on_the_host[0].operation
    # There autograd's own thread spins, and shows no frame.
    spins = spinning or (in_backward and _has_an_op_on_its_gpu(rank))
    if (known and known.role is Role.DEVICE_WAIT) or (spins and _spins_on_gpu(rank, last, innermost, line)):
        return "device", None
    if motion.ray_wait(rank.frames) is not None:
        return "ray", None
    if Role.FILE_LOCK in rank.roles and rank.still_samples > 1:  # it sleeps between its tries
        return "blocked", None
    if rank.polls or "nanosleep" in last.kernel_wait or SLEEP_IN_SOURCE.search(line):
        return "sleeping", None
    return "running" if rank.still_samples == 1 else "blocked", None


def _awaits_a_request(rank: RankState, line: str) -> bool:
    """That wait is in C++, so only the user's line shows it."""
    waited = REQUEST_WAIT_IN_SOURCE.search(line)
    request = rank.variables[0].get(waited["name"] or "") if waited else None
    return waited is not None and (not waited["name"] or (request is not None and request.type == "Work"))


def _spins_on_gpu(rank: RankState, last: Sample, innermost: Frame, line: str) -> bool:
    """NCCL calls return at once. The rank rests later, at 100% CPU, in whatever next needs the GPU's result."""
    if not rank.rank.uses_cuda or rank.still_samples == 1 or Role.DATA_LOADING in rank.roles:
        return False
    may_copy = (
        not (tasks := frameworks.host_tasks(rank.frames)) or tasks[0] == "saving" or frameworks.may_copy(rank.frames)
    )
    if _has_an_op_on_its_gpu(rank) and may_copy and not (last.gpu and last.gpu.kernel_percent == 0):
        return True
    # While the host works on one line, it launches nothing. So a kernel that never ends is what it waits for.
    kernel_runs_on = last.gpu is not None and last.gpu.least_kernel_percent >= ENDLESS_KERNEL_PERCENT
    if tasks:
        return kernel_runs_on and may_copy
    if kernel_runs_on or (last.gpu and last.gpu.kernel_percent == 0):
        return kernel_runs_on
    if frameworks.is_user_code(innermost):
        return rank.phase is not None or bool(DEVICE_WAIT_IN_SOURCE.search(line))
    return frameworks.origin(innermost) == "framework"


def _has_an_op_on_its_gpu(rank: RankState) -> bool:
    return any(group.has_an_open_call and is_on_a_device(group.key) for group in rank.rank.process_groups)


def mark_those_behind_their_device(ranks: list[RankState]) -> None:
    """While others wait in an op, these have none open, or their own device shows that it has not got to theirs."""
    waiting = [rank for rank in ranks if rank.waits and rank.record.on_device]
    some_idle = any(rank.work != "gpu" for rank in waiting)
    begun = {key for rank in waiting for key, has_started in _starts(rank) if has_started}
    for rank in (rank for rank in ranks if waiting and rank.waits and rank.record.is_whole):
        if not rank.record.on_device:
            rank.behind_its_device = rank.state == "device"
        else:
            late = any(key in begun and not has_started for key, has_started in _starts(rank))
            is_in_none = not any(has_started for _, has_started in _starts(rank))
            rank.behind_its_device = (late and is_in_none) or (rank.work == "gpu" and some_idle)


def _starts(rank: RankState) -> list[tuple[tuple[str, int | None], bool]]:
    """Of the oldest open op in each queue. Without TORCH_NCCL_ENABLE_TIMING none is ever seen to start."""
    groups = (group for group in rank.rank.process_groups if group.has_an_open_call)
    return [((queue_of(each), each.completed), (each.started or 0) > (each.completed or 0)) for each in groups]
