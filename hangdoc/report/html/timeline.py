"""The recorders' tracks as tables. Time runs downwards, and a row splits only where the ranks differ."""

from __future__ import annotations

from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.closeup.views import Closeup, Event, Moment, Track
from hangdoc.report.html import parts
from hangdoc.report.html.markup import Markup, sentence, tag
from hangdoc.report.html.parts import Labels

_NONE = (
    "Nothing was recorded. A job that starts under `hangdoc run` keeps its last collectives and forward passes, "
    "and `hangdoc analyze` reads the dumps of PyTorch's Flight Recorder."
)


def render(closeup: Closeup, labels: Labels) -> Markup | None:
    if not closeup.cohorts:
        return None
    tracks = (_track(track, labels, at == 0) for at, track in enumerate(closeup.tracks))
    return parts.section("timeline", "Timeline", tracks if closeup.tracks else parts.hint(sentence(_NONE)))


def _track(track: Track, labels: Labels, is_first: bool) -> Markup:
    lanes = (tag("th", "", name_ranks(ids), " ", labels.suspect(ids), scope="col") for ids in track.lanes)
    table = tag(
        "table",
        "track",
        tag("thead", "", tag("tr", "", tag("td"), lanes)),
        tag("tbody", "", map(_row, track.moments)),
    )
    return tag(
        "details",
        "record",
        tag("summary", "", track.title),
        parts.scrolling(track.title, table),
        parts.hint(track.remark) if track.remark else None,
        open=is_first or any(moment.mark for moment in track.moments),
    )


def _row(moment: Moment) -> Markup:
    events = moment.events
    cells = [_cell(events[0], len(events))] if len(set(events)) == 1 else [_cell(event, 1) for event in events]
    sign = tag("span", "flag" if moment.mark else "badge", moment.mark or "differs")
    head = tag("th", "", moment.name, (" ", sign) if moment.mark or moment.differs else None, scope="row")
    return tag("tr", "marked" if moment.mark else "differs" * moment.differs, head, cells)


def _cell(event: Event, lanes: int) -> Markup:
    content = tag("code", "", event.what) if event.happened else tag("i", "", event.what)
    detail = (" ", tag("small", "", f"({event.detail})")) if event.detail else None
    return tag("td", "", content, detail, colspan=lanes if lanes > 1 else None)
