"""The live table of `watch`, and the line that stands for it in a log."""

from __future__ import annotations

from collections import Counter

from rich.text import Text

from hangdoc.diagnose.model.result import RankStatus, Status
from hangdoc.evidence.durations import duration
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.page import styled
from hangdoc.report.printable import printable
from hangdoc.report.wording import file_line

_HEADINGS = ("RANK", "STATE", "STEP", "YOUR LINE", "NO PROGRESS", "READ")
_STYLES = ("bold", "", "", "cyan", "yellow", "dim")
_STATE, _LINE = 1, 3
_GAP = "  "


def headline(status: Status) -> str:
    steps = [rank.step for rank in status.ranks if rank.step is not None]
    at = f" at step {max(steps)}" if steps else ""
    return f"{status.word}{at}, {name_ranks(rank.id for rank in status.ranks)}"


def lines(status: Status, now: float, width: int, height: int) -> list[Text]:
    """No line is wider than `width`, and they are no more than `height`."""
    ranks = status.ranks if len(status.ranks) <= height - 2 else _odd_ones_first(status.ranks)
    shown = ranks if len(ranks) <= height - 2 else ranks[: max(0, height - 3)]
    rows = [_HEADINGS, *(_cells(rank, now) for rank in shown)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADINGS))]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > width and max(widths[_STATE], widths[_LINE]) > 9:
        widths[_STATE if widths[_STATE] > widths[_LINE] else _LINE] -= 1
    top = styled(headline(status), "bold green" if status.word == "progressing" else "bold yellow")
    found = [Text.assemble(top, styled(f" · stall time {duration(status.stall_seconds)}", "dim"))]
    for row in rows:
        styles = ("dim",) * len(row) if row is _HEADINGS else _STYLES
        found.append(Text(_GAP).join(map(styled, map(_fitted, row, widths), styles)))
    if hidden := ranks[len(shown) :]:
        found.append(styled(f"and {name_ranks(rank.id for rank in hidden)}", "dim"))
    for line in found:
        line.truncate(width)
    return found


def _odd_ones_first(ranks: list[RankStatus]) -> list[RankStatus]:
    """Of those at rest: ranks that move are each somewhere else."""
    counts = Counter((rank.doing, rank.location) for rank in ranks if rank.quiet_seconds)
    return sorted(ranks, key=lambda rank: counts[rank.doing, rank.location] if rank.quiet_seconds else len(ranks))


def _cells(rank: RankStatus, now: float) -> tuple[str, ...]:
    place, age = rank.location, max(0.0, now - rank.seen_at)
    return (
        rank.id,
        printable(rank.doing),
        "-" if rank.step is None else str(rank.step),
        printable(f"{file_line(place)} {place.function}").replace("\t", " ") if place else "-",
        duration(rank.quiet_seconds + age) if rank.quiet_seconds else "-",
        f"{duration(age)} ago",
    )


def _fitted(text: str, width: int) -> str:
    return text.ljust(width) if len(text) <= width else f"{text[: width - 1]}…"
