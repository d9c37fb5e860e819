"""vLLM and SGLang as jobs of their own. Their ranks are in their titles."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from msgspec import Struct

from hangdoc.collect.discovery import deputies
from hangdoc.collect.discovery.job import EnginePart, Job, Member, in_order
from hangdoc.collect.discovery.table import Process, title_of
from hangdoc.collect.frameworks import engines
from hangdoc.collect.frameworks.pytorch import group_table
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.stacks import pyspy, reader
from hangdoc.evidence.engine import CORE, is_a_core
from hangdoc.readers import titles

_SERVERS = ("vllm", "sglang")  # the programs, and the packages whose modules are run


class _Probe(Struct):
    is_idle: bool = False
    world_size: int | None = None


def with_engines(jobs: list[Job], of_interest: Collection[Process]) -> list[Job]:
    """An engine that a rank has started is a part of that rank's job. One beneath a Ray actor is not."""
    wanted = {*of_interest, *(each for job in jobs for each in beneath_its_actors(job))}
    for engine in find(wanted):
        assert engine.engine
        above = {engine.engine.front, *engine.engine.front.ancestors()}
        owners = [(job, member) for job in jobs if not job.engine for member in job.members if member.process in above]
        # In a pod or a Slurm step, a server inherits a rank's variables.
        alone = [job for job, _ in owners if job.is_known_by_variables_alone and len(job.members) == 1]
        if all(job.is_a_driver or job in alone for job, _ in owners):
            jobs = [job for job in jobs if not (job in alone and engine.engine.serves)] + [engine]
            for _, member in owners:  # an idle engine may spin
                member.apart |= {each.process.pid for each in engine.members}
    return jobs


def beneath_its_actors(job: Job) -> list[Process]:
    return [each for member in job.members for each in member.process.descendants()] if job.is_a_driver else []


def around(target: Process) -> list[Job]:
    """The engines that this is a process of, whoever has started them."""
    own = next((each for each in (target, *target.ancestors()) if each.title), None)
    front = _front_of(own or target) if own or (target.is_inside_an_engine and target.parent) else None
    found = find(list(front.descendants())) if front else []
    return [job for job in found if any(member.process is own for member in job.members)] or found


def find(processes: Collection[Process]) -> list[Job]:
    by_front: dict[Process, list[Process]] = {}
    for process in sorted(filter(_is_of_an_engine, processes), key=lambda each: each.pid):
        by_front.setdefault(_front_of(process), []).append(process)
    return [job for front, own in by_front.items() for job in _jobs_beneath(front, own)]


def _is_of_an_engine(process: Process) -> bool:
    """What one forks has its title too."""
    parent = process.parent
    return bool(process.title and parent and parent.title != process.title and not process.stat.ended)


def _front_of(process: Process) -> Process:
    """The server or script that takes the requests."""
    above = list(process.ancestors())
    return next((each for each in above if not each.is_inside_an_engine), above[-1])


def _jobs_beneath(front: Process, processes: list[Process]) -> list[Job]:
    """Replicas that share no process group are jobs apart."""
    answers = deputies.each(probe, [process.pid for process in processes], pyspy.SECONDS + 1)
    probes = {process: answer or _Probe() for process, answer in zip(processes, answers, strict=True)}
    cores = {each.parent for each in processes if each.parent in probes}
    workers = [each for each in processes if each not in cores]
    size = max((probes[each].world_size or 0 for each in workers if not is_a_core(each.title)), default=0)
    has_one_world = size >= len(workers) > 1 or not (size or any(is_a_core(each.title) for each in workers))
    replicas: dict[int | None, list[Process]] = {}
    for worker in workers:
        replicas.setdefault(None if has_one_world else dict(_place(worker).axes).get("DP"), []).append(worker)
    return [_job(front, own, size or None, probes, len(replicas) > 1) for own in replicas.values()]


def _place(process: Process) -> titles.Title:
    """A replica's only worker has no number in its title, but its core has."""
    own, cores = (titles.title(each.title) if each else None for each in (process, process.parent))
    return own if own and own.axes else cores or own or titles.Title()


def _job(
    front: Process, workers: list[Process], size: int | None, probes: dict[Process, _Probe], is_a_replica: bool
) -> Job:
    places = [_place(worker) for worker in workers]
    if is_a_replica:
        places = [replace(each, axes=tuple(axis for axis in each.axes if axis[0] != "DP")) for each in places]
    is_alone = len(workers) == (size or 1) == 1
    numbers = {places[0]: 0} if is_alone else titles.ranks(places, size)
    members = in_order(Member(numbers.get(place), worker) for place, worker in zip(places, workers, strict=True))
    parents = list(dict.fromkeys(worker.parent for worker in workers if worker.parent))
    cores = [parent for parent in parents if parent.title]
    for core in cores:
        name = f"{CORE} {core.pid}" if cores[1:] else CORE
        members.append(Member(None, core, name, frozenset(child.pid for child in core.children if child.title)))
    ended = [child for parent in parents for child in parent.children if child.stat.ended and "::" in child.stat.name]
    size = size or len(workers) + len(ended)
    is_idle = all(probes[member.process].is_idle for member in members)
    part = EnginePart(front, front.program.partition(".")[0] in _SERVERS, is_idle)
    here = set(range(size)) if len(workers) + len(ended) == size else set()
    return Job(members, size, [*cores, front], here, engine=part)


def probe(pid: int) -> _Probe:
    with suppress(pyspy.SpyFailed), reader.opened(pid, reader.whole) as (dump, heap):
        size = group_table.world_size(heap, Modules(heap, dump.interpreter))
        return _Probe(not engines.read(heap, dump, title_of(pid)).in_hand, size)
    return _Probe()
