"""Ray's worker groups. A worker descends from the raylet, and sets its rank after it has started."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from msgspec import Struct

from hangdoc.collect.discovery import deputies, servers
from hangdoc.collect.discovery.job import Job, Member, RayPart
from hangdoc.collect.discovery.markers import VARIABLES, Marker, markers
from hangdoc.collect.discovery.ray_processes import Application, applications, raylets
from hangdoc.collect.discovery.table import Process, Table
from hangdoc.collect.frameworks import ray
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.stacks import pyspy, reader
from hangdoc.collect.system import procfs
from hangdoc.evidence.ray import RayGroup, RayView

_SECONDS = 2 * pyspy.SECONDS


class _Probe(Struct):
    is_idle: bool = False
    environment: dict[str, str] = {}


def with_rays_jobs(jobs: list[Job], table: Table, of_interest: Collection[Process]) -> list[Job]:
    """In place of what `jobs` makes of Ray's processes. Each driver gives its worker groups, and then itself."""
    wanted, nodes = set(of_interest), raylets(table)
    everyone = applications(table)
    found = [job for each in everyone if wanted.intersection(each.processes) for job in _jobs_of(each, nodes)]
    # These may all have inherited a rank, from the pod or the srun that started Ray.
    rays = {child for raylet in nodes for child in raylet.children}
    rays |= {process for each in everyone for process in (*each.workers, *each.daemons)}
    for job in found:
        if job.ray and not job.is_a_driver:
            rays |= {below for member in job.members for below in member.process.descendants()}
            rays |= {job.ray.driver} if job.ray.driver else set()
    kept = [job for job in jobs if job.own_launchers or not rays.issuperset(each.process for each in job.members)]
    return kept + found


def _jobs_of(application: Application, nodes: list[Process]) -> list[Job]:
    groups, idle = _groups(application.workers)
    driver = application.driver
    summaries = [
        RayGroup(group[0].process.pid, size, idle >= {each.process for each in group}) for size, group in groups
    ]

    def part(own: RayGroup | None) -> RayPart:
        others = [summary for summary in summaries if summary is not own]
        view = RayView(driver.pid if driver else None, own is None, bool(application.daemons), others)
        return RayPart(application.key, driver, application.processes, nodes, view, bool(own and own.idle))

    jobs = [Job(group, size, ray=part(own)) for (size, group), own in zip(groups, summaries, strict=True)]
    ranks = {member.process for job in jobs for member in job.members}
    daemons = frozenset(daemon.pid for daemon in application.daemons)
    rest = [Member(None, driver, "driver", daemons)] if driver else []
    others = (worker for worker in application.workers if worker not in ranks and worker.pid not in servers.named())
    rest += [Member(None, worker, f"worker {worker.pid}") for worker in others]
    return jobs + ([Job(rest, None, ray=part(None))] if rest else [])


def _groups(workers: list[Process]) -> tuple[list[tuple[int, list[Member]]], set[Process]]:
    """The size and the ranks of each, and the workers that are idle."""
    likely = [each for each in workers if markers(each.environment) or procfs.has_library(each.pid, "libtorch")]
    probes = dict(zip(likely, deputies.each(probe, [worker.pid for worker in likely], _SECONDS), strict=True))
    by_store: dict[tuple[int, tuple[str, ...]], list[dict[int, Process]]] = {}
    for worker in sorted(likely, key=lambda worker: worker.stat.start_ticks):
        if (found := probes[worker]) and found.environment:
            worker.environment = found.environment
        if marker := _own_marker(worker):
            batches = by_store.setdefault((marker.world_size, marker.job), [])
            if not batches or marker.rank in batches[-1]:  # groups that meet in a file have no port to tell them apart
                batches.append({})
            batches[-1][marker.rank] = worker
    groups = [
        (size, [Member(rank, worker) for rank, worker in sorted(batch.items())])
        for (size, _), batches in by_store.items()
        for batch in batches
    ]
    return groups, {worker for worker, found in probes.items() if found and found.is_idle}


def _own_marker(worker: Process) -> Marker | None:
    inherited = markers(worker.parent.environment) if worker.parent and worker.parent.program == "raylet" else []
    found = (each for each in markers(worker.environment) if each.family.rank == "RANK" and each not in inherited)
    return next(found, None)


def probe(pid: int) -> _Probe:
    with suppress(pyspy.SpyFailed), reader.opened(pid) as (dump, heap):
        return _Probe(ray.is_idle(dump), Modules(heap, dump.interpreter).environment(*VARIABLES))
    return _Probe()


def without_idle_members(job: Job) -> Job:
    """As they are now."""
    probes = deputies.each(probe, [member.process.pid for member in job.members], _SECONDS)
    return replace(
        job, members=[each for each, now in zip(job.members, probes, strict=True) if not (now and now.is_idle)]
    )
