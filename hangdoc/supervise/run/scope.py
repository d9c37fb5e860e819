"""Which of the command's processes are a hung job's, and what the others are to it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from hangdoc.collect.discovery import servers
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.markers import markers
from hangdoc.collect.discovery.ray import without_idle_members
from hangdoc.collect.discovery.ray_processes import serves_other_drivers
from hangdoc.collect.discovery.table import Process, scan
from hangdoc.collect.discovery.target import jobs_among
from hangdoc.collect.system import procfs
from hangdoc.supervise.watch.ray_drivers import groups_of
from hangdoc.supervise.watch.watcher import Watcher

Processes = dict[int, int]  # start times by PID


@dataclass(frozen=True)
class Scope:
    job: Processes = field(default_factory=dict)  # to end, with all beneath. Empty if the command itself is the job.
    restarts: bool = False  # those are only the ranks
    siblings: Processes = field(default_factory=dict)  # the launchers and ranks of other jobs
    servers: Processes = field(default_factory=dict)  # for which a rank was seen to wait
    spawner: Processes = field(default_factory=dict)  # the Python that started the ranks with multiprocessing
    others: Processes = field(default_factory=dict)  # all that the command had running beside the job


def takes_a_ray_cluster_along(job: Job) -> bool:
    """One that another driver uses."""
    driver = [job.ray.driver.pid] if job.ray and job.ray.driver else []
    return serves_other_drivers([os.getppid()]) or (bool(driver) and serves_other_drivers(driver))


def scope_of(job: Job, watcher: Watcher) -> Scope:
    watcher.search()
    family = {process.pid: process for process in watcher.follower.family if process.pid != os.getppid()}
    ranks = [member.process for member in job.members]
    if job.ray and not job.is_a_driver and _has_another_group_in_a_call(job, watcher):
        return Scope(_by_pid(member.process for member in without_idle_members(job).members))
    own = [*filter(None, [job.ray.driver])] if job.ray else [*job.own_launchers, *ranks]
    tops = [family[each.pid] for each in own if each.pid in family] or _sruns(job, family.values())
    beside = [watch.job for watch in watcher.watches if not _is_one(watch.job, job)]
    of_siblings = _with_descendants(member.process for other in beside for member in other.members)
    orphans = [each for each in _orphans(job, family) if each.pid not in of_siblings]
    if not job.ray and job.may_restart and job.own_launchers and any(each.is_launcher for each in tops):
        return Scope(_by_pid([*orphans, *ranks]), restarts=True)
    if not tops or any(each.pid == watcher.follower.command for each in tops):
        return Scope()
    victims = _with_descendants([*tops, *orphans])
    others = [process for process in family.values() if process.pid not in victims]
    serving = _with_descendants(each for each in others if each.pid in servers.met())
    starting = _by_pid(each for each in others if each.is_launcher and each.pid not in serving)
    is_spawned = not job.ray and (ranks[0].is_spawned or ranks[0].stat.forked)
    spawner = [each for each in others if is_spawned and each.pid == ranks[0].stat.parent]
    return Scope(victims, False, of_siblings | starting, serving, _by_pid(spawner), _by_pid(others))


def _is_one(one: Job, other: Job) -> bool:
    pids = {member.process.pid for member in one.members}
    return one.shares_a_driver(other) or any(member.process.pid in pids for member in other.members)


def _has_another_group_in_a_call(job: Job, watcher: Watcher) -> bool:
    others = (watch.job for watch in groups_of(job, watcher.watches) if watch.job is not job)
    busy = (member.process for other in others for member in without_idle_members(other).members)
    return any(procfs.is_alive(each.pid, each.stat.start_ticks) for each in busy)


def _sruns(job: Job, family: Iterable[Process]) -> list[Process]:
    """Their tasks are beneath Slurm's daemon, and end with them."""
    sruns = [process for process in family if process.program == "srun"]
    table = scan()
    return [each for each in sruns if any(_is_one(found, job) for found in jobs_among(table, [each]))]


def _orphans(job: Job, family: dict[int, Process]) -> list[Process]:
    """What a rank has detached still has its variables."""

    def keys(process: Process) -> set[tuple[str, ...]]:
        return {marker.job for marker in markers(process.environment) if any(marker.job)}

    own = keys(job.members[0].process) - {marker.job for marker in markers(os.environ)}
    above = {each.pid for member in job.members for each in member.process.ancestors()}
    adopted = (each for each in family.values() if each.stat.parent == os.getppid() and each.pid not in above)
    return [each for each in adopted if keys(each) & own]


def _by_pid(processes: Iterable[Process]) -> Processes:
    return {process.pid: process.stat.start_ticks for process in processes}


def _with_descendants(tops: Iterable[Process]) -> Processes:
    return _by_pid(process for top in tops for process in (top, *top.descendants()))
