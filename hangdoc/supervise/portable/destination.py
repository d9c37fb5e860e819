"""Where the one file goes, and the snapshot that it takes: to a path, or with "-" down a pipe."""

from __future__ import annotations

import os
from pathlib import Path

from hangdoc.errors import CannotLook
from hangdoc.supervise.output import files


def check(name: str, instead_of_a_terminal: str) -> None:
    if name != "-":
        files.check_writable([], Path(name))
    elif os.isatty(1):
        raise CannotLook("Standard output is a terminal, and this is not for reading.", instead_of_a_terminal)


def write(name: str, data: bytes) -> None:
    if name != "-":
        for failure in files.write([files.Content(Path(name), data)]):
            raise failure
        return
    try:
        with open(1, "wb", closefd=False) as output:
            output.write(data)
    except OSError as error:
        raise CannotLook(
            f"Cannot write to standard output: {error.strerror}.", "See why the next command of the pipe ended."
        ) from None
