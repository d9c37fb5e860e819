"""setproctitle overwrites a process's environment as /proc shows it. Python's own copy is still whole."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect.discovery import deputies
from hangdoc.collect.discovery.markers import VARIABLES, markers
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.stacks import pyspy, reader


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
    restored = deputies.each(rank_variables, [process.pid for process in unmarked], pyspy.SECONDS + 1)
    for process, found in zip(unmarked, restored, strict=True):
        if found:
            process.environment = found


def rank_variables(pid: int) -> dict[str, str]:
    return live_environment(pid, *VARIABLES)


def live_environment(pid: int, *names: str) -> dict[str, str]:
    with suppress(pyspy.SpyFailed), reader.opened(pid) as (dump, heap):
        return Modules(heap, dump.interpreter).environment(*names)
    return {}
