"""The parts that most findings share."""

from __future__ import annotations

from collections.abc import Iterable

from hangdoc.diagnose.facts.batches import what_it_held
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, resting_place, verb
from hangdoc.diagnose.facts.skips import Skip
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding, Link, Location
from hangdoc.diagnose.source.branch import Search
from hangdoc.diagnose.source.syntax import last_line
from hangdoc.evidence.snapshot import Frame

GOES_ON = "The job goes on when it is done, unless a collective times out first: by default after 10 minutes on NCCL."
_MAX_RELATED = 7
_EXCERPT_LINES = 6


def ids(ranks: list[RankState]) -> list[str]:
    return [rank.id for rank in ranks]


def new_finding(
    id: str, confidence: Confidence, summary: str, explanation: str, case: Case, suspects: list[RankState]
) -> Finding:
    """It points to where the suspects rest in the user's code."""
    finding = Finding(id, confidence, summary, explanation, ids(suspects), step=case.step)
    locate_at_rest(finding, case, suspects)
    return finding


def locate_at_rest(finding: Finding, case: Case, ranks: Iterable[RankState]) -> None:
    locate(finding, case, (rank.own_frame for rank in ranks))


def locate(finding: Finding, case: Case, frames: Iterable[Frame | None]) -> None:
    """At the first of these frames. The others are related."""
    if places := [Location.of(frame) for frame in dict.fromkeys(frames) if frame]:
        finding.location, finding.related_locations = places[0], places[1 : 1 + _MAX_RELATED]
        finding.excerpt = case.code.excerpt(places[0].file, places[0].line, places[0].line)


def point_at(finding: Finding, case: Case, place: Location, through: int = 0) -> None:
    """Shows the source from that line down to `through`, if that is near."""
    last = through if 0 <= through - place.line < _EXCERPT_LINES else place.line + 2 * bool(through)
    finding.location, finding.excerpt = place, case.code.excerpt(place.file, place.line, last)


def link(ranks: list[RankState], does: str) -> Link:
    return Link(named(ranks), does, resting_place(ranks[0]))


def at_their_activities(case: Case, ranks: list[RankState]) -> Link:
    return link(ranks, f"{verb(ranks, 'is', 'are')} {activities(case, ranks)}")


def point_at_branch(finding: Finding, case: Case, skip: Skip) -> None:
    finding.modules = [skip.replicas.tree.modules[module].path for module in skip.modules]
    point_at_search(finding, case, skip.search, finding.suspect_ids)


def point_at_search(finding: Finding, case: Case, search: Search, odd: list[str]) -> None:
    if branch := search.branch:
        finding.summary = f"{finding.summary} {what_it_held(branch, odd)}".strip()
        last = last_line(branch.guard.node if branch.guard.kind == "exit" else branch.hop.call)
        point_at(finding, case, branch.location, last)
        finding.values = branch.deciding_values()
        finding.related_locations = [search.call] if search.call and search.call != branch.location else []
    elif place := search.call:
        point_at(finding, case, place)
        finding.related_locations = [candidate.location for candidate in search.candidates]
        finding.evidence.append("The branch itself could not be told. The line shown is where the module is called.")
