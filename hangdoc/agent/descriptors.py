"""A job may close every descriptor, and then reuse the numbers. Ours must never be taken for its own."""

from __future__ import annotations

import fcntl
import os

# Well above those that a job may expect to get, or overwrite with dup2.
_FIRST = 200


class Descriptor:
    def __init__(self, number: int) -> None:
        try:
            self._number = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, min(_FIRST, os.sysconf("SC_OPEN_MAX") // 2))
        finally:
            os.close(number)
        self._status = os.fstat(self._number)

    @property
    def number(self) -> int | None:
        try:
            return self._number if os.path.samestat(os.fstat(self._number), self._status) else None
        except OSError:
            return None

    def close(self) -> None:
        if self.number is not None:
            os.close(self._number)
