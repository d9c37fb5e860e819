"""Which traceback in a log or an error file is a rank's, and its way into the snapshot."""

from __future__ import annotations

import re
from typing import Literal

from hangdoc.collect.lifecycle.error_messages import redacted
from hangdoc.collect.memory.errors import Raised
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.evidence import paths
from hangdoc.evidence.lifecycle import Error
from hangdoc.evidence.snapshot import Frame
from hangdoc.readers import tracebacks
from hangdoc.readers.cleanup import Line

_HEADING = "Traceback (most recent call last):"
_OF_A_RANK = re.compile(r"\[rank(\d{1,7})\]: ?(.*)")
_MAX_FRAMES = 60
_LINES_AFTER_A_LAST_WORD = 3


def last_in(lines: list[str]) -> Raised | None:
    # The paths stay as they are written: the source is read by them, and the living ranks' frames have the same.
    for trace in tracebacks.read([Line(0, line, line) for line in _from_the_last_heading(lines)], Frame)[:1]:
        if trace.error and trace.frames and not trace.start.text.startswith(" "):  # a launcher quotes any rank's
            return Raised(trace.error, trace.said, [(each.function, each.file, each.line) for each in trace.frames])
    return None


def of_rank(log: str, rank: int, living: set[int | None]) -> Raised | None:
    """torch marks each line with its rank. If a living rank failed there too, the log is of an earlier run."""
    marked = [(int(found[1]), found[2]) for found in _OF_A_RANK.finditer(log)]
    is_stale = any(of in living and text == _HEADING for of, text in marked)
    return None if is_stale else last_in([text for of, text in marked if of == rank])


def last_word(log: str) -> Raised | None:
    """A traceback without a rank's mark, if next to nothing was logged after it."""
    lines = _from_the_last_heading(log.splitlines())
    unindented = sum(bool(line[:1].strip()) for line in lines[1:])
    return last_in(lines) if unindented <= 1 + _LINES_AFTER_A_LAST_WORD else None


def _from_the_last_heading(lines: list[str]) -> list[str]:
    return lines[max((at for at, line in enumerate(lines) if line.endswith(_HEADING)), default=len(lines)) :]


def keep_places(places: list[tuple[str, str, int]], reader: RankReader, library: SourceLibrary) -> list[Frame]:
    """With the user's source behind them, as this rank sees it."""
    kept = []
    half = _MAX_FRAMES // 2
    for function, file, line in places if len(places) <= _MAX_FRAMES else places[:half] + places[-half:]:
        frame = Frame(function, reader.absolute(file), line, paths.short_file(file))
        if library.is_user_code(frame):
            library.add_frame(frame, reader.pid, reader.started)
        kept.append(frame)
    return kept


def keep(
    raised: Raised,
    reader: RankReader,
    library: SourceLibrary,
    state: Literal["handled", "escaped", "written"],
    file: str | None = None,
) -> Error:
    places = keep_places(raised.traceback, reader, library)
    return Error(raised.type, redacted(raised.text, library.vocabulary.names), places, state, file)
