"""What libraries, trainers and launchers log, in tables. Only a message's kind, numbers and ranks are kept."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from hangdoc.evidence import redaction
from hangdoc.evidence.files import LogEvent, LogEventKind
from hangdoc.readers.cleanup import MAX_RANKS, Line, Squeezed, phrase, squeezed
from hangdoc.readers.messages import engines, fabrics, launchers, libraries, nccl, own_errors, pytorch, trainers, waits
from hangdoc.readers.messages.rows import Row, Table
from hangdoc.readers.timeouts import timeouts_in
from hangdoc.readers.traces import rank_list

_OF_THE_JOB = tuple(
    table for each in (launchers, trainers, pytorch, nccl, fabrics, libraries, engines, waits) for table in each.TABLES
)
TABLES = (*_OF_THE_JOB, *own_errors.TABLES)
# An exception of these kinds is no fault of the rank that raised it: it waited, or found that the ranks disagree.
_OF_WAITING: frozenset[LogEventKind | None] = frozenset({
    None, "barrier-timeout", "dump-signal", "heartbeat", "store-timeout", "clients-missing", "setup-timeout",
    "exit-barrier", "loader-timeout", "engine-timeout", "gave-up", "order-differs", "fsdp-order-differs",
    "models-differ", "unused", "sizes-differ", "absent", "peer-lost", "store-lost", "network", "interface",
})  # fmt: skip
_NATIVE_FRAME = phrase(r"frame\#\d")
_LISTED_RANK = re.compile(r"(?<![\d,])(\d{1,5})!?: \[[^\d\]][^\]]{0,2000}\]\s*$")
# People paste their scripts too, and a traceback shows a line of source.
_SOURCE_CODE = re.compile(r"""\s{0,40}(?:raise \w{1,40}|[\w.]{0,40}(?:print|log)[\w.]{0,40})\(\s?f?["']""")
_DIGITS_TO_SPACES = bytes.maketrans(b"0123456789", b" " * 10)

_LOCK_FILE = re.compile(r"(?<![\w/])/[\w./+@=-]{0,300}lock[\w.-]{0,100}(?<!\.)(?![\w/])")


def is_of_waiting(message: str) -> bool:
    """Whether an exception only follows from waiting, or from another rank's trouble. The message is squeezed."""
    if any(_rows_in(message, own_errors.TABLES)):
        return False
    return any(timeouts_in(message)) or any(row.kind in _OF_WAITING for row, _ in _rows_in(message, _OF_THE_JOB))


def meaning(message: str) -> str:
    """As in Raised.what, of the squeezed message of a well-known error of a rank's own. Else empty."""
    others = ((row, found) for row, found in _rows_in(message, _OF_THE_JOB) if row.kind not in _OF_WAITING)
    said = (row.told(found) for row, found in chain(_rows_in(message, own_errors.TABLES), others))
    return next(filter(None, said), "")


def _rows_in(message: str, tables: Iterable[Table]) -> Iterator[tuple[Row, re.Match[str]]]:
    for table in tables:
        for row in table.rows:
            if row.cue in message and (found := row.compiled.search(message)) and not row.is_excepted(message):
                yield row, found


def read(text: Squeezed, rank: int | None) -> tuple[list[LogEvent], list[str]]:
    """The events and their formats. `rank` is that of the whole file."""
    events: dict[tuple[LogEventKind, str], tuple[LogEvent, set[int], set[int]]] = {}
    formats: dict[str, None] = {}
    for table, row, line, found in matches(text):
        if row.kind is None:
            continue
        key = row.kind, row.told(found)
        if key not in events:
            events[key] = LogEvent(row.kind, line.number, line.number, what=key[1]), set(), set()
        event, lines, ranks = events[key]
        lines.add(line.number)
        if len(ranks) < MAX_RANKS:
            ranks.update(_about(text, row, line, found, rank))
        if line.number >= event.last:
            event.last, event.numbers = line.number, _numbers(row, found)
            if row.kind == "lock-wait" and (path := _LOCK_FILE.search(line.text)):
                event.path = redaction.path(path[0])
        formats[table.format] = None
    for event, lines, ranks in events.values():
        event.first, event.count, event.ranks = min(lines), len(lines), sorted(ranks)
    for found in _NATIVE_FRAME.finditer(text.text):
        text.claim(*found.span())
    return [event for event, _, _ in events.values()], list(formats)


def matches(text: Squeezed) -> Iterator[tuple[Table, Row, Line, re.Match[str]]]:
    # A log repeats itself but for its numbers, so what stands between them is soon searched.
    words = b" ".join(set(text.text.encode(errors="replace").translate(_DIGITS_TO_SPACES).split()))
    for table in TABLES:
        for row in table.rows:
            if row.cue.encode() not in words:
                continue
            judged, fits = None, True
            for line, found in text.find(row.compiled):
                if line is not judged:
                    judged, fits = line, _fits(row, line)
                if fits:
                    yield table, row, line, found


def _fits(row: Row, line: Line) -> bool:
    if _SOURCE_CODE.match(line.text) or (row.unless and row.is_excepted(squeezed(line.raw))):
        return False
    return not row.only_if or bool(re.search(row.only_if, line.raw))


def _numbers(row: Row, found: re.Match[str]) -> list[int]:
    named = found.re.groupindex.values()
    numbers = [int(each) for index, each in enumerate(found.groups(), 1) if each and index not in named]
    return [sum(numbers)] if row.kind == "requests" else numbers


def _about(text: Squeezed, row: Row, line: Line, found: re.Match[str], of_the_file: int | None) -> list[int]:
    if row is libraries.HOROVOD_LIST:
        return list(_listed_after(text, text.claim(found.end() - 1, found.end())))
    if "ranks" in found.re.groupindex:
        return rank_list(found["ranks"] or "")
    return [] if (writer := line.rank_or(of_the_file)) is None else [writer]


def _listed_after(text: Squeezed, heading: Line) -> Iterator[int]:
    """The clean-up takes the number before a colon for a launcher's prefix."""
    start = text.lines_up_to(heading.number)
    for line in map(text.lines.__getitem__, range(start, len(text.lines))):
        if line.known or not (found := _LISTED_RANK.search(line.raw)):
            return
        line.known = True
        yield int(found[1])
