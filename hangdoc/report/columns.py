"""Rows of text in columns that fit a width. A long cell goes on below, so that no part of a name is lost."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len

GAP = "  "


def lay_out(rows: Sequence[Sequence[str]], width: int) -> Iterator[list[str]]:
    """Each line's cells, padded. The widest column gives way first, down to its longest piece."""
    columns = list(zip(*rows, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    least = [max(cell_len(piece.rstrip()) for cell in column for piece in _pieces(cell, 0)) for column in columns]
    while sum(widths) + len(GAP) * (len(widths) - 1) > width and widths != least:
        widths[max(range(len(widths)), key=lambda at: widths[at] * (widths[at] > least[at]))] -= 1
    for row in rows:
        for cells in zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            yield [cell + " " * (room - cell_len(cell)) for cell, room in zip(cells, widths, strict=True)]


def _pieces(text: str, width: int) -> list[str]:
    """Words. One that is too long is cut behind its dots and commas, unless it is a file's line."""
    words = re.split(r"(?<= )", text)
    stays = (cell_len(word.rstrip()) <= width or re.search(r":\d+ ?$", word) for word in words)
    cut = ([word] if whole else re.split(r"(?<=[.,])(?=\S)", word) for word, whole in zip(words, stays, strict=True))
    return [piece for pieces in cut for piece in pieces]


def _wrapped(text: str, width: int) -> list[str]:
    lines = [""]
    for piece in _pieces(text, width):
        if lines[-1] and cell_len((lines[-1] + piece).rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]
