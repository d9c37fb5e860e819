"""The finding where only the records show the calls: after a crash, or where they have returned."""

from __future__ import annotations

from hangdoc.diagnose.core.match import Mismatch
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence
from hangdoc.diagnose.facts.history.calls import levels_of
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.frameworks import own_frame
from hangdoc.diagnose.model.result import Finding, Link, Location
from hangdoc.diagnose.source.syncs import BACKWARD, FORWARD

_MAX_SIDES = 4


def told(case: Case, mismatch: Mismatch) -> str:
    first, calls = mismatch.first, "; ".join(f"{link.who} {link.does}" for link in reversed(_links(case, mismatch)))
    return f"First divergence: call {first.sequence} on group {(first.group or first.queue or '')[:8]}: {calls}."


def fill(finding: Finding, case: Case, mismatch: Mismatch) -> None:
    odd = set(mismatch.outvoted)
    finding.suspect_ids = [rank.id for rank in case.ranks if rank.id in odd]
    most, second, *_ = finding.chain = _links(case, mismatch)
    finding.summary = f"{sentence(second.who)} {second.does} where {most.who} {most.does}."
    if places := list(dict.fromkeys(link.location for link in reversed(finding.chain) if link.location)):
        draft.point_at(finding, case, places[0])
        finding.related_locations = places[1:]
    else:
        draft.locate_at_rest(finding, case, [case.by_id[id] for id in finding.suspect_ids])
        finding.evidence.append("The calls' own lines were not recorded. The line shown is where the rank waits now.")
    finding.first_divergence = [told(case, mismatch)]


def differs_in_size_alone(case: Case, mismatch: Mismatch) -> bool:
    """At one line that makes the call itself. Calls from unknown lines, or beneath a library's, may be any two."""
    levels = levels_of(case, mismatch.first)[:1]
    is_direct = any(
        level.call and case.syncs.direct(level.call, level) not in (None, BACKWARD, FORWARD) for level in levels
    )
    return is_direct and len({(op.operation, op.frames) for op, _ in mismatch.sides}) == 1


def _links(case: Case, mismatch: Mismatch) -> list[Link]:
    by_size = "operation" not in mismatch.differences
    return [
        Link(
            named([case.by_id[id] for id in ids]),
            f"called {op.operation}" + (f" of {op.elements:,} elements" if by_size and op.elements else ""),
            Location.of_any(own_frame(op.frames)),
        )
        for op, ids in mismatch.sides[:_MAX_SIDES]
    ]
