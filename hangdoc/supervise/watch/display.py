"""What `watch` shows while it watches: a table in a terminal, plain lines in a log. All on standard error."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from rich.console import Console

from hangdoc.diagnose.model.result import Status
from hangdoc.diagnose.pipeline.status import status_of
from hangdoc.report import table
from hangdoc.report.page import coloured
from hangdoc.supervise.output.streams import STDERR, tell
from hangdoc.supervise.watch.job_watch import JobWatch

_LOG_LINE_SECONDS = 600.0


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        on_a_terminal = STDERR.file is not None and STDERR.file.isatty()
        self.shows_a_table = on_a_terminal and not self._console.is_dumb_terminal and _is_in_front()
        self._drawn: list[int] = []  # the length of each line
        self._statuses: dict[JobWatch, tuple[object, Status]] = {}
        self._log_at = 0.0

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        self._erase()

    def tell(self, message: str) -> None:
        self._erase()
        tell(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}")

    def show_watches(self, watches: list[JobWatch]) -> None:
        self.show(lambda: self._current(watches), any(watch.rounds > 1 for watch in watches))

    def show(self, statuses: Callable[[], list[Status]], has_seen_motion: bool) -> None:
        """A log gets no line before there were two samples to compare."""
        if STDERR.is_blocked:
            return
        if self.shows_a_table and _is_in_front():
            self._draw(statuses())
        elif time.monotonic() >= self._log_at and has_seen_motion:
            self._drawn, self._log_at = [], time.monotonic() + _LOG_LINE_SECONDS
            for status in statuses():
                self.tell(table.headline(status))

    def _current(self, watches: list[JobWatch]) -> list[Status]:
        """Worked out again only after a new sample."""
        earlier, self._statuses = self._statuses, {}
        for watch in watches:
            if watch.case:
                is_current = watch in earlier and earlier[watch][0] is watch.case
                self._statuses[watch] = earlier[watch] if is_current else (watch.case, status_of(watch.case))
        return [status for _, status in self._statuses.values()]

    def _draw(self, statuses: list[Status]) -> None:
        width, height = self._console.size
        room = max(3, (height - 2) // max(1, len(statuses)))
        lines = [line for status in statuses for line in table.lines(status, time.monotonic(), width - 1, room)]
        STDERR.write(self._eraser() + coloured(lines))
        self._drawn = [line.cell_len for line in lines]

    def _eraser(self) -> str:
        """A terminal that was made narrower has wrapped the lines."""
        rows = sum(max(1, -(-length // self._console.width)) for length in self._drawn)
        self._drawn = []
        return f"\r\x1b[{rows}A\x1b[J" if rows else ""

    def _erase(self) -> None:
        if (eraser := self._eraser()) and _is_in_front():
            STDERR.write(eraser)


def _is_in_front() -> bool:
    """After `hangdoc watch &` the screen is the shell's."""
    with suppress(OSError):
        return os.tcgetpgrp(2) == os.getpgrp()
    return True
