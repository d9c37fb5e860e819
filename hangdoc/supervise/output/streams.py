"""Standard output and error. A reader that has stopped reading must not hold up a report file or the kill."""

from __future__ import annotations

import os
import select
import stat
import sys
import threading
import time
from contextlib import suppress
from typing import TextIO

from hangdoc.errors import CannotLook
from hangdoc.report.github import defused
from hangdoc.report.printable import printable

_SECONDS = 2.0
_LARGEST_PIPE = 1 << 22
_AT_A_PROMPT = os.isatty(0)  # asked now, since run's observer gives up its standard input
_SET_IN_CI = ("CI", "GITHUB_ACTIONS", "JENKINS_URL", "TF_BUILD", "TEAMCITY_VERSION", "CODEBUILD_BUILD_ID")


def on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


class Stream:
    def __init__(self, file: TextIO | None) -> None:
        self.file = file  # None if it was closed before we started
        self.error: OSError | None = None
        self._writer: threading.Thread | None = None

    @property
    def is_blocked(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    @property
    def is_a_screen(self) -> bool:
        """A CI service may give its jobs a terminal, and keeps what is written there."""
        return self.file is not None and self.file.isatty() and not any(map(os.environ.get, _SET_IN_CI))

    @property
    def is_piped_from_a_screen(self) -> bool:
        """As by `2>&1 | tee log`, typed at a prompt."""
        with suppress(OSError):
            return self.file is not None and stat.S_ISFIFO(os.fstat(self.file.fileno()).st_mode) and _AT_A_PROMPT
        return False

    def write(self, text: str) -> None:
        """Waits for a moment. After that the text still goes out, in its turn, if the reader comes back."""
        earlier = self._writer if self.is_blocked else None
        self._writer = threading.Thread(target=self._write, args=(text, earlier), daemon=True)
        self._writer.start()
        self._writer.join(0 if earlier else _SECONDS)

    def drain(self, seconds: float | None = None) -> None:
        if self._writer:
            self._writer.join(seconds)

    def finish(self, seconds: float) -> None:
        """Before the process ends. A full pipe is made larger, so that it takes the rest without its reader."""
        import fcntl  # `analyze` also runs where there is none

        end = time.monotonic() + seconds
        self.drain(0.1)
        while self.file and self.is_blocked and time.monotonic() < end:
            with suppress(OSError):  # no pipe, or as large as it may be
                if (size := fcntl.fcntl(self.file, fcntl.F_GETPIPE_SZ)) < _LARGEST_PIPE:
                    fcntl.fcntl(self.file, fcntl.F_SETPIPE_SZ, 2 * size)
            self.drain(0.25)

    def _write(self, text: str, earlier: threading.Thread | None) -> None:
        # Not through the file object: Python would wait for its lock at exit.
        if earlier:
            earlier.join()
        if self.file is None:
            self.error = OSError(0, "It is closed")
            return
        data = memoryview(text.encode(self.file.encoding or "utf-8", errors="replace"))
        while data:
            try:
                data = data[os.write(self.file.fileno(), data) :]
            except BlockingIOError:  # the job shares this descriptor, and may have made it non-blocking
                select.select([], [self.file], [])
            except OSError as error:
                self.error = error
                return


STDOUT, STDERR = Stream(sys.__stdout__), Stream(sys.__stderr__)


def tell(message: str) -> None:
    STDERR.write(f"{defused(printable(message)) if on_github() else printable(message)}\n")


def complain(error: CannotLook) -> None:
    for line in (f"hangdoc: {error.cause}", *error.remedy.split("\n")):
        tell(line)
