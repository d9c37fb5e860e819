"""Which of the processes beside a job are at work. A rank that sleeps or polls may be waiting for any of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from hangdoc.collect.system import activity, procfs

# As for a rank's own work: a share of one core, and bytes a second.
_BUSY_SHARE, _BUSY_IO_RATE = 0.1, 64 * 1024
_SHORTEST_SECONDS = 1.0


class Siblings:
    def __init__(self, find: Callable[[Collection[int]], dict[int, procfs.Stat]]) -> None:
        """`find` lists the command's processes, without these and what is beneath them."""
        self.last_at_work: tuple[int, float] | None = None  # a PID, and when
        self._find = find
        self._counts: dict[int, tuple[float, int]] = {}
        self._counted_at: float | None = None

    def count(self, apart: Collection[int]) -> None:
        now, earlier = time.monotonic(), self._counts
        seconds = None if self._counted_at is None else now - self._counted_at
        if seconds is not None and seconds < _SHORTEST_SECONDS:
            return
        # A script's short commands show only in what it has reaped.
        self._counts = {
            pid: (stat.cpu_seconds + stat.reaped_cpu_seconds, activity.moved_by(pid) or 0)
            for pid, stat in self._find(apart).items()
        }
        self._counted_at = now
        if seconds is None:
            return
        for pid, (cpu, moved) in self._counts.items():
            cpu_before, moved_before = earlier.get(pid, (0.0, 0))
            if cpu - cpu_before > _BUSY_SHARE * seconds or moved - moved_before > _BUSY_IO_RATE * seconds:
                self.last_at_work = pid, now
