"""The finding where only the recorders show the calls: after a crash, or on GPUs, where they have returned."""

from __future__ import annotations

from hangdoc.diagnose import findings
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.describe import named, sentence
from hangdoc.diagnose.history.calls import Mismatch
from hangdoc.diagnose.result import Finding, Link, Location
from hangdoc.evidence.history import Issued

_MAX_SIDES = 4


def told(mismatch: Mismatch) -> str:
    first = mismatch.first
    calls = "; ".join(
        f"{named(ranks)} called {_call(mismatch, call)}" for call, ranks in mismatch.sides[_MAX_SIDES::-1]
    )
    return f"First divergence: call {first.number} on group {first.group[:8]}: {calls}."


def fill(finding: Finding, case: Case, mismatch: Mismatch) -> None:
    (_, most), (_, second) = mismatch.sides[:2]
    odd = {rank.id for _, ranks in mismatch.sides[len(most) > len(second) :] for rank in ranks}
    finding.suspect_ids = [rank.id for rank in case.ranks if rank.id in odd]
    sides = mismatch.sides[:_MAX_SIDES]
    calls = [f"{named(ranks)} called {_call(mismatch, call)}" for call, ranks in (sides[1], sides[0])]
    finding.summary = f"{sentence(calls[0])} where {calls[1]}."
    finding.chain = [Link(named(ranks), f"called {_call(mismatch, call)}", _place(case, call)) for call, ranks in sides]
    if places := list(dict.fromkeys(link.location for link in reversed(finding.chain) if link.location)):
        findings.point_at(finding, case, places[0])
        finding.related_locations = places[1:]
    finding.first_divergence = [told(mismatch)]


def differs_in_size_alone(mismatch: Mismatch) -> bool:
    return len({(call.operation, call.site) for call, _ in mismatch.sides}) == 1


def _call(mismatch: Mismatch, call: Issued) -> str:
    one_operation = len({each.operation for each, _ in mismatch.sides}) == 1
    return f"{call.operation} of {call.elements:,} elements" if one_operation and call.elements else call.operation


def _place(case: Case, call: Issued) -> Location | None:
    sites = case.snapshot.sites
    site = sites[call.site] if call.site is not None and call.site < len(sites) else None
    return Location(site.function, site.file, site.line) if site else None
