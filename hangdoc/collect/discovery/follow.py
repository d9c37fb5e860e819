"""The jobs that come and go beneath some processes: restarts, or the tests of a suite."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Collection, Iterable

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.markers import markers
from hangdoc.collect.discovery.table import Process, scan
from hangdoc.collect.discovery.target import jobs_among
from hangdoc.collect.system import procfs

# A search may take up this share of the time, unless the wait would then pass the longest one.
_SHARE_OF_TIME = 0.01
_LONGEST_WAIT_SECONDS = 8.0
_LONGEST_WAIT_BESIDE_A_JOB_SECONDS = 120.0


class Follower:
    def __init__(self, roots: dict[int, int], spared: Collection[int] = ()) -> None:
        """`roots` has each one's start time, by PID. Nothing at or beneath `spared` belongs to a job."""
        self.family: list[Process] = []  # as of the last search
        self.command: int | None = None  # the one that `hangdoc run` started
        self._roots, self._spared = roots, spared
        self._outside_the_ranks: set[tuple[int, str]] = set()
        self._raylets: set[int] = set()  # a driver's workers come and go beneath these, which need not be roots
        self._changed_at, self._searched_at = time.monotonic(), -math.inf
        self._search_seconds = 0.0

    def add_roots(self, processes: Iterable[Process]) -> None:
        self._roots.update((process.pid, process.stat.start_ticks) for process in processes)

    def living_roots(self) -> list[int]:
        self._roots = {pid: ticks for pid, ticks in self._roots.items() if procfs.is_alive(pid, ticks)}
        return list(self._roots)

    def search_is_due(self, ranks: Collection[int], lone: Collection[int] = ()) -> bool:
        """Soon after a process comes or goes, then ever more seldom: a spawned rank shows only after its imports.

        Those of `ranks` that are `lone` have no number, and may yet start ranks of their own.
        """
        now = time.monotonic()
        found = procfs.descendants([*self.living_roots(), *self._raylets], stop_at={*ranks, *self._spared} - {*lone})
        # A Ray worker changes its name with each call.
        if (outside := {(pid, stat.name.partition("::")[0]) for pid, stat in found.items()}) != self._outside_the_ranks:
            self._outside_the_ranks, self._changed_at = outside, now
        longest = _LONGEST_WAIT_BESIDE_A_JOB_SECONDS if ranks else _LONGEST_WAIT_SECONDS
        affordable = min(self._search_seconds / _SHARE_OF_TIME, _LONGEST_WAIT_SECONDS)
        return now - self._searched_at >= max(affordable, min((now - self._changed_at) / 3, longest))

    def beside(self, apart: Collection[int]) -> dict[int, procfs.Stat]:
        """All beneath the roots but these, the spared, any other hangdoc, and what is beneath those."""
        roots = self.living_roots()
        ours = (each.pid for each in self.family if each.program == "hangdoc" and each.pid not in roots)
        left_out = {*apart, *self._spared, *ours}
        found = procfs.descendants(roots, stop_at=left_out)
        return {pid: stat for pid, stat in found.items() if pid not in left_out}

    def search(self) -> list[Job]:
        began = time.monotonic()
        table = scan()
        roots = [table.by_pid[pid] for pid in self.living_roots() if pid in table.by_pid]
        spared = [table.by_pid[pid] for pid in self._spared if pid in table.by_pid]
        strangers = {process for top in spared for process in (top, *top.descendants())}
        beneath = dict.fromkeys(process for root in roots for process in (root, *root.descendants()))
        self.family = [process for process in beneath if process not in strangers and not process.stat.ended]
        jobs = [job for job in jobs_among(table, self.family) if not self._is_only_a_helper(job)]
        self._raylets = {raylet.pid for job in jobs if job.ray for raylet in job.ray.raylets}
        self._searched_at = time.monotonic()
        self._search_seconds = self._searched_at - began
        return jobs

    def _is_only_a_helper(self, job: Job) -> bool:
        """Any process can have a rank's variables: from a rank that it outlived, or from an srun above hangdoc."""
        processes = [member.process for member in job.members]
        if (
            self.command is None
            or not job.is_known_by_variables_alone
            or self.command in (each.pid for each in processes)
        ):
            return False
        is_adopted = not any(above.pid == self.command for each in processes for above in each.ancestors())
        inherited = markers(os.environ)
        has_our_rank = any(markers(process.environment) == inherited for process in processes)
        is_doubtful = has_our_rank or (is_adopted and any(process in self.family for process in processes))
        return is_doubtful and not any(procfs.has_library(process.pid, "libtorch") for process in processes)
