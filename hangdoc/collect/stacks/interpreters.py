"""Where the ranks' interpreters lie. From Python 3.11 on that is in its program file, so one search serves all."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hangdoc.collect.stacks.frames import Codes
from hangdoc.collect.system import procfs

_WRITABLE = re.compile(r"^(\w+)-(\w+) rw-p (\w+) (\S+ [1-9]\d*) ", re.MULTILINE)


class Interpreters:
    def __init__(self) -> None:
        self.codes = Codes()
        self._known: dict[str, tuple[int, str]] = {}  # by device and inode: the offset, and Python's version

    def learn(self, pid: int, address: int, python: str) -> None:
        for start, end, offset, file in _mapped_files(pid):
            if start <= address < end:
                self._known[file] = offset + address - start, python

    def of(self, pid: int) -> tuple[int, str] | None:
        for start, end, offset, file in _mapped_files(pid) if self._known else ():
            if (known := self._known.get(file)) and 0 <= known[0] - offset < end - start:
                return start + known[0] - offset, known[1]
        return None


def _mapped_files(pid: int) -> Iterator[tuple[int, int, int, str]]:
    for start, end, offset, file in _WRITABLE.findall(procfs.read(pid, "maps") or ""):
        yield int(start, 16), int(end, 16), int(offset, 16), file
