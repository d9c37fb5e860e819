"""The other side of a weight sync or a generation. No socket that the rank waits on need lead there."""

from __future__ import annotations

from hangdoc.collect.discovery.table import lineage, title_of
from hangdoc.collect.system import procfs


def among(connected: list[int], apart: set[int]) -> list[int]:
    """Of the processes that a rank has connections to: the engines, each by its topmost process that is not `apart`.

    Without one, any that has torch may be a member of its group.
    """
    tops = [top(pid, apart) for pid in connected]
    tops = [pid for pid in tops if any(map(title_of, [pid, *procfs.descendants([pid])]))]
    others = [pid for pid in connected if procfs.has_library(pid, "libtorch")] if not tops else []
    return list(dict.fromkeys(tops or others))


def top(pid: int, apart: set[int]) -> int:
    """Of the engine that this process is inside. For any other, itself."""
    for process in lineage(pid):
        if process.pid in apart or not process.is_python:
            break
        pid = process.pid
        if not process.is_inside_an_engine:
            break
    return pid
