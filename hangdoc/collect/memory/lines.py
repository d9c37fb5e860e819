"""From a place in a function's bytecode to its line, by the three formats that CPython has had for that table."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from hangdoc.collect.memory.layout import LineFormat

_NO_LINE = -128
# The kinds of entry from 3.11 on. Those below the first stay on the line, and three from it on add 0, 1 or 2.
_ONE_LINE, _NO_COLUMNS, _LONG = 10, 13, 14


def line_at(table: bytes, kind: LineFormat, first_line: int, offset: int) -> int:
    """Code without a line of its own gets the one before it."""
    line, end = first_line, 0
    pairs = _locations(table) if kind == "locations" else struct.iter_unpack("Bb", table[: len(table) // 2 * 2])
    for length, step in pairs:
        end += length
        if kind == "starts" and end > offset:
            break
        line += 0 if kind == "ranges" and step == _NO_LINE else step
        if kind != "starts" and end > offset:
            break
    return line


def _locations(table: bytes) -> Iterator[tuple[int, int]]:
    """Only the first byte of an entry has its top bit set."""
    for position, byte in enumerate(table):
        if byte & 0x80:
            kind = byte >> 3 & 15
            if kind in (_NO_COLUMNS, _LONG):
                step = _signed(table, position + 1)
            else:
                step = kind - _ONE_LINE if _ONE_LINE <= kind < _NO_COLUMNS else 0
            yield 2 * ((byte & 7) + 1), step


def _signed(table: bytes, start: int) -> int:
    value = 0
    for place, byte in enumerate(table[start : start + 6]):
        value |= (byte & 63) << 6 * place
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
