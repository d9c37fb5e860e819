"""Watches every job that runs beneath some processes, one after another or side by side."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from hangdoc.collect.discovery import servers
from hangdoc.collect.discovery.follow import Follower
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.system import procfs
from hangdoc.collect.system.siblings import Siblings
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.errors import is_debugging, own_fault
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Sibling, Snapshot
from hangdoc.supervise.dump import start_capture
from hangdoc.supervise.watch import ray_drivers
from hangdoc.supervise.watch.job_watch import JobWatch
from hangdoc.supervise.watch.pauses import Tell
from hangdoc.supervise.watch.stall import epitaph_of

TICK_SECONDS = 1.0
# A freezer or a paused virtual machine sends no SIGCONT. Then only the gap shows that hangdoc was suspended.
_OVERSLEPT_SECONDS = 3.0
_LONGEST_POLL_SECONDS = 45.0
_MOST_FAULTS = 5
_FAULTS_COUNT_FOR_SECONDS = 600.0


@dataclass
class Hang:
    watch: JobWatch
    snapshot: Snapshot
    may_end: bool  # without the user's word
    is_repeated: bool = False  # it was reported before it could be ended


class Watcher:
    def __init__(self, follower: Follower, stall: float | None, tell: Tell, for_a_table: bool = False) -> None:
        self.watches: list[JobWatch] = []
        self.latest: JobWatch | None = None  # it may have ended
        self.follower = follower
        self.announces_each_job = True
        self.judges: Callable[[Job], bool] = lambda job: True  # not one whose hosts are judged together
        self.follows: Callable[[Job], bool] = lambda job: True
        self._stall, self._tell, self._for_a_table = stall, tell, for_a_table
        self._expected_at = time.monotonic()
        self._search_checked_at = 0.0
        self._was_continued = False
        self._faults_at: list[float] = []
        self._announced: list[Job] = []  # those still watched, and the last one
        self._drivers: list[Job] = []  # Ray's, as of the last search
        self._siblings = Siblings(follower.beside)
        signal.signal(signal.SIGCONT, self._on_continue)

    def _on_continue(self, *_: object) -> None:
        self._was_continued = True

    @property
    def may_see_ranks_start(self) -> bool:
        """A shell is not followed past its job: it may be waiting for this very watcher."""
        roots = self.follower.living_roots()
        starters = (each for each in self.follower.family if each.is_launcher or (each.is_python and each.pid in roots))
        return bool(roots) and (self.latest is None or any(starters))

    def epitaph(self, status: int | None) -> tuple[Diagnosis, Snapshot] | None:
        """The diagnosis that was held of the last job, if that has ended in a stall."""
        return epitaph_of(self.latest.held if self.latest else None, status)

    def seconds_to_next_poll(self) -> float:
        now = time.monotonic()
        self._expected_at = min([now + TICK_SECONDS, *(watch.next_at for watch in self.watches)])
        self._expected_at = max(self._expected_at, now + 0.01)
        return self._expected_at - now

    def poll(self) -> Hang | None:
        """A passing fault costs what was known of the present rest. One that keeps coming back is raised."""
        try:
            return self._poll()
        except Exception as error:
            now = time.monotonic()
            self._faults_at = [*(at for at in self._faults_at if now - at < _FAULTS_COUNT_FOR_SECONDS), now]
            if len(self._faults_at) == _MOST_FAULTS or is_debugging():
                raise
            if len(self._faults_at) == 1:
                self._tell(f"{own_fault(error)}. It starts watching afresh.")
            jobs, self.watches = [watch.job for watch in self.watches], []
            for job in jobs:
                self._start_watching(job)
            time.sleep(TICK_SECONDS)
            return None

    def _poll(self) -> Hang | None:
        began = time.monotonic()
        if self._was_continued or began - self._expected_at > _OVERSLEPT_SECONDS:
            self._was_continued = False
            for watch in self.watches:
                watch.start_afresh()
        if began - self._search_checked_at >= TICK_SECONDS * (2 if self.watches else 1):
            self._search_checked_at = began
            ranks = {reader.pid for watch in self.watches for reader in watch.capture.readers}
            jobs = (watch.job for watch in self.watches)
            lone = {pid for job in jobs if not job.ranks and job.ray is None for pid in _pids(job)}
            if self.follower.search_is_due(ranks, lone):
                self.search()
        self._watch_drivers()
        for watch in list(self.watches):
            job = watch.job
            if began >= watch.samples_at:
                watch.siblings = self._at_work_beside(watch)
            watch.ray = ray_drivers.view_of(watch, self.watches, self._drivers)
            snapshot = watch.poll(self.judges(job) and ray_drivers.may_be_judged(job, self.watches))
            is_new = job not in self._announced and not (job.is_a_driver and self._announced)
            # Not before a stack was read, or it would promise what a refusal then takes back.
            if is_new and watch.case and watch.case.readable:
                self._announce(job)
            self._was_continued |= time.monotonic() - began > _LONGEST_POLL_SECONDS
            if snapshot and not self._was_continued and self._is_still_the_whole_job(watch):
                is_repeated = watch.reported
                return Hang(watch, snapshot, watch.mark_reported(), is_repeated)
        self.watches = [watch for watch in self.watches if watch.capture.readers]
        return None

    def _at_work_beside(self, watch: JobWatch) -> list[Sibling]:
        """Ranks and servers may spin while they wait, so each is judged by its own rules."""
        cases = [each.case for each in self.watches if each.case]
        samples = (rank.last for case in cases for rank in case.ranks if rank.last)
        servers = {each.pid for sample in samples for each in sample.companions}
        self._siblings.count({*servers, *(pid for each in self.watches for pid in _pids(each.job))})
        # Ray's jobs know of each other's progress, but an engine beneath them does not.
        counts_rays = watch.job.engine is not None
        others = (each for each in self.watches if each is not watch and (counts_rays or not each.job.ray))
        found = [Sibling(each.job.handle, each.case.quiet_seconds, not each.job.engine) for each in others if each.case]
        if last := self._siblings.last_at_work:
            found.append(Sibling(last[0], round(time.monotonic() - last[1], 1), False))
        return found

    def _is_still_the_whole_job(self, watch: JobWatch) -> bool:
        """A rank that started after the last search must not be taken for dead."""
        before = list(self.watches)
        self.search()
        self._watch_drivers()
        # Nor may a new worker of the same Ray driver go unheard.
        newcomers = (each.job for each in self.watches if each not in before)
        return watch in self.watches and not any(map(watch.job.shares_a_driver, newcomers))

    def _watch_drivers(self) -> None:
        for driver in self._drivers:
            related = [each for each in self.watches if each.job.shares_a_driver(driver)]
            own = [each for each in related if each.job.is_a_driver]
            is_followed = related or (self.latest is not None and self.latest.job.shares_a_driver(driver))
            is_current = own and _members(driver).items() <= _members(own[0].job).items()
            if not ray_drivers.is_worth_watching(driver, self.watches):
                self._drop(own)
            elif is_followed and not is_current and _has_a_living_member(driver):
                self.add(driver)

    def search(self) -> None:
        jobs = [job for job in self.follower.search() if self.follows(job) and not _only_serves(job)]
        self._drop([watch for watch in self.watches if _only_serves(watch.job)])
        ranks = {pid for job in jobs for pid in _pids(job)}
        # A script's first Python process passes for its rank until the script starts a launcher.
        mistaken = (watch for watch in self.watches if watch.job.is_known_by_variables_alone)
        self._drop([watch for watch in mistaken if not _pids(watch.job) & ranks])
        # Detached actors outlive their driver.
        of_ray = (watch for watch in self.watches if watch.job.ray)
        self._drop([watch for watch in of_ray if not any(map(watch.job.shares_a_driver, jobs))])
        self._drivers = [job for job in jobs if job.is_a_driver]
        for job in jobs:
            lone = (watch.job for watch in self.watches if watch.job.ray is None)
            if not job.is_a_driver or any(_gives_way(each, job) for each in lone):
                self.add(job)

    def _drop(self, watches: list[JobWatch]) -> None:
        self.watches = [watch for watch in self.watches if watch not in watches]

    def add(self, job: Job) -> None:
        if job.is_a_driver:
            self._drop([watch for watch in self.watches if _gives_way(watch.job, job)])
            self._start_watching(job)
            return
        members = _members(job)
        above = {process.pid for member in job.members for process in member.process.ancestors() if not job.engine}
        for watch in self.watches:
            known = watch.job
            if members.items() <= _members(known).items() and job.world_size in (None, known.world_size):
                return
        # A job that has gained ranks is watched anew. So is a lone process that turns out to start ranks of its own.
        self._drop([watch for watch in self.watches if _pids(watch.job) & (_pids(job) | above)])
        self._start_watching(job)

    def _start_watching(self, job: Job) -> None:
        self.watches.append(watch := JobWatch(start_capture(job), self._stall, self._tell, self._for_a_table))
        has_a_trainer = self.latest and self.latest.job.ranks and not self.latest.job.engine
        if not (has_a_trainer and (job.is_a_driver or job.engine)):
            self.latest = watch

    def _announce(self, job: Job) -> None:
        if not self._announced or self.announces_each_job:
            whom = "the Ray driver" if job.is_a_driver else name_ranks(member.id for member in job.members)
            whom = "the inference engine" if job.engine else whom
            self._tell(f"Watching {whom} of {job.program}.")
        if not self._announced:
            self._tell(limit_told(self._stall))
        watched = [watch.job for watch in self.watches]
        self._announced = [*(earlier for earlier in self._announced if earlier in watched), job]


def limit_told(stall: float | None) -> str:
    limit = "10 min (more after long pauses, less before its own timeout)" if stall is None else f"{stall:g} s"
    return f"It counts as hung when a deadlock is proven, or without progress for {limit}."


def _gives_way(known: Job, driver: Job) -> bool:
    """An earlier view of that driver, or the driver as a lone process before it joined Ray."""
    return known.is_a_driver and known.shares_a_driver(driver) if known.ray else _pids(known) <= _pids(driver)


def _only_serves(job: Job) -> bool:
    """Ray's workers serve each other, and each verdict among them needs the rest."""
    return job.ray is None and servers.is_a_server(job)


def _members(job: Job) -> dict[tuple[int, int], str]:
    return {(member.process.pid, member.process.stat.start_ticks): member.id for member in job.members}


def _has_a_living_member(job: Job) -> bool:
    return any(procfs.is_alive(pid, start_ticks) for pid, start_ticks in _members(job))


def _pids(job: Job) -> set[int]:
    return {member.process.pid for member in job.members}
