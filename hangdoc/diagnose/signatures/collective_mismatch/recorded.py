"""The finding where only the agents' records show the calls: after a crash, or where they have returned."""

from __future__ import annotations

from hangdoc.diagnose.core.match import Mismatch
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.model.result import Finding, Link, Location

_MAX_SIDES = 4


def told(case: Case, mismatch: Mismatch) -> str:
    first, calls = mismatch.first, "; ".join(f"{link.who} {link.does}" for link in reversed(_links(case, mismatch)))
    return f"First divergence: call {first.sequence} on group {(first.queue or '')[:8]}: {calls}."


def fill(finding: Finding, case: Case, mismatch: Mismatch) -> None:
    odd = set(mismatch.outvoted)
    finding.suspect_ids = [rank.id for rank in case.ranks if rank.id in odd]
    most, second, *_ = finding.chain = _links(case, mismatch)
    finding.summary = f"{sentence(second.who)} {second.does} where {most.who} {most.does}."
    if places := list(dict.fromkeys(link.location for link in reversed(finding.chain) if link.location)):
        draft.point_at(finding, case, places[0])
        finding.related_locations = places[1:]
    finding.first_divergence = [told(case, mismatch)]


def differs_in_size_alone(mismatch: Mismatch) -> bool:
    return len({(op.operation, op.frames) for op, _ in mismatch.sides}) == 1


def _links(case: Case, mismatch: Mismatch) -> list[Link]:
    by_size = "operation" not in mismatch.differences
    return [
        Link(
            named([case.by_id[id] for id in ids]),
            f"called {op.operation}" + (f" of {op.elements:,} elements" if by_size and op.elements else ""),
            Location.of(op.frames[0]) if op.frames else None,
        )
        for op, ids in mismatch.sides[:_MAX_SIDES]
    ]
