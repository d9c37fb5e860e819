"""Who waits for whom: a list that says it in words, with arrows in its margin."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.closeup.views import Closeup, Waiter
from hangdoc.report.html import parts
from hangdoc.report.html.markup import Markup, tag
from hangdoc.report.html.parts import Labels

_MOST_WAITERS = 24
_MOST_LANES = 8
# A waiter spans three rows of the grid. Arrows arrive at the first line within it, and leave from the second.
_ROWS, _ARRIVES, _LEAVES = 3, 2, 3


def render(closeup: Closeup, labels: Labels) -> Markup | None:
    if not closeup.waiters:
        nobody = parts.hint("No rank is seen to wait for another.")
        return parts.section("waits", "Who waits for whom", nobody) if closeup.tree else None
    hidden, shown = closeup.waiters[:-_MOST_WAITERS], closeup.waiters[-_MOST_WAITERS:]
    lanes = _lanes(shown)
    count = max(lanes.values(), default=0)
    arrows = list(_arrows(shown, lanes, count)) if count <= _MOST_LANES else []
    columns = count + 1 if arrows else 0
    boxes = [_box(waiter, labels, f"{at * _ROWS + 1}/{columns + 1}/span {_ROWS}") for at, waiter in enumerate(shown)]
    template = f"repeat({columns},var(--lane)) " * bool(columns)
    explained = ["An arrow points from the ranks that wait to those that they need."] * bool(arrows)
    if arrows and any(waiter.awaited and not waiter.certain for waiter in shown):
        explained.append(" It is dashed where the evidence does not prove that.")
    if hidden:
        explained.append(f" Not shown: {name_ranks(id for waiter in hidden for id in waiter.ids)}.")
    return parts.section(
        "waits",
        "Who waits for whom",
        parts.hint(explained) if explained else None,
        tag("div", "waits", arrows, boxes, role="list", style=f"grid-template-columns:{template}minmax(0,1fr)"),
    )


def _box(waiter: Waiter, labels: Labels, area: str) -> Markup:
    who = labels.chip(waiter.label), tag("b", "", name_ranks(waiter.ids)), " ", labels.suspect(waiter.ids)
    return tag(
        "div",
        f"waiter {labels.colour(waiter.label)}",
        tag("p", "", who, " ", waiter.doing, (" ", parts.place(waiter.place)) if waiter.place else None),
        parts.hint(waiter.told) if waiter.told else None,
        role="listitem",
        style=f"grid-area:{area}",
    )


def _edges(waiters: list[Waiter]) -> list[tuple[int, int]]:
    index = {id(waiter): at for at, waiter in enumerate(waiters)}
    return [(at, index[id(each)]) for at, waiter in enumerate(waiters) for each in waiter.awaited if id(each) in index]


def _lanes(waiters: list[Waiter]) -> dict[int, int]:
    """By the awaited: all arrows to one share a lane. Short ones get the inner lanes, so that few cross."""
    ends: dict[int, list[int]] = {}
    for source, target in _edges(waiters):
        ends.setdefault(target, [target * _ROWS + _ARRIVES]).append(source * _ROWS + _LEAVES)
    spans = {target: set(range(min(lines), max(lines) + 1)) for target, lines in ends.items()}
    lanes: dict[int, int] = {}
    for target in sorted(spans, key=lambda target: len(spans[target])):
        taken = {lane for other, lane in lanes.items() if spans[other] & spans[target]}
        lanes[target] = min(set(range(1, len(taken) + 2)) - taken)
    return lanes


def _arrows(waiters: list[Waiter], lanes: dict[int, int], count: int) -> Iterator[Markup]:
    for source, target in _edges(waiters):
        top, bottom = sorted((source * _ROWS + _LEAVES, target * _ROWS + _ARRIVES))
        classes = f"arrow {'down' if target > source else 'up'}{'' if waiters[source].certain else ' unproven'}"
        area = f"{top}/{count + 1 - lanes[target]}/{bottom}/{count + 2}"
        yield tag("span", classes, style=f"grid-area:{area}", aria_hidden="true")
