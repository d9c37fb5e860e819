"""A rank is gone while others wait for it, or it raised and is stuck in its clean-up."""

from __future__ import annotations

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.hooks import stopped_and_exited
from hangdoc.diagnose.model.result import Finding
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.signatures.rank_died import gone, raised
from hangdoc.diagnose.signatures.rank_died.errors import ID, is_a_symptom
from hangdoc.diagnose.signatures.rank_died.logged import suggest

__all__ = ["ID", "TRAITS", "check", "suggest"]

TRAITS = Traits(Tier.ERROR)


def check(case: Case) -> Finding | None:
    """One rank's failure makes the others fail too, with errors about their connections. The first one counts."""
    stuck, departed = raised.stuck_ranks(case), gone.departures(case)
    first_stuck = [each for each in stuck if not is_a_symptom(each.error)]
    first_departed = [each for each in departed if not (each.error and is_a_symptom(each.error))]
    if failed := [each for each in first_departed if gone.failed(each)]:
        return gone.finding(case, failed)
    if first_stuck:
        return raised.finding(case, first_stuck)
    if stopped_and_exited(case):
        return None
    if first_departed:
        return gone.finding(case, first_departed, others_raised=bool(stuck))
    # They gave up on a rank that is still here, whose own signature says more.
    gave_up = {each.rank.id for each in stuck}
    if any(rank.id not in gave_up for rank in case.awaited):
        return None
    found = raised.finding(case, stuck) if stuck else gone.finding(case, departed) if departed else None
    if found:
        found.confidence = "medium"
        found.evidence.append("That error is about the other ranks, so the first trouble may lie elsewhere.")
    return found
