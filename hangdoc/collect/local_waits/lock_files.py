"""The lock file that a thread waits on, and who holds it. hangdoc never takes or tests a lock itself."""

from __future__ import annotations

import os
import re
import socket
import stat
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from hangdoc.collect.local_waits import channels, openers
from hangdoc.collect.local_waits.objects import path_in
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.stacks.pyspy import SpyThread
from hangdoc.collect.system import activity, deadline, procfs
from hangdoc.collect.system.files import read_start
from hangdoc.evidence import redaction
from hangdoc.evidence.host import LockFile, Party

Kind = Literal["baton", "soft", "kernel"]

_LIBRARIES = re.compile(r".*/(filelock/.*|filelock\.py|fasteners/process_lock\.py|portalocker/.*|file_baton\.py)$")
# Across versions. filelock's own attribute is local to a thread, and out of reach, so its variables come first.
_VARIABLES = ("lock_filename", "canonical", "lock_file")
_ATTRIBUTES = ("lock_file_path", "_lock_file", "filename", "path")
_SEARCH_SECONDS = 3.0
_WATCH_SECONDS = 0.3
_BUSY_CPU_SECONDS = 0.02
_BUSY_BYTES = 4096
_MAX_PROGRAMS = 16


def polled_for(heap: Heap, thread: SpyThread) -> tuple[str, Kind] | None:
    for frame in reversed(thread.frames):
        if _LIBRARIES.match(frame.filename):
            with suppress(BadRead, KeyError):
                lock = heap.without_cell(frame.addresses["self"])
                attributes = heap.attributes(lock)
                places = [*map(frame.addresses.get, _VARIABLES), *map(attributes.get, _ATTRIBUTES)]
                if path := next(filter(None, (path_in(heap, place) for place in places if place)), None):
                    classes = " ".join(heap.type_of(lock).base_names)
                    return path, "baton" if "FileBaton" in classes else "soft" if "Soft" in classes else "kernel"
    return None


def read(pid: int, path: str, kind: Kind, through: str | None = None) -> LockFile:
    path = procfs.absolute(pid, path)
    through = through or channels.seen_by(pid, path)
    found = LockFile(redaction.path(path), kind, file_system=channels.mount_of(pid, path)[1])
    status = channels.status_of(through)
    found.exists = None if status is None else status != "absent"
    if not isinstance(status, os.stat_result):
        return found
    found.age_seconds = round(max(0.0, time.time() - status.st_mtime), 1)
    found.older_than_process = (own := procfs.read_stat(pid)) is not None and status.st_mtime < own.started - 1
    if outcome := deadline.within(_SEARCH_SECONDS, lambda: _holders(pid, found, through, path, status)):
        found.holders, found.searched_all = outcome
    return found


def _holders(pid: int, lock: LockFile, through: str, path: str, status: os.stat_result) -> tuple[list[Party], bool]:
    files = openers.open_files()
    having_it_open = files.of_file(path, status)
    if lock.kind == "kernel":
        pids = {each.pid for each in having_it_open if each.has_locked} or _in_the_kernels_table(status)
    else:  # whoever made the file keeps it open, and those who wait do not
        pids = {each.pid for each in having_it_open if lock.kind == "baton" or each.can(os.O_WRONLY)}
    if lock.kind == "soft" and stat.S_ISREG(status.st_mode):
        lock.written_pid, lock.written_elsewhere = _written_holder(through)
        ours = None if lock.written_elsewhere else procfs.our_pid(pid, lock.written_pid)
        writer = procfs.read_stat(ours) if ours else None
        if ours and writer and writer.started <= status.st_mtime + 1:  # or its PID has been reused
            pids.add(ours)
    holders = openers.parties(pids)
    for holder in holders[:1]:
        holder.works, holder.programs = _work_of(holder.pid, openers.moment())
    # The search may be a moment old, and a lock that was made since then would seem to have no holder.
    return holders, files.hides_none_of(status.st_uid) and status.st_mtime < files.time


def _in_the_kernels_table(status: os.stat_result) -> set[int]:
    """It also lists the processes of other users."""
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    with suppress(OSError):
        rows = (line.split() for line in Path("/proc/locks").read_text().splitlines() if "->" not in line)
        return {int(row[4]) for row in rows if row[5:6] == [file] and int(row[4]) > 0}
    return set()


def _written_holder(path: str) -> tuple[int | None, bool]:
    """The PID in the file, and whether the host beside it is another."""
    written = re.match(r"(\d{1,9})\n(\S+)\n", read_start(path, 512))
    return (int(written[1]), written[2] != socket.gethostname()) if written else (None, False)


@lru_cache(maxsize=8)
def _work_of(pid: int, _moment: int) -> tuple[bool, list[str]]:
    cpu, moved = activity.spent_beneath(pid)
    time.sleep(_WATCH_SECONDS)
    later_cpu, later_moved = activity.spent_beneath(pid)
    programs = list(dict.fromkeys(map(procfs.program, procfs.descendants([pid]))))
    return later_cpu - cpu >= _BUSY_CPU_SECONDS or later_moved - moved >= _BUSY_BYTES, programs[:_MAX_PROGRAMS]
