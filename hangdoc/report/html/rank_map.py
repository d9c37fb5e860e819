"""The ranks by host. In a large job, hosts that look the same share a card."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.model.result import Diagnosis, RankSummary
from hangdoc.evidence.hosts import name_hosts
from hangdoc.evidence.mesh import shared_place
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.closeup.views import Cohort
from hangdoc.report.html import overview, parts
from hangdoc.report.html.markup import Content, Markup, data, tag
from hangdoc.report.html.parts import Labels
from hangdoc.report.printable import printable
from hangdoc.report.stacks import short_place
from hangdoc.report.wording import MISSING_IN_SHORT

_MOST_CELLS = 256
_MOST_HOSTS = 32
_MOST_CARDS = 12
_LEGEND_ROWS = 10

Hosts = dict[str, list[RankSummary]]


def render(diagnosis: Diagnosis, labels: Labels) -> Markup | None:
    if not labels.cohorts:
        return None
    hosts: Hosts = {}
    for summary in diagnosis.ranks:
        hosts.setdefault(summary.rank.host or "Host not known", []).append(summary)
    is_large = len(hosts) > _MOST_HOSTS or len(diagnosis.ranks) > _MOST_CELLS
    cards = _of_like_hosts(hosts, labels) if is_large else (_of_host(*each, labels) for each in hosts.items())
    layout = overview.lay_out(hosts)
    return parts.section(
        "ranks",
        "Ranks by host",
        _legend(labels),
        _finder(),
        overview.render(layout, hosts, labels) if is_large else None,
        tag("div", "hosts", _of_the_unread(diagnosis, labels), cards),
        tag("div", "", id="found", role="status"),
        data("rank-data", _for_the_script(layout, hosts, labels)),
    )


def _legend(labels: Labels) -> Content:
    def table(cohorts: list[Cohort]) -> Markup:
        return tag("ul", "legend", (_legend_row(cohort, labels) for cohort in cohorts))

    cohorts = list(labels.cohorts.values())
    if len(cohorts) <= _LEGEND_ROWS + 2:
        return table(cohorts)
    cohorts[1:] = sorted(cohorts[1:], key=lambda cohort: labels.suspects.isdisjoint(cohort.ids))
    more = tag("summary", "", parts.counted(len(cohorts) - _LEGEND_ROWS, "more group"))
    return table(cohorts[:_LEGEND_ROWS]), tag("details", "", more, table(cohorts[_LEGEND_ROWS:]))


def _legend_row(cohort: Cohort, labels: Labels) -> Markup:
    at, target = cohort.rests_at, labels.stack_of(cohort)
    link = tag("a", "place", f"{short_place(at)} {at.frame.function}", href=target) if at else None
    who = tag("span", "", tag("b", "", cohort.names), " ", labels.suspect(cohort.ids))
    return tag("li", "", labels.chip(cohort.label), who, tag("span", "", cohort.doing), tag("span", "", link))


def _finder() -> Markup:
    """The script shows it."""
    field = tag("input", "", id="find", type="search", autocomplete="off", spellcheck="false")
    return tag("div", "finder", tag("label", "", "Find a rank or host", for_="find"), field, hidden=True)


def _card(title: str, remark: str, content: Content, classes: str = "") -> Markup:
    return tag("div", f"host {classes}".strip(), tag("h3", "", title, " ", tag("small", "", remark)), content)


def _of_host(host: str, ranks: list[RankSummary], labels: Labels) -> Markup:
    if len(ranks) > _MOST_CELLS:
        return _card(host, parts.counted(len(ranks), "rank"), _by_cohort(ranks, labels))
    return _card(host, "", tag("div", "cells", (_cell(summary.rank.id, labels) for summary in ranks)))


def _by_cohort(ranks: list[RankSummary], labels: Labels) -> Iterator[Markup]:
    ids: dict[str, list[str]] = {label: [] for label in labels.cohorts}
    for summary in ranks:
        ids[labels.of_rank[summary.rank.id]].append(str(summary.rank.id))
    present = [(label, own) for label, own in ids.items() if own]
    present[1:] = sorted(present[1:], key=lambda each: labels.suspects.isdisjoint(each[1]))
    for label, own in present[:_LEGEND_ROWS]:
        yield tag("p", "", labels.chip(label), f" {name_ranks(own)} ", labels.suspect(own))
    if rest := [id for _, own in present[_LEGEND_ROWS:] for id in own]:
        yield parts.hint(f"and {name_ranks(rest)}")


def _cell(id: str, labels: Labels, is_named: bool = True) -> Markup:
    cohort, is_suspect = labels.cohorts[labels.of_rank[id]], id in labels.suspects
    classes = f"cell {labels.colour(cohort.label)}{' suspect' * is_suspect}"
    if not is_named:
        return tag("span", classes, cohort.label)
    told = f"{name_ranks([str(id)])}, group {cohort.label}{', suspect' * is_suspect}: {cohort.doing}"
    content, target = (id, tag("small", "", cohort.label)), labels.stack_of(cohort) or "#ranks"
    # Hundreds of tab stops would be a trap. The script gives them one, and the arrow keys.
    return tag("a", classes, content, href=target, tabindex=-1, title=told, aria_label=told, data_rank=id)


def _of_like_hosts(hosts: Hosts, labels: Labels) -> Iterator[Markup]:
    """Those with a suspect first, then the rarest. The commonest is always there, to compare them with."""
    alike: dict[tuple[tuple[str, bool], ...], list[str]] = {}
    for host, ranks in hosts.items():
        ids = (summary.rank.id for summary in ranks)
        alike.setdefault(tuple((labels.of_rank[id], id in labels.suspects) for id in ids), []).append(host)
    kinds = sorted(alike.items(), key=lambda kind: (not any(suspect for _, suspect in kind[0]), len(kind[1])))
    left_out = [host for _, names in kinds[_MOST_CARDS - 1 : -1] for host in names]
    del kinds[_MOST_CARDS - 1 : -1]
    for _, names in kinds:
        if len(names) <= 2:
            yield from (_of_host(host, hosts[host], labels) for host in names)
            continue
        example, ranks = hosts[names[0]], [summary for host in names for summary in hosts[host]]
        cells = tag("div", "cells", (_cell(summary.rank.id, labels, is_named=False) for summary in example))
        who = parts.hint(name_ranks(str(summary.rank.id) for summary in ranks))
        content = (cells, who) if len(example) <= _MOST_CELLS else _by_cohort(ranks, labels)
        yield _card(f"{len(names):,} hosts alike", name_hosts(names), content)
    if left_out:
        ranks = [summary for host in left_out for summary in hosts[host]]
        yield _card(parts.counted(len(left_out), "more host"), name_hosts(left_out), _by_cohort(ranks, labels))


def _of_the_unread(diagnosis: Diagnosis, labels: Labels) -> Iterator[Markup]:
    kinds: dict[str, list[str]] = {}
    for gap in diagnosis.gaps:
        kinds.setdefault(gap.detail or gap.reason, []).append(gap.host)
    for detail, names in list(kinds.items())[:_MOST_CARDS]:
        yield _card(name_hosts(names), "", tag("p", "", f"Not read: {detail}"), "unread")
    for missing in diagnosis.missing:
        ids = list(map(str, missing.ranks))
        title = MISSING_IN_SHORT[missing.reason].capitalize()
        yield _card(title, "", tag("p", "", name_ranks(ids), " ", labels.suspect(ids)), "unread")


def _for_the_script(layout: overview.Layout, hosts: Hosts, labels: Labels) -> object:
    """A rank is [id, PID, index of its kind]. A kind is all else that is said of it."""
    kinds: dict[tuple[str, bool, str, int | None, str], int] = {}

    def rank(summary: RankSummary) -> object:
        own = summary.rank
        place = ", ".join(f"{axis} {at}" for axis, at in shared_place([own.mesh]).items()) if own.mesh else ""
        doing = f"{summary.doing}: {own.problem}" if own.problem else summary.doing
        kind = labels.of_rank[own.id], own.id in labels.suspects, doing, summary.step, place
        return own.id if own.id.isdecimal() else printable(own.id), own.pid, kinds.setdefault(kind, len(kinds))

    listed = [(printable(host), layout.starts[host], list(map(rank, ranks))) for host, ranks in hosts.items()]
    told = [
        {
            "label": label,
            "colour": labels.colour(label),
            "stack": labels.stack_of(labels.cohorts[label]),
            "suspect": is_suspect,
            "doing": printable(doing),
            "step": step,
            "place": printable(place),
        }
        for label, is_suspect, doing, step, place in kinds
    ]
    return {"columns": layout.columns, "rows": layout.rows, "hosts": listed, "kinds": told}
