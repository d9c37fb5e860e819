"""The findings where the trouble lies in how groups were made, or in the order in which they are called."""

from __future__ import annotations

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, ranks_are, verb
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.frameworks import makes_a_group
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.model.result import Finding, Fix
from hangdoc.diagnose.signatures.collective_mismatch.fixes import ID

IN_OTHER_ORDERS = "Ranks that call two groups in different orders each wait for a member that is in the other."
ONE_ORDER = Fix(
    "Call the groups in one order on all ranks.",
    "Loop over a sorted list, and not over a dict or a set that each rank fills in an order of its own.",
    "None.",
)
_BY_COUNT = "Groups are named by a count of new_group() calls, so each rank must make all of them."
_ON_EVERY_RANK = Fix(
    "Call new_group() on every rank, for every group, in the same order.",
    "Look for such a call under a condition on the rank. A rank that is left out of the list gets a placeholder.",
    "None.",
)


def unmade(case: Case) -> Finding | None:
    """Some ranks wait for a new group's members, which have gone on to other calls."""
    making = [rank for rank in case.waiting if rank.state == "rendezvous" and makes_a_group(rank.frames)]
    others = [rank for rank in case.waiting if rank.state != "rendezvous"]
    if not (making and others):
        return None
    elsewhere = f"{named(others)} {verb(others, 'is', 'are')} {activities(case, others)}"
    summary = f"{ranks_are(making)} in new_group(), while {elsewhere}."
    finding = draft.new_finding(ID, "medium", summary, _BY_COUNT, case, others)
    draft.locate_at_rest(finding, case, [*making, *others])
    finding.fixes = [_ON_EVERY_RANK]
    return finding


def add_cause(finding: Finding, ops: list[Op], on_one_line: bool) -> None:
    """Of calls that differ in their group."""
    names = [op.group or "" for op in ops]
    if on_one_line and len({op.members for op in ops}) == 1 and all(map(str.isdecimal, names)):
        finding.evidence.append(f"The groups have the same members. {_BY_COUNT}")
        finding.fixes[:0] = [_ON_EVERY_RANK, ONE_ORDER]
    else:
        finding.evidence.append(IN_OTHER_ORDERS)
        finding.fixes.insert(0 if on_one_line else len(finding.fixes), ONE_ORDER)
