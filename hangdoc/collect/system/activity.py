"""What the kernel has counted for a rank, its threads and its children."""

from __future__ import annotations

import os
import platform
import re
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from hangdoc.collect.system import agents, procfs, sockets
from hangdoc.evidence.snapshot import Child, Sample, Usage

_ATTEMPTS = 3
_WRITE_CALLS = {"x86_64": ("1", "20"), "aarch64": ("64", "66"), "ppc64le": ("4", "146")}
_IO_COUNTS = re.compile(r"^(?:rchar|wchar|read_bytes|write_bytes): (\d+)", re.MULTILINE)


@dataclass
class Activity:
    sample: Sample
    threads: dict[int, Usage]
    descendants: dict[int, procfs.Stat]

    @property
    def children(self) -> list[Child]:
        return [Child(pid, procfs.program(pid), found.state) for pid, found in self.descendants.items()]


def read(pid: int, own: procfs.Stat, apart: frozenset[int] = frozenset()) -> Activity:
    """The threads are read together with the whole, so that one can be taken from the other."""
    threads = procfs.thread_stats(pid)
    moved = moved_by(pid)
    for _ in range(_ATTEMPTS):
        usage = {id: Usage(id, found.cpu_seconds, _io_bytes(pid, f"task/{id}/io")) for id, found in threads.items()}
        before, moved = moved, moved_by(pid)
        if moved == before:
            break
    if agent := usage.pop(agents.thread_of(pid), None):
        # What it does, it does because a hangdoc asks.
        own = replace(own, cpu_seconds=round(own.cpu_seconds - agent.cpu_seconds, 2))
    status = procfs.status(pid)  # its counts of switches are the main thread's
    sample = Sample(
        time=round(time.monotonic(), 3),
        state=own.state,
        kernel_wait=(procfs.read(pid, "wchan") or "").strip("0\n"),
        traced=status.get("TracerPid", "0") != "0",
        any_thread_in_disk_wait=any(thread.state == "D" for thread in threads.values()),
        cpu_seconds=own.cpu_seconds,
        io_bytes=moved,
        wakeups=_wakeups_in(status),
    )
    beneath = procfs.descendants([pid], stop_at=apart)
    return Activity(sample, usage, {child: found for child, found in beneath.items() if child not in apart})


def add_children_and_sockets(sample: Sample, pid: int, own: procfs.Stat, children: dict[int, procfs.Stat]) -> None:
    traffic = sockets.traffic([pid, *children])
    spent = sum(child.cpu_seconds + child.reaped_cpu_seconds for child in children.values())
    sample.children_cpu_seconds = round(own.reaped_cpu_seconds + spent, 2)
    sample.children_io_bytes = sum((moved_by(child) or 0) + sum(traffic.get(child, ())) for child in children)
    sample.received_bytes, sample.sent_bytes = traffic.get(pid, (None, None))


def spent_beneath(pid: int) -> tuple[float, int]:
    """The CPU seconds and the bytes of a process together with all that it has started."""
    family = procfs.descendants([pid]) | ({pid: own} if (own := procfs.read_stat(pid)) else {})
    moved = sum(moved_by(member) or 0 for member in family)
    moved += sum(map(sum, sockets.traffic(list(family)).values()))
    return sum(each.cpu_seconds + each.reaped_cpu_seconds for each in family.values()), moved


def wakeups(pid: int, thread: int) -> int | None:
    return _wakeups_in(procfs.status(pid, f"task/{thread}/status"))


def _wakeups_in(status: dict[str, str]) -> int | None:
    count = status.get("voluntary_ctxt_switches")
    return int(count) if count else None


def moved_by(pid: int) -> int | None:
    """Without what its agent has read because a hangdoc asked."""
    total = _io_bytes(pid, "io")
    if total is None or not (thread := agents.thread_of(pid)):
        return total
    for _ in range(_ATTEMPTS):  # another hangdoc may be asking just now
        text = procfs.read(pid, f"task/{thread}/io")
        total = _io_bytes(pid, "io")
        if procfs.is_closed(pid) or text == procfs.read(pid, f"task/{thread}/io"):
            break
    if text is None or total is None:
        return None
    return total - sum(map(int, _IO_COUNTS.findall(text))) - len(text) * procfs.is_closed(pid)


def _io_bytes(pid: int, entry: str) -> int | None:
    """The counts of calls grow only when one returns. Those of the disk grow during a long one too."""
    counts = _IO_COUNTS.findall(procfs.read(pid, entry) or "")
    return sum(map(int, counts)) if counts else None


def output_is_blocked(pid: int, threads: list[int]) -> bool | None:
    """Whether one of these threads waits to write to standard output or error. None where that cannot be seen."""
    calls = [text.split() for thread in threads if (text := procfs.read(pid, f"task/{thread}/syscall"))]
    if not calls or (writes := _WRITE_CALLS.get(platform.machine())) is None:
        return None
    written = {procfs.link(pid, f"fd/{int(call[1], 16)}") for call in calls if call[0] in writes}
    outputs = (procfs.link(pid, f"fd/{descriptor}") for descriptor in (1, 2) if written)
    return any(name in written for name in outputs if name and name.startswith(("pipe:", "socket:", "/dev/")))


def output_age(pid: int) -> float | None:
    """Seconds since the last write to the process's log file. A pipe keeps no such time, and a terminal is shared."""
    written = []
    for descriptor in (1, 2):
        with suppress(OSError):
            found = os.stat(procfs.through(pid, f"fd/{descriptor}"))
            if stat.S_ISREG(found.st_mode) and found.st_size:
                written.append(found.st_mtime)
    return round(max(0.0, time.time() - max(written)), 1) if written else None
