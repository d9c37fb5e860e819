"""A job's logs and error files."""

from __future__ import annotations

import os
import stat


def read_end(path: str, size: int = 256 << 10) -> str:
    """The end of a regular file. Anything else is not opened: reading a pipe would take the job's data."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            file.seek(max(0, status.st_size - size))
            return file.read(size).decode(errors="replace")
    except (OSError, ValueError):
        return ""
