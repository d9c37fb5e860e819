"""Where the waits of the ranks in the files end, and what the stacks there show."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from itertools import takewhile

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core import roots
from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.describe import in_order
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.facts.logged_waits import attendance
from hangdoc.diagnose.facts.logs import AT_THE_STORE, CHECKS
from hangdoc.diagnose.facts.pasted import is_dumped
from hangdoc.diagnose.facts.timeouts import stall_seconds
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.frameworks import awaits_batch, build_in, pasted
from hangdoc.diagnose.model.ops import Basis
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import TRAINING, Role
from hangdoc.evidence.snapshot import Frame

_QUIET_WORK_SECONDS = 7200
_NOT_HELD = ("prompt", "idle", "engine", "weights")


class Held(Enum):
    """By what a rank is held that waits for no other."""

    LOCK_FILE = auto()
    COMPILER = auto()
    LOADER = auto()
    ITERATOR = auto()  # one that is not a DataLoader, and waits for a queue
    THREAD = auto()
    CHILD = auto()
    SOCKET = auto()
    WORK = auto()
    UNKNOWN = auto()  # asleep in a call that shows no frame


@once_per_case
def roots_of(case: Case) -> list[Root]:
    logs = case.logs
    if (has_crashed(case) or was_at_work(case)) and not (logs.timed_out or logs.ops or logs.events("heartbeat")):
        return [Root(At.NOTHING)]  # its tracebacks show where the ranks were ended, and no wait
    found, seen = roots.roots(wait_graph(case)), attendance(case)
    first = found[0]
    if first.at is At.NOTHING and (logs.timed_out or seen.rest_on_their_gpus):
        found = [first := Root(At.UNSEEN)]
    if first.at is At.UNSEEN and seen.each_group_lacks_a_member:
        return [roots.in_a_circle(wait_graph(case))]
    if first.at is At.TRANSPORT and not (case.snapshot.world_size or logs.has_a_desync_report):
        return [replace(first, basis=Basis.GUESSED)]  # the log may be one host's
    # Without a waiter's number there is no edge, but the ranks that are missing may be known all the same.
    if first.at is At.UNSEEN or (first.at is At.NOTHING and (seen.mute or logs.leads)):
        if named := seen.stated - seen.dumped:
            return [replace(first, at=At.ABSENT, basis=Basis.INFERRED, ids=tuple(in_order(named)))]
        if named := seen.silent - seen.dumped or seen.without_a_stack:
            return [replace(first, at=At.ABSENT, ids=tuple(in_order(named)))]
    return found


@once_per_case
def has_crashed(case: Case) -> bool:
    """A launcher reports a failure after Ctrl-C too, and the tracebacks then show where the job hung."""
    logs = case.logs
    stated = logs.events("raised", "killed", "loader-timeout", "gpu-fault", "store-lost", *CHECKS)
    stated += [] if case.readable else logs.events("failed", "peer-lost")
    # A job that is there for hours after an error has not ended by it.
    lingers = has_stalled(case) and (logs.events("time-limit") or not logs.events("failed"))
    return bool(logs.deaths or stated) and not (lingers or _has_a_dump(case))


def was_at_work(case: Case) -> bool:
    """When it was ended from outside. A dump may be of an earlier time."""
    return case.logs.was_cut_off_at_work and not _has_a_dump(case)


@once_per_case
def just_stops(case: Case) -> bool:
    """The log has no error, no timeout and no stack of a rank."""
    logs = case.logs
    has_trouble = logs.timed_out or logs.ops or logs.events("heartbeat", *AT_THE_STORE) or has_crashed(case)
    return not (has_trouble or any(rank.last for rank in case.ranks) or logs.read.profile)


@once_per_case
def gave_up_on_a_first_call(case: Case) -> bool:
    """In a group's first collective the ranks wait at the store for its first rank. They have joined by then."""
    logs = case.logs
    in_a_call = logs.events("setup-timeout") or any(rank.operation for rank in case.readable)
    return bool(in_a_call and logs.events("store-timeout")) and not logs.events("clients-missing", "exit-barrier")


def lasts(case: Case) -> bool:
    """Any rank of a healthy job is seen in a loader or at a socket now and then."""
    return case.logs.timed_out or has_stalled(case) or bool(case.logs.read.repeated)


def _has_a_dump(case: Case) -> bool:
    return any(map(is_dumped, case.ranks))


def absent(root: Root) -> list[str]:
    return list(root.ids) if root.at is At.ABSENT else []


def absent_in_sight(case: Case, root: Root) -> list[RankState]:
    return [case.by_id[id] for id in absent(root) if id in case.by_id]


def absent_and_leaving(case: Case, root: Root) -> list[str]:
    return [rank.id for rank in absent_in_sight(case, root) if teardown_of(case, rank)]


def awaits_a_rank(root: Root) -> bool:
    """In sight or not."""
    return root.at in (At.ABSENT, At.UNSEEN)


def without_a_stack(case: Case, root: Root) -> bool:
    """So that only the log can say what holds the awaited ranks."""
    ranks = absent_in_sight(case, root)
    return awaits_a_rank(root) and not any(rank.readable or rank.behind_its_device for rank in ranks)


def ends_without_a_stack(case: Case, root: Root) -> bool:
    """So that what it said last may be the cause. That is also how a healthy log looks for a moment."""
    is_quiet = root.at is At.NOTHING and not (has_crashed(case) or case.logs.was_cut_off_at_work)
    return is_quiet or without_a_stack(case, root)


@once_per_case
def has_stalled(case: Case) -> bool:
    """By the log's own times. Start-up, a save and an evaluation can be silent for far longer than a step."""
    logs = case.logs
    has_a_pace = logs.timing.longest_pause is not None or logs.events("finished", "engine-wait")
    is_quiet_work = not has_a_pace or logs.ends_in("saving", "finished") or logs.ends_in("evaluating", "finished")
    least = max(stall_seconds(case), _QUIET_WORK_SECONDS * is_quiet_work)
    return (logs.timing.silence or 0) >= least and not logs.timing.may_be_a_zone


def held(case: Case, root: Root, by: Held) -> list[RankState]:
    """With nobody waiting, any rank's stack may show the cause."""
    if root.at not in (At.ABSENT, At.UNSEEN, At.NOTHING) or (
        root.at is At.NOTHING and (has_crashed(case) or was_at_work(case))
    ):
        return []
    ids = attendance(case).free
    return [rank for rank in _held(case).get(by, []) if rank.id in ids]


@once_per_case
def _held(case: Case) -> dict[Held | None, list[RankState]]:
    free = (rank for rank in case.readable if not (rank.waits or rank.behind_its_device or rank.state in _NOT_HELD))
    return by_key((_held_by(case, rank), rank) for rank in free if not teardown_of(case, rank))


def _held_by(case: Case, rank: RankState) -> Held | None:
    inner = {frameworks.role(frame) for frame in rank.frames[:3]}
    if Role.FILE_LOCK in rank.roles:
        return Held.LOCK_FILE
    if build_in(rank.frames):
        return Held.COMPILER
    if any(map(awaits_batch, rank.frames)):
        return Held.LOADER
    if rank.frames[0].function == "_try_wait" and rank.rank.rank is None and not rank.roles & TRAINING:
        return None  # so does the script that launched the job
    if not rank.user_frames and any(frame.function == "_bootstrap_inner" for frame in rank.frames):
        return None  # a library's thread, in a paste that lacks the main one
    caller = frameworks.caller(rank.frames) or rank.frames[0]
    if inner & {Role.THREAD_WAIT, Role.CHILD_WAIT} and pasted.HANDS_OUT_BATCHES.fullmatch(caller.function):
        return Held.ITERATOR
    if Role.CHILD_WAIT in inner:
        return Held.CHILD
    takes_a_lock = pasted.TAKES_A_LOCK.search(case.code.line_of(rank.frames[0]))
    if (
        inner & {Role.THREAD_WAIT, Role.POOL_WAIT}
        or takes_a_lock
        or any(map(pasted.NATIVE_MUTEX.fullmatch, rank.native[:3]))
    ):
        return Held.THREAD
    if inner & {Role.SOCKET_WAIT, Role.FILE_WAIT} or pasted.DOWNLOADS.match(rank.frames[0].short_file):
        return Held.SOCKET
    is_known = frameworks.host_tasks(rank.frames) or rank.state == "sleeping" or Role.DATA_LOADING in rank.roles
    if is_known or (not case.on_gpus and rank.state == "running"):
        return Held.WORK
    return Held.UNKNOWN if rank.state == "blocked" or not is_dumped(rank) else None


def fetching_worker(case: Case) -> list[Frame]:
    """The frames of the first DataLoader worker that has a sample to fetch, down to its loop."""
    for frames in case.logs.read.workers:
        own = list(takewhile(lambda frame: frameworks.role(frame) is not Role.LOADER_WORKER, frames))
        if any(pasted.LOADS_DATA.match(frame.short_file) for frame in own):
            return own
    return []


def is_far_behind(case: Case, root: Root) -> bool:
    """In a dump, where the others have also completed the op after the one that it is in."""
    op = root.op
    if op is None or not op.is_recorded or op.sequence is None:
        return False
    counts = (rank.record.counts.get(op.queue or "") for rank in case.ranks)
    return any(count and count.completed > op.sequence for count in counts)


def in_state(case: Case, *states: str) -> list[str]:
    """By a process table in the files."""
    by_pid = {rank.rank.pid: rank.id for rank in case.ranks}
    return [by_pid.get(pid, f"pid {pid}") for pid, state in case.logs.read.states.items() if state in states]
