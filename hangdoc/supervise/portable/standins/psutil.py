"""psutil, from /proc."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import NoReturn

from hangdoc.collect.system import procfs


class Error(Exception):
    pass


def pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


def net_connections(kind: str) -> NoReturn:
    """It serves only to go from srun's PID to its job, and srun is outside the container."""
    raise Error(kind)


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid

    def uids(self) -> SimpleNamespace:
        real, effective, saved, _ = map(int, self._status("Uid").split())
        return SimpleNamespace(real=real, effective=effective, saved=saved)

    def parents(self) -> list[Process]:
        parent = Process(int(self._status("PPid")))
        return [parent, *parent.parents()] if parent.pid else []

    def _status(self, key: str) -> str:
        if (value := procfs.status(self.pid).get(key)) is None:
            raise Error(self.pid)
        return value
