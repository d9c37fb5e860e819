"""A job on this machine, as discovery sees it."""

from __future__ import annotations

from dataclasses import dataclass, field

from hangdoc.collect.discovery.table import Process


@dataclass
class Member:
    rank: int | None
    process: Process

    @property
    def id(self) -> str:
        return f"pid {self.process.pid}" if self.rank is None else str(self.rank)


@dataclass
class Job:
    members: list[Member]
    world_size: int | None
    launchers: list[Process] = field(default_factory=list)
    expected_here: set[int] = field(default_factory=set)  # ranks that a launcher says it started on this machine
    only_rank_asked_for: bool = False

    @property
    def ranks(self) -> set[int]:
        return {member.rank for member in self.members if member.rank is not None}

    @property
    def program(self) -> str:
        """A rank that multiprocessing spawned runs `python -c`, so its parent's script names the job."""
        first = self.members[0].process
        return self.launchers[0].program if first.is_spawned and self.launchers else first.program

    @property
    def handle(self) -> int:
        """A PID that names this job and no other."""
        own = [launcher for launcher in self.launchers if launcher.is_launcher]
        return own[0].pid if own else self.members[0].process.pid
