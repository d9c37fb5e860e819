"""The parts that most findings share."""

from __future__ import annotations

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.describe import conjugate, doing, named
from hangdoc.diagnose.describe import resting_place as resting_place
from hangdoc.diagnose.mesh import chain
from hangdoc.diagnose.result import Confidence, Finding, Link, Location
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Frame

_MAX_RELATED = 7
_EXCERPT_LINES = 6


def ids(ranks: list[RankState]) -> list[str]:
    return [rank.id for rank in ranks]


def new_finding(
    id: str, confidence: Confidence, summary: str, explanation: str, case: Case, suspects: list[RankState]
) -> Finding:
    """It points to where the suspects rest in the user's code."""
    finding = Finding(id, confidence, summary, explanation, ids(suspects), step=case.step)
    locate(finding, case, [rank.user_frames[0][0] for rank in suspects if rank.user_frames])
    return finding


def locate(finding: Finding, case: Case, frames: list[Frame]) -> None:
    """At the first of these frames. The others are related."""
    if places := [Location.of(frame) for frame in dict.fromkeys(frames)]:
        finding.location, finding.related_locations = places[0], places[1 : 1 + _MAX_RELATED]
        finding.excerpt = case.code.excerpt(places[0].file, places[0].line, places[0].line)


def point_at(finding: Finding, case: Case, place: Location, through: int = 0) -> None:
    """Shows the source from that line down to `through`, if that is near."""
    last = through if 0 <= through - place.line < _EXCERPT_LINES else place.line + 2 * bool(through)
    finding.location, finding.excerpt = place, case.code.excerpt(place.file, place.line, last)


def link(ranks: list[RankState], does: str) -> Link:
    return Link(named(ranks), does, resting_place(ranks[0]))


def waiters(case: Case, awaited: list[str]) -> list[Link]:
    """The start of a chain: the ranks that wait for those with these ids."""
    if case.layout.is_divided:
        return chain.links_to(case, awaited)
    excluded = set(awaited)
    places: dict[tuple[str, Location | None], list[RankState]] = {}
    for rank in case.waiting:
        if rank.id not in excluded:
            places.setdefault((doing(case.snapshot, rank), resting_place(rank)), []).append(rank)
    return [
        link(ranks, f"{conjugate(ids(ranks), 'waits', 'wait')} for {name_ranks(awaited)}, {what}")
        for (what, _), ranks in places.items()
    ]


def while_others_wait(case: Case, awaited: list[str]) -> str:
    """The end of a summary: ", while ranks 0,2 wait." or a full stop."""
    excluded = set(awaited)
    others = [rank for rank in case.whole.waiting if rank.id not in excluded]
    return f", while {named(others)} {conjugate(ids(others), 'waits', 'wait')}." if others else "."
