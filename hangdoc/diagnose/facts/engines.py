"""An inference engine as a job of its own, and as a trainer's rank sees it.

Nothing here is a proof, so such a job is hung only by time.
"""

from __future__ import annotations

import math

from hangdoc.diagnose.facts.calls import is_in_a_foreign_group
from hangdoc.diagnose.facts.work import gpu_spins, kernel_spins
from hangdoc.diagnose.frameworks import build_in, engines, host_tasks
from hangdoc.diagnose.model.engines import Duty, Stance
from hangdoc.diagnose.model.rank import RankState
from hangdoc.evidence.engine import CORE, EngineState
from hangdoc.evidence.snapshot import Frame, Snapshot

_SHARE_OF_THE_LIMIT = 0.9
_TELLING = (Stance.AWAITS_WEIGHTS, Stance.AWAITS_PEERS)


def state_of(rank: RankState) -> EngineState | None:
    """A stopped or unreadable process has what it last showed."""
    return next((sample.engine for sample in reversed(rank.rank.samples) if sample.engine), None)


def is_a_worker(rank: RankState) -> bool:
    """Or a core. In a paste only the frames tell."""
    return state_of(rank) is not None or Duty.LOOP in engines.duties(rank.frames)


def stance_of(rank: RankState) -> Stance:
    if rank.state == "idle":
        return Stance.IDLE
    found = engines.stance(rank.frames, rank.state in ("device", "weights"))
    if found is Stance.IDLE or (found is Stance.OWN and rank.waits):  # with a batch in hand, or in a bare request
        return Stance.AWAITS_PEERS if rank.waits else Stance.OWN
    return found


def taking_part(ranks: list[RankState]) -> list[RankState]:
    """A core counts only where it has work and no worker does. Otherwise it waits for them, or for a request."""
    workers = [rank for rank in ranks if not rank.id.startswith(CORE)]
    if len(workers) == len(ranks) or not workers:
        return ranks
    has_work = [rank for rank in ranks if rank.id.startswith(CORE) and rank.readable and rank.state != "idle"]
    if has_work or any(rank.state != "idle" for rank in workers):
        for rank in workers:
            # Only the worker that answers waits for its GPU. The others ask for the next call at once.
            if rank.state == "idle" and rank.last and gpu_spins(rank.last.gpu):
                rank.state = "device"
    return workers + has_work if all(rank.state == "idle" for rank in workers) else workers


def without_its_clients(ranks: list[RankState]) -> list[RankState]:
    """Of pasted stacks. While the engine's workers hold each other up, any process beside them only waits for that."""
    stances = {stance_of(rank) for rank in ranks if is_a_worker(rank)}
    is_held_up = Stance.AWAITS_PEERS in stances or (Stance.OWN in stances and len(stances) > 1)
    return [rank for rank in ranks if is_a_worker(rank) or rank.rank.rank is not None or not is_held_up]


def prepares(frames: list[Frame]) -> bool:
    """It loads, compiles or captures graphs, which may take any time."""
    return bool(host_tasks(frames) or build_in(frames))


def is_overdue(rank: RankState) -> bool:
    """In one step for nearly as long as the engine allows. What it does there is then no progress."""
    state = state_of(rank)
    is_late = state is not None and state.step_seconds >= _SHARE_OF_THE_LIMIT * limit_of(rank, only_of_a_step=True)
    return is_late and not (prepares(rank.frames) or rank.work == "child")  # which may be any compiler


def limit_of(rank: RankState, only_of_a_step: bool = False) -> float:
    """Of its own engine, or of the one that it waits for. An engine enforces it on a step, but not on an update."""
    if (state := state_of(rank)) is not None:
        counted = {Duty.STEP} if only_of_a_step else {Duty.STEP, Duty.CALL}
        return state.limit_seconds or math.inf if engines.duties(rank.frames) & counted else math.inf
    if rank.last is None or only_of_a_step:
        return math.inf
    awaited = {each.pid for each in rank.last.companions if each.waiters or rank.state == "engine"}
    states = [each.engine for each in rank.last.sleepers if each.engine and each.pid in awaited]
    return min((each.limit_seconds or math.inf for each in states if each.in_hand), default=math.inf)


def receivers(snapshot: Snapshot, rank: RankState) -> list[Stance]:
    """Of the processes that a trainer's rank may be sending to or asking, in its last sample."""
    last = rank.last
    found = {each.pid: each for each in last.companions if each.receives} if last else {}
    threads = [each for each in last.sleepers if each.pid in found] if last else []
    stances: dict[int, set[Stance]] = {}
    for each in [each for each in threads if each.engine] or [
        each for each in threads if found[each.pid].server == each.pid
    ]:
        spins = each.runs and kernel_spins(found[each.pid])
        stances.setdefault(each.pid, set()).add(engines.stance(snapshot.stacks.get(each.stack, []), spins))
    # Beside the thread that waits in a call, a process has some that idle.
    return [
        next((each for each in _TELLING if each in own), min(own, key=lambda each: each.value))
        for own in stances.values()
    ]


def has_a_foreign_group(rank: RankState) -> bool:
    return is_in_a_foreign_group(rank) or any(group.is_foreign for group in rank.rank.process_groups)


def is_in_a_foreign_call(rank: RankState) -> bool:
    return rank.waits and is_in_a_foreign_group(rank)


def leaves_the_job(rank: RankState) -> bool:
    """Its wait may be for an engine, so the engine's work is progress. On a GPU the send has returned."""
    if is_a_worker(rank) or Duty.IN_PROCESS in engines.duties(rank.frames):
        return False
    has_run_on = rank.rank.uses_cuda and rank.waits and any(map(engines.turns_to_an_engine, rank.frames))
    return bool(engines.at_the_link(rank.frames) or is_in_a_foreign_call(rank) or has_run_on)


def awaits_an_engine(snapshot: Snapshot, rank: RankState) -> bool:
    """Of a rank whose wait leaves the job. Unless its stack says so, a receiver has to be seen that has not come."""
    if link := engines.at_the_link(rank.frames):
        return link is Duty.SENDS or bool(rank.last and any(each.receives for each in rank.last.companions))
    stances = receivers(snapshot, rank)
    needs_no_rank = is_in_a_foreign_call(rank) or (rank.record.is_whole and not rank.record.on_device)
    return Stance.OWN in stances or (needs_no_rank and Stance.IDLE in stances)


def sends(snapshot: Snapshot, rank: RankState) -> bool:
    """On any of its threads."""
    stacks = [snapshot.stacks[thread.stack] for thread in rank.threads]
    by_hand = is_in_a_foreign_group(rank)
    has_run_on = rank.state == "engine" and not engines.at_the_link(rank.frames)
    return by_hand or has_run_on or any(engines.at_the_link(frames) is Duty.SENDS for frames in stacks)
