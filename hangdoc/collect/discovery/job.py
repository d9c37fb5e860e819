"""A job on this machine, as discovery sees it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from hangdoc.collect.discovery.markers import MAX_RESTARTS, RESTARTS, is_loopback, number
from hangdoc.collect.discovery.table import Process
from hangdoc.evidence.hosts import JobMark
from hangdoc.evidence.ray import RayView


@dataclass
class Member:
    rank: int | None
    process: Process
    name: str | None = None  # of one that is no rank
    apart: frozenset[int] = frozenset()  # children whose work is not its own: other ranks, or Ray's daemons

    @property
    def id(self) -> str:
        return self.name or (f"pid {self.process.pid}" if self.rank is None else str(self.rank))


@dataclass
class RayPart:
    """A job's place among the processes of one Ray driver."""

    application: tuple[str, str]  # equal for all jobs of that driver
    driver: Process | None
    processes: list[Process]  # the driver and all its workers
    raylets: list[Process]
    view: RayView
    is_idle: bool  # a worker group, when it was found


@dataclass
class EnginePart:
    front: Process  # it takes the requests
    serves: bool  # that is the engine's own server, and no script of the user's
    is_idle: bool  # when it was found

    @property
    def stands_alone(self) -> bool:
        """It is neither a script's nor a Ray actor's."""
        return self.serves and not any(above.program == "raylet" for above in self.front.ancestors())


@dataclass
class Job:
    members: list[Member]
    world_size: int | None
    launchers: list[Process] = field(default_factory=list)
    expected_here: set[int] = field(default_factory=set)  # ranks that a launcher says it started on this machine
    only_rank_asked_for: bool = False
    ray: RayPart | None = None
    engine: EnginePart | None = None

    @property
    def is_a_driver(self) -> bool:
        """Ray's, together with those of its workers that are in no group."""
        return self.ray is not None and self.ray.view.of_the_driver

    def shares_a_driver(self, other: Job) -> bool:
        return self.ray is not None and other.ray is not None and self.ray.application == other.ray.application

    def absorb(self, part: Job) -> None:
        self.members = in_order(self.members + part.members)
        self.launchers += part.launchers
        self.expected_here |= part.expected_here

    @property
    def ranks(self) -> set[int]:
        return {member.rank for member in self.members if member.rank is not None}

    @property
    def program(self) -> str:
        """A rank that multiprocessing spawned runs `python -c`, so its parent's script names the job."""
        if self.ray:
            return self.ray.driver.program if self.ray.driver else "a Ray job"
        if self.engine:
            return self.engine.front.program
        first = self.members[0].process
        return self.launchers[0].program if first.is_spawned and self.launchers else first.program

    @property
    def may_restart(self) -> bool:
        environment = self.members[0].process.environment or {}
        return self.ray is not None or (number(environment, MAX_RESTARTS) or 0) > (number(environment, RESTARTS) or 0)

    @property
    def is_on_one_host(self) -> bool:
        return is_loopback((self.members[0].process.environment or {}).get("MASTER_ADDR", ""))

    @property
    def is_a_part(self) -> bool:
        """Of a job that has ranks on other hosts too."""
        return not self.only_rank_asked_for and len(self.ranks | self.expected_here) < (self.world_size or 0)

    @property
    def mark(self) -> JobMark:
        given = self.members[0].process.environment or {}
        meeting = (
            ("MASTER_PORT", "TORCHELASTIC_RUN_ID") if "MASTER_PORT" in given else ("PMIX_NAMESPACE", "SLURM_JOB_ID")
        )
        address = None if 0 in self.ranks or self.is_on_one_host else given.get("MASTER_ADDR")
        slurm_job = given.get("SLURM_JOB_ID", "")
        return JobMark(
            self.world_size,
            _hashed(*(given.get(name, "") for name in meeting)),
            address and _hashed(address),
            int(slurm_job) if slurm_job.isascii() and slurm_job.isdecimal() and len(slurm_job) < 19 else None,
        )

    @property
    def own_launchers(self) -> list[Process]:
        """Those that exist for this job alone, outermost first. A shell or a test runner above the ranks does not."""
        if self.engine:
            return [self.engine.front] * self.engine.serves
        chains = (takewhile(lambda each: each.is_launcher, (first, *first.ancestors())) for first in self.launchers)
        return [process for chain in chains for process in reversed(list(chain))]

    @property
    def is_known_by_variables_alone(self) -> bool:
        first = self.members[0]
        by_its_stack = first.rank is None or first.process.is_spawned or first.process.stat.forked
        return not self.own_launchers and not by_its_stack and not (self.ray or self.engine)

    @property
    def handle(self) -> int:
        """A PID that names this job and no other."""
        own = [launcher for launcher in self.launchers if launcher.is_launcher]
        return own[0].pid if own else self.members[0].process.pid


def in_order(members: Iterable[Member]) -> list[Member]:
    return sorted(members, key=lambda member: member.rank or 0)


def _hashed(*texts: str) -> str:
    return hashlib.blake2b(repr(texts).encode(), digest_size=8).hexdigest()
