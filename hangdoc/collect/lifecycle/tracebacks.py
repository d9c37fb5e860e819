"""Tracebacks in a log or an error file, and their way into the snapshot."""

from __future__ import annotations

import re
from typing import Literal

from hangdoc.collect.lifecycle.error_messages import redacted
from hangdoc.collect.memory.errors import Raised
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.evidence import paths
from hangdoc.evidence.lifecycle import Error, Place
from hangdoc.evidence.snapshot import Frame, as_places

_HEADING = "Traceback (most recent call last):"
_FRAME = re.compile(r'\s+File "([^"]+)", line (\d{1,9}), in ([\w<>]+)$')
_ERROR = re.compile(r"(?:[\w<>]+\.)*([A-Za-z_]\w{0,60})(?:: ?(.*))?$")
_OF_A_RANK = re.compile(r"\[rank(\d{1,7})\]: ?(.*)")
_MAX_FRAMES = 60
_LINES_AFTER_A_LAST_WORD = 3


def last_in(lines: list[str]) -> Raised | None:
    start = max((number for number, line in enumerate(lines) if line.endswith(_HEADING)), default=len(lines))
    places = []
    for line in lines[start + 1 :]:
        if frame := _FRAME.match(line):
            places.append((frame[3], frame[1], int(frame[2])))
        elif line[:1].strip():
            error = _ERROR.match(line)
            return Raised(error[1], error[2] or "", places[::-1]) if error and places else None
    return None


def of_rank(log: str, rank: int, living: set[int | None]) -> Raised | None:
    """torch marks each line with its rank. If a living rank failed there too, the log is of an earlier run."""
    marked = [(int(found[1]), found[2]) for found in _OF_A_RANK.finditer(log)]
    stale = max((at for at, (of, text) in enumerate(marked) if of in living and text == _HEADING), default=None)
    if stale is not None:
        return None
    return last_in([text for of, text in marked if of == rank])


def last_word(log: str) -> Raised | None:
    """A traceback without a rank's mark, if next to nothing was logged after it."""
    lines = log.splitlines()
    last_frame = max((number for number, line in enumerate(lines) if _FRAME.match(line)), default=0)
    after = [line for line in lines[last_frame:] if line[:1].strip()]
    return last_in(lines) if len(after) <= 1 + _LINES_AFTER_A_LAST_WORD else None


def keep_places(places: list[tuple[str, str, int]], reader: RankReader, library: SourceLibrary) -> list[Place]:
    """With the user's source behind them, as this rank sees it."""
    kept = []
    half = _MAX_FRAMES // 2
    for function, file, line in places if len(places) <= _MAX_FRAMES else places[:half] + places[-half:]:
        frame = Frame(function, reader.absolute(file), line, paths.short_file(file))
        if library.is_user_code(frame):
            library.add_frame(frame, reader.pid, reader.started)
        kept.append(frame)
    return as_places(kept)


def keep(
    raised: Raised,
    reader: RankReader,
    library: SourceLibrary,
    state: Literal["handled", "escaped", "written"],
    file: str | None = None,
) -> Error:
    places = keep_places(raised.traceback, reader, library)
    return Error(raised.type, redacted(raised.text, library.vocabulary.names), places, state, file)
