"""Has a signature that compares ranks compare each with its own peers."""

from __future__ import annotations

from collections.abc import Callable

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.code.order import lead
from hangdoc.diagnose.held_up import all_held
from hangdoc.diagnose.mesh.fixes import fit_to_stages
from hangdoc.diagnose.mesh.layout import UNKNOWN, in_a_schedule, in_a_transfer
from hangdoc.diagnose.result import Finding
from hangdoc.evidence.ranges import name_ranks

Check = Callable[[Case], Finding | None]

_OF_A_MODEL = {"zero3-unsynced-generate", "zero3-divergent-module", "fsdp-divergent-module", "unused-parameters"}
_OF_A_LOOP = "uneven-steps"
_OF_A_GATE = "rank-conditional-collective"
_OF_PLACES = {_OF_A_LOOP, _OF_A_GATE, "unused-parameters", "collective-mismatch"}


def check(case: Case, id: str, compare: Check) -> Finding | None:
    """The signatures of calls know their groups, and those of one rank's troubles compare none."""
    if case.has_ended or not (case.layout.is_divided or case.layout.is_unknown):
        return compare(case)
    if id in _OF_A_MODEL:
        finding = _among(case, case.sharing_a_model, compare)
    elif id == _OF_A_LOOP:
        finding = None if _may_be_healthy(case) else _of_a_loop(case, compare)
    else:
        finding = compare(case)
    if finding and case.layout.is_unknown and id in _OF_PLACES and not (case.graph.knots or finding.modules):
        finding.confidence = "medium" if finding.confidence == "high" else finding.confidence
        finding.explanation += f" {UNKNOWN}"
    if finding and case.stages[1:] and id in {*_OF_A_MODEL, *_OF_PLACES} - {_OF_A_GATE}:
        fit_to_stages(case, finding)
    return finding


def _may_be_healthy(case: Case) -> bool:
    """One stage or group may be done while another is in a slow call that has all its ranks."""
    is_slow = any(wait.may_end and wait.certain for wait in case.graph.waits.values())
    return is_slow and not case.on_gpus and not case.graph.knots


def _of_a_loop(case: Case, compare: Check) -> Finding | None:
    if len(case.stages) == 1:
        return _if_not_held_up(case, compare(case))
    if finding := _among(case, case.stages, compare):
        return finding
    # A whole stage may have run out. But stages may have loops of their own, and one is often a round ahead.
    finding = None if case.on_gpus else compare(case)
    suspects = [rank for rank in case.readable if finding and rank.id in finding.suspect_ids]
    if finding is None or any(in_a_schedule(rank) or in_a_transfer(rank) or rank.phase for rank in suspects):
        return None
    finding.confidence = "medium"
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
    first.summary += f" In other groups, {name_ranks(others)} parted from the rest too."
    first.suspect_ids = [rank.id for rank in case.ranks if rank.id in suspects]
    return first


def _if_not_held_up(peers: Case, finding: Finding | None) -> Finding | None:
    """Within one step, a rank that waits for another stage is not where its peers are through no fault of its own."""
    if finding is None or finding.modules:
        return finding
    others = [peers.trail(rank) for rank in peers.readable if rank.id not in finding.suspect_ids]
    for rank in (rank for rank in peers.readable if rank.id in finding.suspect_ids and in_a_transfer(rank)):
        if not others or lead(peers.trail(rank), others[0]).rounds <= 0:
            return None
    return finding
