"""Pieces that several sections use."""

from __future__ import annotations

import os

from hangdoc.diagnose.model.result import DecidingValue, Location
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.closeup.views import OTHERS, Closeup, Cohort
from hangdoc.report.html.markup import Content, Markup, tag
from hangdoc.report.wording import dedented

_COLOURS = 8
_VALUES_SHOWN, _VALUES_KEPT = 4, 256


class Labels:
    """A cohort is known by its letter. Its colour only helps, and repeats."""

    def __init__(self, closeup: Closeup) -> None:
        self.cohorts = {cohort.label: cohort for cohort in closeup.cohorts}
        self.suspects = closeup.suspects
        self.of_rank = {id: cohort.label for cohort in closeup.cohorts for id in cohort.ids}
        self._colours = {label: f"c{at % _COLOURS}" for at, label in enumerate(self.cohorts) if label != OTHERS}
        self._has_tree = bool(closeup.tree)

    def colour(self, label: str | None) -> str:
        return self._colours.get(label or "", "grey")

    def chip(self, label: str | None) -> Markup:
        return tag("span", f"chip {self.colour(label)}", label or "?")

    def stack_of(self, cohort: Cohort) -> str | None:
        return f"#stack-{cohort.label}" if self._has_tree and cohort.group is not None else None

    def suspect(self, ids: list[str]) -> Markup | None:
        own = [id for id in ids if id in self.suspects]
        words = "suspect" if len(own) == len(ids) else f"suspect: {name_ranks(own)}"
        return tag("span", "flag", words) if own else None


def section(id: str, title: str, *content: Content) -> Markup:
    return tag("section", "", tag("h2", "", title), *content, id=id)


def hint(*content: Content) -> Markup:
    return tag("p", "hint", *content)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def scrolling(name: str, *content: Content) -> Markup:
    """Only what has the focus can be scrolled by keyboard."""
    return tag("div", "scroll", *content, tabindex=0, role="group", aria_label=name)


def place(location: Location, whole: bool = False) -> Markup:
    file = location.file if whole else os.path.basename(location.file)
    return tag("span", "place", f"{file}:{location.line}, in {location.function}")


def source(excerpt: list[tuple[int, str]], line: int) -> Markup | None:
    rows = [tag("mark" if at == line else "span", "line", text, data_line=at) for at, text in dedented(excerpt)]
    return scrolling("Source", tag("pre", "source", rows)) if rows else None


def values(variables: list[DecidingValue]) -> Markup | None:
    rows = [
        tag("tr", "", tag("th", "", each.expression, scope="row"), tag("td", "", _held(each))) for each in variables
    ]
    return tag("table", "values", tag("tbody", "", rows)) if rows else None


def _held(variable: DecidingValue) -> Content:
    def told(part: list[tuple[list[str], str]]) -> list[Markup]:
        return [tag("div", "", tag("code", "", value), f" on {name_ranks(ids)}") for ids, value in part]

    found = variable.values
    if len(found) <= _VALUES_SHOWN + 1:
        return told(found)
    left_out = f"and {len(found) - _VALUES_KEPT:,} more" if len(found) > _VALUES_KEPT else None
    more = tag("summary", "", f"{len(found) - _VALUES_SHOWN:,} more values")
    return told(found[:_VALUES_SHOWN]), tag("details", "", more, told(found[_VALUES_SHOWN:_VALUES_KEPT]), left_out)
