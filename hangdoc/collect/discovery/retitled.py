"""setproctitle overwrites a process's environment as /proc shows it. Python's own copy is still whole."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect import deadline, pyspy
from hangdoc.collect.discovery.markers import VARIABLES, markers
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.memory.heap import open_heap
from hangdoc.collect.memory.interpreter import Modules, find_sys


def restore_environments(launchers: list[Process]) -> None:
    """Of the children of torch's launchers, which always set a rank."""
    unmarked = [
        child
        for launcher in launchers
        if launcher.is_python and launcher.is_launcher
        for child in launcher.children
        if child.is_python and not child.is_launcher and child.environment is not None and not child.stat.forked
        if not markers(child.environment)
    ]
    for process, found in zip(unmarked, deadline.each(_environment, unmarked, pyspy.SECONDS + 1), strict=True):
        if found:
            process.environment = found


def _environment(process: Process) -> dict[str, str]:
    with suppress(pyspy.SpyFailed):
        dump = pyspy.dump(process.pid)
        with open_heap(process.pid, dump.python) as heap:
            if heap:
                return Modules(heap, find_sys(heap, dump.interpreter)).environment(*VARIABLES)
    return {}
