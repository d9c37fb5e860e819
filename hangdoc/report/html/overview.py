"""Every rank of a large job in one picture. It has a path for each cohort, not an element for each rank."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from hangdoc.diagnose.model.result import RankSummary
from hangdoc.report.html.markup import Markup, tag
from hangdoc.report.html.parts import Labels

_ASPECT = 3.5
_LEAST_COLUMNS = 96
_MOST_PINS = 16
_TRIES = 20
# Nearer than this share of the width, two pins would hide each other.
_PIN_SIZE = 0.05


@dataclass
class Layout:
    """A grid that is filled row by row, with an empty place after each host."""

    columns: int
    rows: int
    starts: dict[str, int]


def lay_out(hosts: dict[str, list[RankSummary]]) -> Layout:
    sizes = Counter(len(ranks) + 1 for ranks in hosts.values())
    wanted = max(_LEAST_COLUMNS, round(math.sqrt(_ASPECT * sum(sizes.elements()))))
    usual = sizes.most_common(1)[0][0]
    columns = wanted // usual * usual or wanted
    starts, at = {}, 0
    for host, ranks in hosts.items():
        if at % columns + len(ranks) > columns:
            at += -at % columns
        starts[host], at = at, at + len(ranks) + 1
    return Layout(columns, math.ceil(at / columns), starts)


def render(layout: Layout, hosts: dict[str, list[RankSummary]], labels: Labels) -> Markup:
    placed = [
        (at, summary.rank.id) for host, ranks in hosts.items() for at, summary in enumerate(ranks, layout.starts[host])
    ]
    strokes: dict[str, list[str]] = {}
    # Along an unbroken run, the place and the index grow together.
    for (label, row, _), run in groupby(
        enumerate(placed), lambda each: (labels.of_rank[each[1][1]], each[1][0] // layout.columns, each[1][0] - each[0])
    ):
        places = [at for _, (at, _) in run]
        strokes.setdefault(label, []).append(f"M{places[0] % layout.columns} {row}h{len(places)}")
    largest = next(iter(labels.cohorts))
    paths = (tag("path", labels.colour(at) + " thin" * (at == largest), d="".join(own)) for at, own in strokes.items())
    in_words = "All ranks, by group. The cards below say the same in words."
    picture = tag("svg", "", paths, viewBox=f"0 -0.5 {layout.columns} {layout.rows}", role="img", aria_label=in_words)
    told = f"All {len(placed):,} ranks, in their order." + " Each bar is a host." * (len(hosts) > 1)
    pins = _pins(layout, placed, labels)
    told += f" Group {largest} is drawn thin." * (len(strokes) > 1)
    told += " A letter points at one rank of its group." * bool(pins)
    return tag("figure", "", tag("div", "overview", picture, pins), tag("figcaption", "", told))


def _pins(layout: Layout, placed: list[tuple[int, str]], labels: Labels) -> list[Markup]:
    """On each run of suspects if they are few, and then on each cohort but the largest, as there is room."""
    places = {id: divmod(at, layout.columns) for at, id in placed}
    pinned: dict[str, tuple[int, int]] = {}

    def pin_one_of(ids: list[str]) -> None:
        room = _PIN_SIZE * layout.columns
        free = (id for id in ids if all(math.dist(places[id], other) > room for other in pinned.values()))
        if id := next(free, None):
            pinned[id] = places[id]

    suspects = [list(run) for are, run in groupby(places, labels.suspects.__contains__) if are]
    for run in suspects if len(suspects) <= _MOST_PINS // 2 else ():
        pin_one_of([run[len(run) // 2]])
    for cohort in reversed(list(labels.cohorts.values())[1:]):
        if pinned.keys().isdisjoint(cohort.ids):
            pin_one_of(cohort.ids[len(cohort.ids) // 2 :: len(cohort.ids) // _TRIES + 1])
    return [
        tag(
            "span",
            f"pin {labels.colour(labels.of_rank[id])}{' suspect' * (id in labels.suspects)}",
            labels.of_rank[id],
            style=f"left:{(column + 0.5) / layout.columns:.3%};top:{row / layout.rows:.3%}",
            aria_hidden="true",
        )
        for id, (row, column) in list(pinned.items())[:_MOST_PINS]
    ]
