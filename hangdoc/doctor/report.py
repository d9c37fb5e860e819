"""The checks as text for people, and as JSON."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import TextIO

from rich.console import Console
from rich.text import Text

from hangdoc.doctor.gpus import Card
from hangdoc.doctor.probe.run import Probe
from hangdoc.doctor.result import WORST_FIRST, Check, Remedy, Status
from hangdoc.evidence.redaction import json_without_secrets
from hangdoc.report.page import Page, coloured, styled

_SCHEMA = 1
_PLAIN_WIDTH = 80
_LABELS: dict[Status, tuple[str, str]] = {
    "fail": ("FAIL", "bold red"),
    "warn": ("WARN", "bold yellow"),
    "unknown": ("?", "bold cyan"),
    "ok": ("ok", "green"),
    "n/a": ("n/a", "dim"),
}


@dataclass
class Report:
    host: str
    cards: list[Card]
    reading: dict[str, Check]
    hanging: dict[str, Check]
    probe: Probe | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def checks(self) -> dict[str, Check]:
        return self.reading | self.hanging | ({"probe": self.probe.check} if self.probe else {})

    @property
    def status(self) -> Status:
        return min((check.status for check in self.checks.values()), key=WORST_FIRST.index)


def as_json(report: Report) -> str:
    probe = report.probe and {name: value for name, value in asdict(report.probe).items() if name != "check"}
    found = {
        "schema": _SCHEMA,
        "status": report.status,
        "host": report.host,
        "gpus": [{"index": card.index, "name": card.name, "address": card.address} for card in report.cards],
        "checks": [{"id": id, **asdict(check)} for id, check in report.checks.items()],
        "probe": probe,
        "notes": report.notes,
    }
    return json_without_secrets(json.dumps(found, indent=2)) + "\n"


def render_for(stream: TextIO | None, report: Report) -> str:
    console = Console(file=stream)
    if stream is not None and console.is_terminal:
        return coloured(_page(report, console.width).lines)
    return "".join(f"{line.plain.rstrip()}\n" for line in _page(report, _PLAIN_WIDTH).lines)


def _page(report: Report, width: int) -> Page:
    page = Page(width)
    cards = [f"{count} x {name}" for name, count in Counter(card.name for card in report.cards).items()]
    page.prose(" · ".join([_tally(report), report.host, *cards]), style=f"bold {_LABELS[report.status][1]}")
    sections = {"Can hangdoc read a job here?": report.reading, "What here could hang a job?": report.hanging}
    if report.probe:
        sections["Does an all-reduce work?"] = {"probe": report.probe.check}
    column = max(map(len, report.checks))
    for title, checks in sections.items():
        page.gap()
        page.line(styled(title, "bold"))
        for id, check in checks.items():
            _add_check(page, id.ljust(column), check)
    _add_remedies(page, report)
    for note in report.notes:
        page.gap()
        page.prose(note)
    return page


def _tally(report: Report) -> str:
    count = Counter(check.status for check in report.checks.values())
    parts = [f"{count['fail']} FAILED" if count["fail"] else "Nothing failed"]
    parts += [f"{count['warn']} warning{'s' * (count['warn'] > 1)}"] * bool(count["warn"])
    return ", ".join(parts + [f"{count['unknown']} not checked (?)"] * bool(count["unknown"]))


def _add_check(page: Page, id: str, check: Check) -> None:
    label, style = _LABELS[check.status]
    lead, first = f"  {label:<4}  {id}  ", len(page.lines)
    page.prose(check.summary, lead)
    page.lines[first].stylize(style, 2, 2 + len(label))
    for detail in check.details:
        page.prose(detail, " " * len(lead))


def _add_remedies(page: Page, report: Report) -> None:
    """The worst first, and the probe before them: it has tried what the others only suspect. Each is told once."""
    order = sorted(report.checks.items(), key=lambda each: (WORST_FIRST.index(each[1].status), each[0] != "probe"))
    told: set[object] = set()
    for id, check in order:
        new = [remedy for remedy in check.remedies if (remedy.commands or remedy) not in told]
        told.update(remedy.commands or remedy for remedy in new)
        if new:
            page.gap()
            subject = "the all-reduce" if id == "probe" else id
            page.line(styled(f"To {'check' if check.status == 'unknown' else 'fix'} {subject}", "bold"))
        for remedy in new:
            _add_remedy(page, remedy)


def _add_remedy(page: Page, remedy: Remedy) -> None:
    page.prose(remedy.text, "  - ")
    for command in remedy.commands:
        page.line(Text("      "), styled(command, "green"))
    if remedy.cost:
        page.prose(f"Cost: {remedy.cost}", "    ")
