"""The counts and limits of a process's cgroups, in version 1 or 2."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hangdoc.collect.system import procfs

ROOT = Path("/sys/fs/cgroup")


def _folders(pid: int, controller: str) -> Iterator[Path]:
    for line in (procfs.read(pid, "cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            yield ROOT / (controllers and controller) / path.lstrip("/")


def _text(folder: Path, *names: str) -> str:
    """Of those of the files that this version has."""
    found = ""
    for name in names:
        with suppress(OSError):
            found += (folder / name).read_text()
    return found


def _count(text: str, name: str) -> int | None:
    return int(found[1]) if (found := re.search(rf"^{name} (\d+)", text, re.MULTILINE)) else None


def oom_kills(pid: int) -> int | None:
    texts = (_text(folder, "memory.oom_control", "memory.events") for folder in _folders(pid, "memory"))
    return _count("".join(texts), "oom_kill")


def cpu_quota(pid: int) -> tuple[float, Path] | None:
    """The tightest, in cores, and the cgroup that has it."""
    above = (each for own in _folders(pid, "cpu") for each in (own, *own.parents) if each.is_relative_to(ROOT))
    limits = ((_text(each, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split(), each) for each in above)
    quotas = ((int(limit[0]) / int(limit[1]), each) for limit, each in limits if limit[1:] and limit[0].isdecimal())
    return min(quotas, default=None)


def periods(folder: Path) -> tuple[int, int]:
    """All, and those in which the quota ran out."""
    text = _text(folder, "cpu.stat")
    return _count(text, "nr_periods") or 0, _count(text, "nr_throttled") or 0
