"""What else must go when a hung job has been ended, and the script around it was left to go on."""

from __future__ import annotations

import time
from collections.abc import Callable

from hangdoc.collect.system import procfs
from hangdoc.supervise.ending.kill import stat_of
from hangdoc.supervise.run.scope import Processes, Scope

Sleep = Callable[[float], None]

_REACTION_SECONDS = 3.0
_WORK_SECONDS = 1.0
_WORK_SHARE = 0.1  # of a core


def awaited_in_vain(scope: Scope, rest: Callable[[], set[int]], sleep: Sleep, is_over: Callable[[], bool]) -> Processes:
    """What holds up a command that neither ends nor starts anything: `wait` for the stuck server, or a parent that
    waits for its ranks' results. Until then a server is kept, since the script's next job may need it.
    """
    limit = time.monotonic() + _REACTION_SECONDS
    while True:
        is_unreaped = any(stat_of(pid, ticks) for pid, ticks in scope.job.items())
        found = _living(scope.servers | (scope.spawner if is_unreaped else {}))
        if not found or is_over() or _living(scope.siblings) or rest() - scope.others.keys() - _beneath(found).keys():
            return {}
        if time.monotonic() > limit:
            return found
        sleep(0.05)


def abandoned(scopes: list[Scope], sleep: Sleep) -> Processes:
    """The helpers of a command that has ended, which may never have come to the line that stops them.

    Not what works, nor anything while another job runs on that may need it.
    """
    others = _living({pid: ticks for scope in scopes for pid, ticks in scope.others.items()})
    if not others:
        return {}
    servers = {pid for scope in scopes for pid in scope.servers}
    trees = {
        pid: {pid: ticks} | _beneath({pid: ticks})
        for pid, ticks in others.items()
        if (stat := stat_of(pid, ticks)) and stat.parent not in others
    }
    before = {pid: _cpu_seconds(tree) for pid, tree in trees.items()}
    sleep(_WORK_SECONDS)
    if any(_living(scope.siblings) for scope in scopes):
        return {}
    idle = (pid for pid, tree in trees.items() if _cpu_seconds(tree) - before[pid] < _WORK_SHARE * _WORK_SECONDS)
    return _living({pid: others[pid] for pid in {*idle, *(servers & others.keys())}})


def _living(processes: Processes) -> Processes:
    return {pid: ticks for pid, ticks in processes.items() if procfs.is_alive(pid, ticks)}


def _beneath(processes: Processes) -> Processes:
    return {pid: stat.start_ticks for pid, stat in procfs.descendants(processes).items()}


def _cpu_seconds(processes: Processes) -> float:
    stats = filter(None, (stat_of(pid, ticks) for pid, ticks in processes.items()))
    return sum(stat.cpu_seconds + stat.reaped_cpu_seconds for stat in stats)
