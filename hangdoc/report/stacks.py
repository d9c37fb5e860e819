"""Groups of ranks and their stacks, for a terminal."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.text import Text

from hangdoc.diagnose.model.result import Diagnosis, Group, ShownFrame
from hangdoc.evidence.mesh import with_place
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.columns import GAP, lay_out
from hangdoc.report.page import Page, styled
from hangdoc.report.printable import printable

_MAX_GROUPS = 6
_MAX_USER_FRAMES = 4

_Row = tuple[list[str], str, Group]  # ranks, what they do, and their stack


def short_place(shown: ShownFrame) -> str:
    frame = shown.frame
    return f"{os.path.basename(frame.file) if shown.origin == 'user' else frame.short_file or frame.file}:{frame.line}"


def _rows(diagnosis: Diagnosis) -> list[_Row]:
    """Ranks with one stack may still be gathering different modules."""
    doing = {summary.rank.id: summary.doing for summary in diagnosis.ranks}
    rows: dict[tuple[int, str], _Row] = {}
    for number, group in enumerate(diagnosis.groups):
        for id in group.ids:
            rows.setdefault((number, doing[id]), ([], doing[id], group))[0].append(id)
    return list(rows.values())


def _named(diagnosis: Diagnosis, rows: list[_Row]) -> list[tuple[str, str, Group]]:
    meshes = {summary.rank.id: summary.rank.mesh for summary in diagnosis.ranks}
    return [(with_place(name_ranks(ids), map(meshes.get, ids)), doing, group) for ids, doing, group in rows]


def add_table(page: Page, diagnosis: Diagnosis) -> None:
    """A line for each group: what it does, at which line of the user's."""
    rows = _rows(diagnosis)
    cells = []
    for label, doing, group in _named(diagnosis, rows[:_MAX_GROUPS]):
        frame = next((found for found in group.frames if found.origin == "user"), group.frames[0])
        cells.append([printable(text) for text in (label, doing, f"{short_place(frame)} {frame.frame.function}")])
    for names, doing, place in lay_out(cells, page.width - len(GAP)):
        line = Text(GAP).join([Text(), styled(names, "bold"), Text(doing), styled(place, "cyan")])
        line.rstrip()
        page.line(line)
    _add_omitted(page, rows[_MAX_GROUPS:])


def add_stacks(page: Page, diagnosis: Diagnosis, verbose: bool) -> None:
    rows = _rows(diagnosis)
    for label, doing, group in _named(diagnosis, rows if verbose else rows[:_MAX_GROUPS]):
        page.gap()
        page.line("  ", styled(label, "bold"), f": {doing}")
        for line in _folded(group, verbose):
            page.line("    ", *line)
    _add_omitted(page, [] if verbose else rows[_MAX_GROUPS:])


def _add_omitted(page: Page, rows: list[_Row]) -> None:
    if rows:
        ids = [id for members, _, _ in rows for id in members]
        page.line(styled(f"  and {name_ranks(ids)} elsewhere: see --verbose", "dim"))


def _frame_line(group: Group, index: int) -> list[str | Text]:
    shown = group.frames[index]
    is_users = shown.origin == "user"
    parts: list[str | Text] = [
        styled(short_place(shown), "cyan" if is_users else "dim"),
        styled(f" {shown.frame.function}", "" if is_users else "dim"),
    ]
    if is_users and shown.source:
        parts.append(f":  {shown.source.strip()}")
    if index == group.parts_at:
        parts.append(styled("  <- the stacks first differ here", "yellow"))
    return parts


def _folded(group: Group, verbose: bool) -> Iterator[list[str | Text]]:
    """Innermost first: where it is, the user's frames, and where the groups part. The plumbing is counted."""
    users = [index for index, shown in enumerate(group.frames) if shown.origin == "user"]
    kept = {0, group.parts_at, *users[:_MAX_USER_FRAMES]}
    for is_kept, run in groupby(range(len(group.frames)), lambda index: verbose or index in kept):
        indexes = list(run)
        if is_kept:
            yield from (_frame_line(group, index) for index in indexes)
        else:
            hidden = [group.frames[index] for index in indexes]
            yield [styled(f"({len(hidden)} frame{'s' * (len(hidden) > 1)} in {packages_of(hidden)})", "dim")]


def packages_of(frames: Iterable[ShownFrame]) -> str:
    names = {"stdlib": "Python", "user": "your code"}
    return ", ".join(list(dict.fromkeys(names.get(shown.origin, shown.package) for shown in frames))[:4])
