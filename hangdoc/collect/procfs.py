"""A process as /proc shows it. psutil lacks the fork flag, the kernel wait, the tracer and the raw start time."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from hangdoc.evidence.snapshot import Child, Sample

_FORKED_WITHOUT_EXEC = 0x40
_TICKS = os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 100


@dataclass(frozen=True)
class Stat:
    name: str
    state: str
    parent: int
    session: int
    forked: bool  # it never called exec, so its command line and environment are its parent's
    cpu_seconds: float
    reaped_cpu_seconds: float  # of children that have ended
    start_ticks: int

    @property
    def ended(self) -> bool:
        return self.state in "ZX"

    @property
    def started(self) -> float:
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + self.start_ticks / _TICKS


def read(pid: int, entry: str) -> str | None:
    try:
        with open(f"/proc/{pid}/{entry}", encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return None


def link(pid: int, entry: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/{entry}")
    except OSError:
        return None


def read_stat(pid: int, entry: str = "stat") -> Stat | None:
    if not (text := read(pid, entry)):
        return None
    name, _, rest = text.partition("(")[2].rpartition(")")
    fields = rest.split()
    return Stat(
        name=name,
        state=fields[0],
        parent=int(fields[1]),
        session=int(fields[3]),
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS,
        reaped_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS,
        start_ticks=int(fields[19]),
    )


def status(pid: int) -> dict[str, str]:
    lines = (line.partition(":") for line in (read(pid, "status") or "").splitlines())
    return {key: value.strip() for key, _, value in lines}


def has_library(pid: int, name: str) -> bool:
    return f"/{name}" in (read(pid, "maps") or "")


def is_alive(pid: int, start_ticks: int) -> bool:
    """The start time tells our process from a later one with the same PID."""
    now = read_stat(pid)
    return now is not None and now.start_ticks == start_ticks and not now.ended


def family_tree() -> dict[int, list[tuple[int, Stat]]]:
    """All processes, by parent."""
    tree: dict[int, list[tuple[int, Stat]]] = {}
    for pid in psutil.pids():
        if found := read_stat(pid):
            tree.setdefault(found.parent, []).append((pid, found))
    return tree


def sample(pid: int, own: Stat, tree: dict[int, list[tuple[int, Stat]]]) -> tuple[Sample, list[Child]]:
    descendants = list(tree.get(pid, []))
    for child, _ in descendants:
        descendants.extend(tree.get(child, []))
    children_cpu = own.reaped_cpu_seconds + sum(
        found.cpu_seconds + found.reaped_cpu_seconds for _, found in descendants
    )
    taken = Sample(
        time=round(time.monotonic(), 3),
        state=own.state,
        kernel_wait=(read(pid, "wchan") or "").strip("0\n"),
        traced=status(pid).get("TracerPid", "0") != "0",
        any_thread_in_disk_wait=any_thread_in_disk_wait(pid),
        cpu_seconds=own.cpu_seconds,
        children_cpu_seconds=round(children_cpu, 2),
    )
    with suppress(psutil.Error, OSError, AttributeError, ValueError):
        counters = psutil.Process(pid).io_counters()
        taken.io_bytes = counters.read_chars + counters.write_chars
    # The program's name, and not the process title, which a job can fill with its arguments.
    return taken, [
        Child(child, os.path.basename(link(child, "exe") or "?"), found.state) for child, found in descendants
    ]


def any_thread_in_disk_wait(pid: int) -> bool:
    try:
        threads = [read_stat(pid, f"task/{thread}/stat") for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return False
    return any(thread.state == "D" for thread in threads if thread)


def output_age(pid: int) -> float | None:
    """Seconds since the last write to the process's log file. A pipe keeps no such time, and a terminal is shared."""
    written = []
    for descriptor in (1, 2):
        with suppress(OSError):
            found = os.stat(f"/proc/{pid}/fd/{descriptor}")
            if stat.S_ISREG(found.st_mode) and found.st_size:
                written.append(found.st_mtime)
    return round(max(0.0, time.time() - max(written)), 1) if written else None
