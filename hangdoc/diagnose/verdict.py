"""Whether the job is hung, apart from why. docs/verdicts.md gives the rules."""

from __future__ import annotations

import math

from hangdoc.diagnose import calls, other_callers, outside, patience, ray, timeouts, waits
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.describe import activities, named
from hangdoc.diagnose.fsdp import fsdp_divergence
from hangdoc.diagnose.held_up import all_held, held_up
from hangdoc.diagnose.host.causes import build_in
from hangdoc.diagnose.host.lock_holders import behind_a_working_holder, behind_an_awaited_rank
from hangdoc.diagnose.host.servers import all_await_servers
from hangdoc.diagnose.links import cut_links
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.mesh.graph import possible_teams
from hangdoc.diagnose.mesh.layout import in_a_transfer, pipeline_of, takes_its_turn
from hangdoc.diagnose.result import Verdict
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot

MINIMUM_STALL_SECONDS = 600.0
_PAUSE_FACTOR = 3
_SECONDS_TO_REPORT = 20.0  # to notice a rest, and to look at it
# torchrun gives the other ranks 30 seconds to end before it starts them all again.
_RESTART_SECONDS = 45.0
_DIFFERENCES = {"group": "groups", "elements": "sizes", "dtype": "dtypes", "root": "roots"}


def stall_seconds(case: Case) -> float:
    return stall_seconds_before(timeouts.in_force(case.whole), case.snapshot)


def stall_seconds_before(timeout: float, snapshot: Snapshot) -> float:
    """A timeout that fires first takes the evidence with it."""
    if snapshot.stall_seconds is not None:
        return snapshot.stall_seconds
    in_time = max(timeout / 2, min(timeout - _SECONDS_TO_REPORT, 0.9 * timeout))
    return min(max(MINIMUM_STALL_SECONDS, _PAUSE_FACTOR * snapshot.longest_pause_seconds), in_time)


def decide(case: Case) -> tuple[Verdict, str]:
    ranks = case.readable
    if case.suspended:
        return "inconclusive", "Every rank is stopped: the job is suspended, not hung."
    if proven := proof(case):
        return "hung", proven
    if locked_out := behind_a_working_holder(case):
        return "waiting", f"The process that holds the lock file of {named(locked_out)} is at work."
    if _stalled(case):
        return _by_time(case)
    if case.all_wait and (doubt := other_callers.doubt(case)) and _would_be_proof(case):
        return "waiting", doubt
    if not ranks:
        return outside.decide(case)
    if under_ray := ray.decide(case):
        return under_ray
    waiting = case.waiting
    # DDP waits inside backward, where only native frames would show the collective.
    in_any_wait = held_up(case, [])
    held = {rank.id for rank in (waiting if waiting and len(in_any_wait) == len(case.ranks) else in_any_wait)}
    held |= {rank.id for rank in behind_an_awaited_rank(case)}
    awaited = [rank for rank in case.ranks if not rank.waits and rank.id not in held]
    if held and awaited and takes_its_turn(awaited, case.ranks):
        return "waiting", f"A pipeline's stages take turns, and the work is with {named(awaited)}."
    if held and awaited and all(rank.state != "unknown" for rank in awaited):
        return (
            "waiting",
            f"The other ranks wait for {name_ranks(rank.id for rank in awaited)} ({activities(case, awaited)}), "
            "which may yet come.",
        )
    if case.settled and all(Role.FILE_LOCK in rank.roles for rank in ranks):
        return "waiting", "Every rank in sight waits for a lock file. That counts as a hang after the stall time."
    if all_await_servers(case):
        return "waiting", "Every rank in sight waits for a server on its host, which may yet answer."
    if compiling := [rank for rank in ranks if rank.busy and case.is_settled(rank) and build_in(rank.frames)]:
        return "waiting", f"The job waits for the compiler of {named(compiling)}, which is at work."
    if not waiting and any(rank.moved for rank in ranks):
        return "progressing", "The job moved while hangdoc looked."
    if case.snapshot.only_rank_asked_for:
        return "inconclusive", "This rank did not move, but one rank cannot show whether its job hangs."
    if held and not case.sees_everything:
        return "waiting", "The ranks in sight wait, perhaps for one that hangdoc cannot see."
    if case.all_wait and any(rank.busy for rank in ranks):
        return "inconclusive", "Every rank waits, but a GPU works or data arrives. A slow step looks like this."
    if case.all_wait:
        return (
            "inconclusive",
            "Every rank waits, but nothing shows that the waits cannot be met. A slow step looks the same.",
        )
    if waiting:
        return "inconclusive", "Some ranks wait, and the others came to rest only just now."
    if any(rank.busy for rank in ranks):
        return "inconclusive", "The job works, but stayed on one line. A long call looks like this."
    return "inconclusive", "Nothing moved while hangdoc looked, but no rank waits for another."


def _by_time(case: Case) -> tuple[Verdict, str]:
    seconds, timeout = stall_seconds(case), timeouts.in_force(case)
    is_given = case.snapshot.stall_seconds is not None
    if excuse := patience.work_elsewhere(case, seconds) or (None if is_given else patience.may_be_meant(case)):
        return "waiting", excuse
    its_own = f" The job's own collective timeout is {timeout:g} s." if timeout < math.inf else ""
    return "hung", f"Nothing has moved for the stall time of {seconds:g} s.{its_own}"


def may_be_proven(case: Case) -> bool:
    """Whether a close look could find a proof, if the ranks stay where they are. All in one line of DDP could not."""
    has_zero3 = any(rank.last and "modules_entered" in rank.last.counters for rank in case.ranks)
    in_pairs = any(map(in_a_transfer, case.ranks))
    return has_zero3 or in_pairs or bool(case.dead) or len(case.groups) > 1


def proof(case: Case) -> str | None:
    """Nothing moves, and the waits cannot be met."""
    among_the_ranks = _proof_among_the_ranks(case)
    return among_the_ranks if among_the_ranks and not other_callers.doubt(case) else ray.proof(case)


def _would_be_proof(case: Case) -> bool:
    return bool(other_callers.with_outsiders(case) or ray.may_await_outsiders(case) or _proof_among_the_ranks(case))


def _proof_among_the_ranks(case: Case) -> str | None:
    if not case.all_wait or _under_a_tracer(case):
        return None
    if parted := next(filter(None, map(_proof_in_a_model, case.sharing_a_model)), None):
        return parted
    if not case.sees_everything:
        return None
    asleep = case.all_asleep_in_collectives
    if case.dead and case.snapshot.may_restart and case.quiet_seconds < _RESTART_SECONDS:
        return None
    if case.layout.is_divided:
        return _proof_across_groups(case) if asleep and not cut_links(case) else None
    if case.dead and (asleep or all(Role.ZERO3_FETCH in rank.roles for rank in case.ranks)):
        return _gone(case)
    if cut_links(case):  # it leaves ranks in different calls, and may mend
        return None
    operations = {rank.operation for rank in case.ranks if rank.operation}
    if asleep and len(operations) > 1 and not operations & {"send", "recv"}:
        return f"Every rank is blocked in a collective, and they do not match: {', '.join(sorted(operations))}."
    if asleep and not operations & {"send", "recv"} and (difference := calls.unanswerable(case.ranks)):
        return f"Every rank is blocked in a collective, and they differ in their {_DIFFERENCES[difference]}."
    # A collective of unknown kind may be the wait for an isend() or irecv().
    if asleep and all(rank.operation for rank in case.ranks) and (stuck := waits.unanswered(case.ranks)):
        return f"Every rank is blocked, and none is in the call that would answer {named(stuck)}."
    return None


def _proof_in_a_model(peers: Case) -> str | None:
    if peers.parting:
        return "ZeRO-3's own state shows that the ranks took different paths through the model."
    if peers.generation and peers.generation.proven:
        return "Some ranks wait for weights in generate(), and the others are in a later collective."
    if (parted := fsdp_divergence(peers)) and parted.skip.in_state and all_held(peers):
        return "FSDP's own state shows that the ranks took different paths through the model."
    return None


def _proof_across_groups(case: Case) -> str | None:
    """Different calls are none: each may have all the ranks of its own group. A stage may even have ended."""
    if case.graph.knots:
        return f"Every rank is blocked, and {named(case.graph.knots[0])} wait for each other."
    return _gone(case) if case.dead and any(_needs_the_dead(case, rank) for rank in case.ranks) else None


def _needs_the_dead(case: Case, rank: RankState) -> bool:
    call = calls.call_of(rank)
    if (peer := waits.peer(rank)) is not None:
        return peer in case.dead
    if call.group:
        return call.members is None or not set(case.dead).isdisjoint(call.members)
    # Its group is not known, so each that it may be must lack a rank.
    pipeline = pipeline_of(rank)
    teams = [pipeline.team] if pipeline and in_a_transfer(rank) else possible_teams(rank)
    return not case.snapshot.crowds and all(len(case.layout.members(team)) < team.size for team in teams)


def _gone(case: Case) -> str:
    return f"The ranks wait in collectives, and {name_ranks(case.dead)} no longer run{'s' * (len(case.dead) == 1)}."


def _under_a_tracer(case: Case) -> bool:
    return any(rank.last and rank.last.traced for rank in case.ranks)


def _stalled(case: Case) -> bool:
    if case.quiet_seconds < stall_seconds(case) or not all(map(case.is_settled, case.ranks)):
        return False
    if any(map(_output_is_full, case.ranks)) or ray.forbids_hung_by_time(case, stall_seconds(case)):
        return False
    someone_may_act = _under_a_tracer(case) or any(rank.state == "prompt" for rank in case.ranks)
    return case.snapshot.stall_seconds is not None or (case.sees_everything and not someone_may_act)


def _output_is_full(rank: RankState) -> bool:
    if rank.last is None:
        return False
    return "pipe_write" in rank.last.kernel_wait if rank.last.output_blocked is None else rank.last.output_blocked
