"""The merged stacks. A frame opens to its source and values; a library's frames are folded into one row."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.closeup.views import OTHERS, Branch, Closeup, Cohort, Stop
from hangdoc.report.html import parts
from hangdoc.report.html.markup import Content, Markup, tag
from hangdoc.report.html.parts import Labels
from hangdoc.report.stacks import packages_of, short_place

_MOST_CHIPS = 8


def render(closeup: Closeup, labels: Labels) -> Markup | None:
    if not closeup.tree:
        return None
    tree = _Tree(labels)
    others = labels.cohorts.get(OTHERS)
    return parts.section(
        "stacks",
        "Stacks",
        parts.hint(
            "Outermost call first. Open a frame for its source and each rank's values. "
            "Of a tensor, only the shape and type are read.",
            f" Not drawn: {others.names}, whose stacks --json lists." if others else None,
        ),
        tag("div", "tree", (tree.branch(each, parts_here=len(closeup.tree) > 1) for each in closeup.tree)),
    )


class _Tree:
    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._has_opened = False

    def branch(self, branch: Branch, parts_here: bool) -> Markup:
        labels, ids = self._labels, [id for cohort in branch.cohorts for id in cohort.ids]
        alone = branch.cohorts[0] if len(branch.cohorts) == 1 else None
        flag = None if branch.branches else labels.suspect(ids)
        chips = [labels.chip(label) for label in labels.cohorts if any(each.label == label for each in branch.cohorts)]
        names = tag("b", "", alone.names if alone else name_ranks(ids))
        head = tag("p", "who", chips if len(chips) <= _MOST_CHIPS else None, names, " ", flag)
        return tag(
            "div",
            f"branch {labels.colour(alone.label if alone else None)}",
            # A link leads to the top of the branch in which a stack ends.
            (tag("span", "", id=f"stack-{cohort.label}", tabindex=-1) for cohort in branch.resting),
            head,
            self._stops(branch, parts_here),
            (self._resting(cohort, is_named=not alone) for cohort in branch.resting),
            tag("p", "fork", "The stacks first differ here") if branch.branches else None,
            (self.branch(each, parts_here=True) for each in branch.branches),
        )

    def _resting(self, cohort: Cohort, is_named: bool) -> Markup:
        who = (tag("b", "", cohort.names), ": ") if is_named else None
        return tag("p", "rest", self._labels.chip(cohort.label), who, cohort.doing)

    def _stops(self, branch: Branch, parts_here: bool) -> Iterator[Content]:
        last = len(branch.stops) - 1

        def matters(at: int) -> bool:
            is_an_end = (at == 0 and parts_here) or (at == last and bool(branch.resting))
            return is_an_end or branch.stops[at].shown.origin == "user"

        for is_shown, run in groupby(range(last + 1), matters):
            stops = [branch.stops[at] for at in run]
            if is_shown or len(stops) == 1:
                yield map(self._stop, stops)
                continue
            told = f"{len(stops):,} frames in {packages_of(each.shown for each in stops)}"
            yield tag("details", "folded", tag("summary", "", told), map(self._stop, stops))

    def _stop(self, stop: Stop) -> Markup:
        shown, frame = stop.shown, stop.shown.frame
        opens = stop.is_blamed and bool(stop.excerpt or stop.variables) and not self._has_opened
        self._has_opened |= opens
        differing = [each for each in stop.variables if len(each.values) > 1]
        badge = "1 value differs" if len(differing) == 1 else f"{len(differing)} values differ"
        summary = tag(
            "summary",
            "",
            tag("b", "", frame.function),
            " ",
            tag("span", "place", short_place(shown)),
            (" ", tag("span", "badge", badge)) if differing else None,
            (" ", tag("code", "", shown.source.strip())) if shown.origin == "user" and shown.source else None,
        )
        body = tag(
            "div",
            "",
            tag("p", "where", tag("span", "place", f"{frame.file}:{frame.line}")),
            parts.source(stop.excerpt, frame.line) or parts.hint("Its source was not kept."),
            (tag("p", "label", "Differs between ranks"), parts.values(differing)) if differing else None,
            _alike(stop),
        )
        return tag("details", "frame own" if shown.origin == "user" else "frame", summary, body, open=opens)


def _alike(stop: Stop) -> Content:
    if not stop.variables:
        return parts.hint("No values were read.")
    same = [each for each in stop.variables if len(each.values) == 1]
    items = (tag("li", "", tag("b", "", each.expression), f" = {each.values[0][1]}") for each in same)
    title = f"{'Alike on' if len(stop.read_on) > 1 else 'On'} {name_ranks(stop.read_on)}"
    more = parts.hint(f"And {stop.more_variables:,} more, which --save keeps.") if stop.more_variables else None
    return (tag("p", "label", title), tag("ul", "same", items)) if same else None, more
