"""A job as plain data, so that a deputy looks at just the ranks that we have found."""

from __future__ import annotations

from dataclasses import astuple
from typing import Any

from msgspec import Struct

from hangdoc.collect.discovery.job import EnginePart, Job, Member, RayPart
from hangdoc.collect.discovery.table import Process, scan
from hangdoc.collect.system import procfs
from hangdoc.evidence.ray import RayView


class _Member(Struct):
    rank: int | None
    pid: int
    name: str | None
    apart: list[int]
    stat: list[Any]  # it may have ended since
    environment: dict[str, str] | None


class _Ray(Struct):
    application: tuple[str, str]
    driver: int | None
    processes: list[int]
    raylets: list[int]
    view: RayView
    is_idle: bool


class PlainJob(Struct):
    members: list[_Member]
    world_size: int | None
    launchers: list[int]
    expected_here: list[int]
    only_rank_asked_for: bool
    ray: _Ray | None
    engine: tuple[int, bool, bool] | None


def of(job: Job) -> PlainJob:
    members = [
        _Member(m.rank, m.process.pid, m.name, [*m.apart], [*astuple(m.process.stat)], m.process.environment)
        for m in job.members
    ]
    ray = None
    if part := job.ray:
        driver = part.driver.pid if part.driver else None
        ray = _Ray(part.application, driver, _pids(part.processes), _pids(part.raylets), part.view, part.is_idle)
    engine = (job.engine.front.pid, job.engine.serves, job.engine.is_idle) if job.engine else None
    here = [*job.expected_here]
    return PlainJob(members, job.world_size, _pids(job.launchers), here, job.only_rank_asked_for, ray, engine)


def _pids(processes: list[Process]) -> list[int]:
    return [process.pid for process in processes]


def restored(plain: PlainJob) -> Job:
    table = scan().by_pid

    def processes(pids: list[int]) -> list[Process]:
        return [table[pid] for pid in pids if pid in table]

    members = []
    for each in plain.members:
        process = table.get(each.pid) or Process(each.pid, procfs.Stat(*each.stat))
        process.stat, process.environment = procfs.Stat(*each.stat), each.environment
        members.append(Member(each.rank, process, each.name, frozenset(each.apart)))
    job = Job(members, plain.world_size, processes(plain.launchers), {*plain.expected_here}, plain.only_rank_asked_for)
    if plain.engine and (front := table.get(plain.engine[0])):
        job.engine = EnginePart(front, *plain.engine[1:])
    if ray := plain.ray:
        driver = table.get(ray.driver or 0)
        job.ray = RayPart(
            ray.application, driver, processes(ray.processes), processes(ray.raylets), ray.view, ray.is_idle
        )
    return job
