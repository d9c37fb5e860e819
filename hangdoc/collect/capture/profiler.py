"""Takes the ranks' ticks. One reads a single stack and the groups' counts, so many can be taken. None pauses a rank."""

from __future__ import annotations

import functools
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.stacks.pyspy import SpyFrame
from hangdoc.collect.system import cgroups, deadline, procfs
from hangdoc.evidence.profile import Gauges, Tick
from hangdoc.evidence.snapshot import Frame, stack_key

MOST_TICKS = 600
_TICKS_FOR_GAUGES = 5
_INNER_FRAMES = 4
_SHARE_OF_A_CORE = 0.15
_LATE_SECONDS = 3.0

_Stack = tuple[str, list[Frame]]


class _Profile:
    def __init__(self, reader: RankReader, is_user_code: Callable[[Frame], bool]) -> None:
        self.ticks: deque[tuple[Tick, list[Frame]]] = deque(maxlen=MOST_TICKS)
        self._quota = cgroups.cpu_quota(reader.pid)

        @functools.lru_cache(maxsize=4096)
        def frame(name: str, file: str, line: int) -> tuple[Frame, str | None]:
            found = reader.frame(SpyFrame(name, file, line, reader.stack_reader.shortened(file)))
            return found, None if is_user_code(found) else found.short_file.partition("/")[0]

        self._frame = frame

    def _condensed(self, stack: list[SpyFrame]) -> _Stack:
        """The innermost frames, the user's, and the outermost of each package."""
        frames = [self._frame(each.name, each.filename, each.line) for each in stack]
        packages = [*(package for _, package in frames), None]
        kept = [
            frame
            for at, (frame, package) in enumerate(frames)
            if at < _INNER_FRAMES or package is None or package != packages[at + 1]
        ]
        return stack_key(kept), kept

    def tick(self, reader: RankReader, now: float, with_gauges: bool) -> bool:
        """Whether the rank may have moved since the last."""
        with reader.stack_reader.heap() as heap:
            if not heap.is_open or reader.dump is None or (thread := reader.working_thread) is None:
                return True
            task, key, frames, calls = f"task/{thread[1]}", None, list[Frame](), {}
            with suppress(BadRead):
                calls = reader.groups.peek(heap)
                if stack := reader.stack_reader.stack_of(heap, thread[0]):
                    key, frames = self._condensed(stack)
        if (stat := procfs.read_stat(reader.pid, f"{task}/stat")) is None:
            return True
        before = self.ticks[-1][0] if self.ticks else None
        gauges = self._gauges(reader, task, stat) if with_gauges else None
        self.ticks.append((Tick(now, key, stat.state, calls, gauges), frames))
        return before is None or key is None or (before.stack, before.calls) != (key, calls)

    def _gauges(self, reader: RankReader, task: str, stat: procfs.Stat) -> Gauges:
        status, scheduled = procfs.status(reader.pid, f"{task}/status"), procfs.read(reader.pid, f"{task}/schedstat")
        found = Gauges(cores=status.get("Cpus_allowed_list", ""), major_faults=stat.major_faults)
        found.starved_seconds = round(int(scheduled.split()[1]) / 1e9, 3) if scheduled else None
        found.is_swapped = status.get("VmSwap", "0 kB") != "0 kB"
        if self._quota:
            found.quota, (found.periods, found.throttled_periods) = self._quota[0], cgroups.periods(self._quota[1])
        found.card = reader.devices.card(reader.pid)
        return found


class Profiler:
    def __init__(self, library: SourceLibrary) -> None:
        self._library = library
        self._profiles: dict[int, _Profile] = {}
        self._count = 0
        self._is_reading = False

    def take(self, readers: Sequence[RankReader], seconds: float, interval: float) -> bool:
        """Ticks for so long, and at least one. Whether any rank may have moved."""
        end, moved = time.monotonic() + seconds, True
        if not self._is_reading:  # or else an abandoned read has not returned
            self._is_reading = True
            moved = deadline.within(seconds + _LATE_SECONDS, lambda: self._until(end, readers, interval)) is not False
        time.sleep(max(0.0, end - time.monotonic()))
        return moved

    def _until(self, end: float, readers: Sequence[RankReader], interval: float) -> bool:
        moved = False
        try:
            while True:
                began, spent = time.monotonic(), time.thread_time()
                moved |= self._tick(readers, round(began, 3))
                # At random, or the ticks could fall on the same part of every step.
                gap = max(interval, (time.thread_time() - spent) / _SHARE_OF_A_CORE) * random.uniform(0.5, 1.5)
                if max(began + gap, time.monotonic()) >= end:
                    return moved
                time.sleep(max(0.0, began + gap - time.monotonic()))
        finally:
            self._is_reading = False

    def _tick(self, readers: Sequence[RankReader], now: float) -> bool:
        with_gauges, self._count = self._count % _TICKS_FOR_GAUGES == 0, self._count + 1
        for reader in (reader for reader in readers if reader.pid not in self._profiles):
            self._profiles[reader.pid] = _Profile(reader, self._library.is_user_code)
        return sum(self._profiles[reader.pid].tick(reader, now, with_gauges) for reader in readers) > 0

    def add_to(self, reader: RankReader) -> None:
        taken = list(self._profiles[reader.pid].ticks) if reader.pid in self._profiles else []
        reader.rank.profile = [tick for tick, _ in taken]
        stacks = {tick.stack: frames for tick, frames in taken if tick.stack}
        reader.stacks |= stacks
        self._library.add_users_frames(set().union(*stacks.values()), reader.pid, reader.started)
        for frames in filter(None, stacks.values()) if reader.rank.uses_cuda else ():
            self._library.add_frame(frames[0], reader.pid, reader.started)  # a library's line may read a value too
