"""Which of Ray's processes belong to one driver. The names of their log files say so, and Ray is asked nothing."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from hangdoc.collect.discovery.table import Process, Table, scan
from hangdoc.collect.system import deadline, procfs
from hangdoc.collect.system.files import read_start

_SECONDS = 3.0
_RAYLET = "raylet"
_RAY_START = ("ray", "ray.scripts.scripts")
_DAEMONS = {_RAYLET, "gcs_server", "monitor.py", "log_monitor.py", "dashboard.py", "ray_process_reaper.py"}
# Titles, as the kernel cuts them. The others are of actors and of running tasks.
_NO_WORKER = ("ray::IDLE", "ray::DashboardA", "ray::RuntimeEnv", "ray::SPILL", "ray::RESTORE", "ray::DELETE")
_DRIVER_LOG = re.compile(r"(?P<logs>.*)/python-core-driver-(?P<job>[0-9a-f]{8})f+_(?P<pid>\d+)\.log")
_WORKER_LOG = re.compile(r"(?P<logs>.*)/worker-[0-9a-f]+(-(?P<job>[0-9a-f]{8}))?-\d+\.(out|err)")
# A worker that was started ahead of need has no job in its log's name. It writes one there when it gets its first task.
_NO_JOB = (None, "ffffffff")
_JOB_IN_THE_LOG = re.compile(r"^:job_id:([0-9a-f]{8})$", re.MULTILINE)


@dataclass
class Application:
    """One driver's processes on this host. The driver itself may be on another."""

    key: tuple[str, str]  # the cluster's folder of logs, and Ray's number for the job
    driver: Process | None = None
    workers: list[Process] = field(default_factory=list)

    @property
    def processes(self) -> list[Process]:
        return [*filter(None, [self.driver]), *self.workers]

    @property
    def daemons(self) -> list[Process]:
        """Of a cluster that the driver started itself."""
        children = self.driver.children if self.driver else []
        is_own = any(child.program == _RAYLET for child in children)
        return [child for child in children if is_own and child.program in _DAEMONS]


def raylets(table: Table) -> list[Process]:
    return [each for each in table.by_pid.values() if each.program == _RAYLET and not each.stat.ended]


def applications(table: Table) -> list[Application]:
    if not (nodes := raylets(table)):
        return []
    found: dict[tuple[str, str], Application] = {}
    workers = {worker: raylet for raylet in nodes for worker in _workers(raylet)}
    others = [each for each in table.by_pid.values() if each.is_python and not each.stat.forked and each not in workers]
    drivers = {process: key for process in others if (key := _driver_key(process))}
    # Where logs go to standard error, only a driver that started its own raylet is known.
    starters = {raylet: raylet.parent for raylet in nodes if raylet.parent and raylet.parent not in drivers}
    by_raylet = {raylet: (str(raylet.pid), "") for raylet, parent in starters.items() if _has_joined_ray(parent)}
    for process, key in [*drivers.items(), *((starters[raylet], key) for raylet, key in by_raylet.items())]:
        found[key] = Application(key, process)
    for (worker, raylet), known in zip(workers.items(), deadline.each(_worker_key, [*workers], _SECONDS), strict=True):
        if key := known or (by_raylet.get(raylet) if worker.stat.name.startswith("ray::") else None):
            found.setdefault(key, Application(key)).workers.append(worker)
    return list(found.values())


def serves_other_drivers(tops: Collection[int]) -> bool:
    """Whether a worker beneath these processes is of a driver that is not. To end them would end its job too."""
    table = scan()
    family = {each for pid in tops if (top := table.by_pid.get(pid)) for each in (top, *top.descendants())}
    return any(each.driver not in family and not family.isdisjoint(each.workers) for each in applications(table))


def _has_joined_ray(process: Process) -> bool:
    return process.program not in _RAY_START and procfs.has_library(process.pid, "_raylet")


def _workers(raylet: Process) -> list[Process]:
    """Those that have an actor or a task. A profiler or `uv run` may stand between a worker and its raylet."""
    found, above = [], [raylet]
    for process in above:
        for child in process.children:
            if not child.is_python:
                above.append(child)
            elif not (child.stat.ended or child.stat.name.startswith(_NO_WORKER)):
                found.append(child)
    return found


def _driver_key(process: Process) -> tuple[str, str] | None:
    for _, name in procfs.open_files(process.pid):
        log = _DRIVER_LOG.fullmatch(name)
        if log and int(log["pid"]) == procfs.own_pid(process.pid):  # its children may have inherited the file
            return log["logs"], log["job"]
    return None


def _worker_key(worker: Process) -> tuple[str, str] | None:
    for descriptor, name in sorted(procfs.open_files(worker.pid), key=lambda each: int(each[0])):
        if log := _WORKER_LOG.fullmatch(name):
            if log["job"] not in _NO_JOB:
                return log["logs"], log["job"]
            if written := _JOB_IN_THE_LOG.search(read_start(procfs.through(worker.pid, f"fd/{descriptor}"), 1 << 16)):
                return log["logs"], written[1]
    return None
