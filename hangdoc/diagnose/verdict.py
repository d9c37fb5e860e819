"""Whether the job is hung, apart from why. docs/verdicts.md gives the rules."""

from __future__ import annotations

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.describe import named
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.result import Verdict
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot

MINIMUM_STALL_SECONDS = 600.0
_PAUSE_FACTOR = 3


def stall_seconds(snapshot: Snapshot) -> float:
    if snapshot.stall_seconds is not None:
        return snapshot.stall_seconds
    return max(MINIMUM_STALL_SECONDS, _PAUSE_FACTOR * snapshot.longest_pause_seconds)


def decide(case: Case) -> tuple[Verdict, str]:
    ranks = case.readable
    if case.suspended:
        return "inconclusive", "Every rank is stopped: the job is suspended, not hung."
    if not ranks:
        return "inconclusive", "No rank's stack could be read."
    if proof := _proof(case):
        return "hung", proof
    if case.settled and _stalled(case):
        return "hung", f"Nothing has moved for the stall time of {stall_seconds(case.snapshot):g} s."
    waiting = [rank for rank in ranks if rank.waits and case.is_settled(rank)]
    awaited = [rank for rank in case.ranks if not rank.waits]
    if waiting and awaited and all(rank.state != "unknown" for rank in awaited):
        return "waiting", f"The other ranks wait for {named(awaited)}, which may yet come."
    if not waiting and any(rank.moved for rank in ranks):
        return "progressing", "The job moved while hangdoc looked."
    if case.snapshot.only_rank_asked_for:
        return "inconclusive", "This rank did not move, but one rank cannot show whether its job hangs."
    if waiting and not case.sees_everything:
        return "waiting", "The ranks in sight wait, perhaps for one that hangdoc cannot see."
    if case.all_wait:
        return (
            "inconclusive",
            "Every rank waits, but nothing shows that the waits cannot be met. A slow step looks the same.",
        )
    if waiting:
        return "inconclusive", "Some ranks wait, and the others came to rest only just now."
    if any(rank.busy for rank in ranks):
        return "inconclusive", "The job computes, but stayed on one line. A long call looks like this."
    return "inconclusive", "Nothing moved while hangdoc looked, but no rank waits for another."


def _proof(case: Case) -> str | None:
    """Nothing moves, and the waits cannot be met."""
    if not case.all_wait or _under_a_tracer(case):
        return None
    if case.parting:
        return "ZeRO-3's own state shows that the ranks took different paths through the model."
    if case.generation and case.generation.proven:
        return "Some ranks wait for weights in generate(), and the others are in a later collective."
    if not case.sees_everything:
        return None
    asleep = case.all_asleep_in_collectives
    if case.dead and (asleep or all(Role.ZERO3_FETCH in rank.roles for rank in case.ranks)):
        return f"The ranks wait in collectives, and {name_ranks(case.dead)} no longer run{'s' * (len(case.dead) == 1)}."
    operations = {rank.operation for rank in case.ranks if rank.operation}
    if asleep and len(operations) > 1 and not operations & {"send", "recv"}:
        return f"Every rank is blocked in a collective, and they do not match: {', '.join(sorted(operations))}."
    return None


def _under_a_tracer(case: Case) -> bool:
    return any(rank.last and rank.last.traced for rank in case.ranks)


def _stalled(case: Case) -> bool:
    if min(rank.still_seconds for rank in case.readable) < stall_seconds(case.snapshot):
        return False
    if any(rank.state == "running" or _output_is_full(rank) for rank in case.ranks):
        return False
    someone_may_act = _under_a_tracer(case) or any(rank.state == "prompt" for rank in case.ranks)
    return case.snapshot.stall_seconds is not None or (case.sees_everything and not someone_may_act)


def _output_is_full(rank: RankState) -> bool:
    return rank.last is not None and "pipe_write" in rank.last.kernel_wait
