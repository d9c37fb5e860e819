"""A job's regular files. Anything else is not opened: reading a pipe or a device would take the job's data."""

from __future__ import annotations

import os
import stat
from contextlib import suppress


def read_whole(path: str, most: int) -> tuple[bytes, float] | None:
    """With the time of its last change. None if it has more bytes than that."""
    with suppress(OSError, ValueError):
        if (status := os.stat(path)).st_size <= most:
            return _read(path, status, 0, most), status.st_mtime
    return None


def read_start(path: str, size: int) -> str:
    with suppress(OSError, ValueError):
        return _read(path, os.stat(path), 0, size).decode(errors="replace")
    return ""


def read_end(path: str, size: int = 256 << 10) -> str:
    with suppress(OSError, ValueError):
        return _read(path, status := os.stat(path), max(0, status.st_size - size), size).decode(errors="replace")
    return ""


def _read(path: str, status: os.stat_result, start: int, size: int) -> bytes:
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        file.seek(start)
        return file.read(size)
