"""The user's --on-hang command."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
from contextlib import suppress

from hangdoc.collect.system import deadline
from hangdoc.errors import CannotLook
from hangdoc.supervise.output.streams import tell

SECONDS = 30.0
_SHELL = "/bin/sh"
_PLAIN_FIRST_WORD = re.compile(r"\s*([\w./+-]+)(?:\s|$)")


class Hook:
    def __init__(self, command: str) -> None:
        """Checks what can be checked without running it, so that a typo does not show only at the hang."""
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._began = 0.0
        if not command.strip():
            raise CannotLook("The --on-hang command is empty.", "Give a shell command, in quotes.")
        if (parsed := _shell("-n", "-c", command)) and parsed.returncode:
            raise CannotLook(f"The --on-hang command does not parse ({parsed.stderr.strip()}).", "Check its quotes.")
        if first := _PLAIN_FIRST_WORD.match(command):
            test = '[ -f "$1" ] && [ -x "$1" ]' if "/" in first[1] else 'command -v -- "$1"'
            if (found := _shell("-c", test, "sh", first[1])) and found.returncode:
                raise CannotLook(
                    f"The --on-hang command starts with {first[1]}, which is no program that can be run.",
                    "Check its name, and that it is executable.",
                )

    def start(self, report: str) -> None:
        self._began = time.monotonic()
        try:
            # Its own session: it can then be ended whole. Its output goes to standard error, away from --json.
            process = self._process = subprocess.Popen(
                [_SHELL, "-c", self._command], stdin=subprocess.PIPE, stdout=2, bufsize=0, start_new_session=True
            )
        except OSError as error:
            tell(f"hangdoc: Cannot start the --on-hang command: {error.strerror}.")
            return
        deadline.within(0, lambda: _feed(process, report))

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            if self._process:
                self._process.wait(max(0.0, self._began + seconds - time.monotonic()))

    def finish(self) -> None:
        self.wait(SECONDS)
        if self._process is None:
            return
        if self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self.wait(SECONDS + 1)
            tell(f"hangdoc: The --on-hang command did not finish in {SECONDS:g} s, and was ended.")
        elif self._process.returncode:
            tell(f"hangdoc: The --on-hang command failed with exit status {self._process.returncode}.")


def _shell(*arguments: str) -> subprocess.CompletedProcess[str] | None:
    """None if it does not answer, as with a dead mount on PATH."""
    return deadline.within(
        5, lambda: subprocess.run([_SHELL, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    )


def _feed(process: subprocess.Popen[bytes], report: str) -> None:
    assert process.stdin
    with suppress(OSError), process.stdin as pipe:  # it need not read it
        data = report.encode(errors="replace")
        while data:
            data = data[pipe.write(data) :]
