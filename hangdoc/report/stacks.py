"""Groups of ranks and their stacks, for a terminal."""

from __future__ import annotations

import os
from collections.abc import Iterator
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


def short_place(shown: ShownFrame) -> str:
    frame = shown.frame
    return f"{os.path.basename(frame.file) if shown.origin == 'user' else frame.short_file or frame.file}:{frame.line}"


def _rows(diagnosis: Diagnosis) -> list[tuple[list[str], str, Group]]:
    """Ranks with one stack may still be gathering different modules."""
    doing = {summary.rank.id: summary.doing for summary in diagnosis.ranks}
    rows: dict[tuple[int, str], tuple[list[str], str, Group]] = {}
    for number, group in enumerate(diagnosis.groups):
        for id in group.ids:
            rows.setdefault((number, doing[id]), ([], doing[id], group))[0].append(id)
    return list(rows.values())


def _names(diagnosis: Diagnosis, rows: list[tuple[list[str], str, Group]]) -> list[str]:
    meshes = {summary.rank.id: summary.rank.mesh for summary in diagnosis.ranks}
    return [with_place(name_ranks(ids), map(meshes.get, ids)) for ids, _, _ in rows]


def add_table(page: Page, diagnosis: Diagnosis) -> None:
    """A line for each group: what it does, at which line of the user's."""
    rows = _rows(diagnosis)
    shown = rows[:_MAX_GROUPS]
    cells = []
    for label, (_, doing, group) in zip(_names(diagnosis, shown), shown, strict=True):
        frame = next((found for found in group.frames if found.origin == "user"), group.frames[0])
        cells.append([printable(text) for text in (label, doing, f"{short_place(frame)} {frame.frame.function}")])
    for names, doing, place in lay_out(cells, page.width - len(GAP)):
        line = Text(GAP).join([Text(), styled(names, "bold"), Text(doing), styled(place, "cyan")])
        line.rstrip()
        page.line(line)
    _add_omitted(page, rows[_MAX_GROUPS:])


def add_stacks(page: Page, diagnosis: Diagnosis, verbose: bool) -> None:
    rows = _rows(diagnosis)
    shown = rows if verbose else rows[:_MAX_GROUPS]
    for label, (_, doing, group) in zip(_names(diagnosis, shown), shown, strict=True):
        page.gap()
        page.line("  ", styled(label, "bold"), f": {doing}")
        for line in _whole(group) if verbose else _folded(group):
            page.line("    ", *line)
    _add_omitted(page, [] if verbose else rows[_MAX_GROUPS:])


def _add_omitted(page: Page, rows: list[tuple[list[str], str, Group]]) -> None:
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


def _whole(group: Group) -> Iterator[list[str | Text]]:
    return (_frame_line(group, index) for index in range(len(group.frames)))


def _folded(group: Group) -> Iterator[list[str | Text]]:
    """Innermost first: where it is, the user's frames, and where the groups part. The plumbing is counted."""
    users = [index for index, shown in enumerate(group.frames) if shown.origin == "user"]
    kept = {0, group.parts_at, *users[:_MAX_USER_FRAMES]}
    for is_kept, run in groupby(range(len(group.frames)), kept.__contains__):
        indexes = list(run)
        if is_kept:
            yield from (_frame_line(group, index) for index in indexes)
        else:
            hidden = [group.frames[index] for index in indexes]
            names = {"stdlib": "Python", "user": "your code"}
            packages = list(dict.fromkeys(names.get(shown.origin, shown.package) for shown in hidden))
            yield [styled(f"({len(hidden)} frame{'s' * (len(hidden) > 1)} in {', '.join(packages[:4])})", "dim")]
