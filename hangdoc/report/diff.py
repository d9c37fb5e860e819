"""Unified diffs for `patch -p1` and `git apply`. Not difflib's, whose context cannot differ from change to change."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher


@dataclass(frozen=True)
class Change:
    """Puts `rows` in place of `[start:stop]`."""

    start: int
    stop: int
    rows: list[bytes]  # with their ends
    before: int = 0  # lines of context
    after: int = 0


def creation(name: str, rows: list[bytes]) -> bytes:
    return b"--- /dev/null\n+++ %s\n%s" % (_named("b", name), _hunk([], [Change(0, 0, rows)], 0))


def of_file(name: str, rows: list[bytes], changes: list[Change]) -> bytes:
    """Without git's own header, by which it would take the name from the top of the repository."""
    hunks: list[list[Change]] = []
    for change in changes:
        if hunks and change.start - change.before <= hunks[-1][-1].stop + hunks[-1][-1].after:
            hunks[-1].append(change)
        else:
            hunks.append([change])
    text, shift = b"--- %s\n+++ %s\n" % (_named("a", name), _named("b", name)), 0
    for hunk in hunks:
        text += _hunk(rows, hunk, shift)
        shift += _growth(hunk)
    return text


def _growth(changes: list[Change]) -> int:
    return sum(len(change.rows) - (change.stop - change.start) for change in changes)


def _hunk(rows: list[bytes], changes: list[Change], shift: int) -> bytes:
    end, before = changes[-1].stop + changes[-1].after, changes[0].before
    # To `patch`, less context below than above means the end of the file.
    at = first = changes[0].start - (before if end == len(rows) else min(before, changes[-1].after))
    body = b""
    for change in changes:
        body += _marked(b" ", rows[at : change.start]) + _compared(rows[change.start : change.stop], change.rows)
        at = change.stop
    old, new = _span(first, end - first), _span(first + shift, end - first + _growth(changes))
    return b"@@ -%s +%s @@\n%s%s" % (old, new, body, _marked(b" ", rows[at:end]))


def _compared(old: list[bytes], new: list[bytes]) -> bytes:
    """Lines that stay are context, but not at either end: `patch` goes by how much of it is there."""
    parts = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return b"".join(
        _marked(b" ", old[start:stop])
        if kind == "equal" and 0 < at < len(parts) - 1
        else _marked(b"-", old[start:stop]) + _marked(b"+", new[first:end])
        for at, (kind, start, stop, first, end) in enumerate(parts)
    )


def _span(first: int, count: int) -> bytes:
    return b"%d,%d" % (first + bool(count), count)


def _marked(sign: bytes, rows: Iterable[bytes]) -> bytes:
    return b"".join(sign + row + (b"" if row.endswith(b"\n") else b"\n\\ No newline at end of file\n") for row in rows)


def _named(side: str, name: str) -> bytes:
    """Both programs read C's quoting."""
    data = os.fsencode(f"{side}/{name}")
    if re.fullmatch(rb"[\w./+@=,-]+", data):
        return data
    return b'"%s"' % re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], data)
