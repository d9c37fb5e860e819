"""Has a signature that compares ranks compare each with its own peers."""

from __future__ import annotations

from collections.abc import Callable

from hangdoc.diagnose.facts.calls import in_a_transfer
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.held_up import all_held
from hangdoc.diagnose.facts.layout import UNKNOWN, in_a_schedule
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.fixes.stages import fit_to_stages
from hangdoc.diagnose.model.result import Finding
from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.signatures import Signature
from hangdoc.diagnose.source.order import lead
from hangdoc.evidence.ranges import name_ranks

Check = Callable[[Case], Finding | None]


def check(case: Case, signature: Signature) -> Finding | None:
    traits, compare = signature.TRAITS, signature.check
    if case.has_ended or not (case.layout.is_divided or case.layout.is_unknown):
        return compare(case)
    if traits.peers == "model":
        finding = _among(case, case.sharing_a_model, compare)
    elif traits.peers == "stage":
        finding = None if _may_be_healthy(case) else _of_a_loop(case, compare)
    else:
        finding = compare(case)
    if finding and traits.reads_calls and case.layout.is_unknown and not (wait_graph(case).knots or finding.modules):
        finding.at_most("medium")
        finding.explanation += f" {UNKNOWN}"
    if finding and case.stages[1:] and Tier.BRANCH < traits.tier < Tier.TRANSPORT:
        fit_to_stages(case, finding)
    return finding


def _may_be_healthy(case: Case) -> bool:
    """One stage or group may be done while another is in a slow call that has all its ranks."""
    is_slow = any(wait.may_end and wait.certain for wait in wait_graph(case).waits.values())
    return is_slow and not case.runs_ahead and not wait_graph(case).knots


def _of_a_loop(case: Case, compare: Check) -> Finding | None:
    if len(case.stages) == 1:
        return _if_not_held_up(case, compare(case))
    if finding := _among(case, case.stages, compare):
        return finding
    # A whole stage may have run out. But stages may have loops of their own, and one is often a round ahead.
    finding = None if case.runs_ahead else compare(case)
    suspects = [rank for rank in case.readable if finding and rank.id in finding.suspect_ids]
    if finding is None or any(in_a_schedule(rank) or in_a_transfer(rank) or rank.phase for rank in suspects):
        return None
    finding.at_most("medium")
    return finding


def _among(case: Case, parts: list[Case], compare: Check) -> Finding | None:
    if len(parts) == 1:
        return compare(case)
    if not all_held(case):
        return None
    found = [each for part in parts if len(part.readable) > 1 and (each := _if_not_held_up(part, compare(part)))]
    if len(found) < 2:
        return found[0] if found else None
    suspects = {id for each in found for id in each.suspect_ids}
    if (of_all := compare(case)) and set(of_all.suspect_ids) == suspects:
        return of_all
    first = min(found, key=lambda each: each.confidence != "high")
    others = [rank.id for rank in case.ranks if rank.id in suspects.difference(first.suspect_ids)]
    first.summary += f" In other groups, {name_ranks(others)} differed from the others too."
    first.suspect_ids = [rank.id for rank in case.ranks if rank.id in suspects]
    return first


def _if_not_held_up(peers: Case, finding: Finding | None) -> Finding | None:
    """Within one step, a rank that waits for another stage is not where its peers are through no fault of its own."""
    if finding is None or finding.modules:
        return finding
    others = [peers.call_path(rank) for rank in peers.readable if rank.id not in finding.suspect_ids]
    for rank in (rank for rank in peers.readable if rank.id in finding.suspect_ids and in_a_transfer(rank)):
        if not others or lead(peers.call_path(rank), others[0]).rounds <= 0:
            return None
    return finding
