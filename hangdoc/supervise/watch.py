"""Samples a job until it ends or hangs: `hangdoc watch`. It never signals the job."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from hangdoc.collect import procfs
from hangdoc.collect.capture import Capture
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.target import find_job
from hangdoc.diagnose import motion, verdict
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.diagnosis import diagnose
from hangdoc.errors import CannotLook, NoRanksYet
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Sample, Snapshot
from hangdoc.report.terminal import duration
from hangdoc.supervise.look import look_closely, require_a_stack, start_capture

_INTERVAL_SECONDS = 1.0
_RECENT_SAMPLES = 4
# A longer gap between two polls means that hangdoc was suspended. That time must not count against the job.
_SUSPENDED_SECONDS = 10.0
_WARN_SECONDS = 30.0
_PAUSE_AFTER_SECONDS = 8.0
_LONGEST_GAP_BETWEEN_LOOKS = 60.0
_UNREADABLE_POLLS = 3

Tell = Callable[[str], None]


def watch(pid: int | None, stall_seconds: float | None, tell: Tell) -> Snapshot | None:
    """The evidence of the hang, or None once the job has ended."""
    job = _wait_for_ranks(pid, tell)
    while job:
        if hung := _Watcher(job, stall_seconds, tell).run():
            return hung
        job = _successor(job)
    return None


def _wait_for_ranks(pid: int | None, tell: Tell) -> Job | None:
    waited = False
    while True:
        try:
            return find_job(pid, all_ranks=True)
        except NoRanksYet:
            if not waited:
                tell("Waiting for the launcher to start its ranks.")
            waited = True
        except CannotLook:
            if waited and (pid is None or (now := procfs.read_stat(pid)) is None or now.ended):
                return None
            raise
        time.sleep(_INTERVAL_SECONDS)


def _rediscovered(job: Job) -> Job | None:
    """The same launcher's job as it is now."""
    for launcher in job.launchers:
        if launcher.is_launcher and procfs.is_alive(launcher.pid, launcher.stat.start_ticks):
            return find_job(launcher.pid, all_ranks=True)
    survivors = [
        member.process for member in job.members if procfs.is_alive(member.process.pid, member.process.stat.start_ticks)
    ]
    return find_job(survivors[0].pid, all_ranks=True) if survivors else None


def _successor(job: Job) -> Job | None:
    """An elastic launcher may start the ranks again."""
    while True:
        try:
            return _rediscovered(job)
        except NoRanksYet:
            time.sleep(_INTERVAL_SECONDS)
        except CannotLook:
            return None


class _Watcher:
    def __init__(self, job: Job, stall_seconds: float | None, tell: Tell) -> None:
        self._job, self._stall_seconds, self._tell = job, stall_seconds, tell
        self._capture: Capture = start_capture(job)
        self._longest_pause = 0.0
        self._rest_began: float | None = None
        self._next_look = 0.0  # in seconds of rest
        self._announced = self._warned = False
        self._unreadable_polls = 0

    def run(self) -> Snapshot | None:
        """None when these ranks are gone, or are no longer the whole job."""
        polled = time.monotonic()
        while True:
            self._capture.sample()
            if time.monotonic() - polled > _SUSPENDED_SECONDS:
                self._capture.forget(lambda _, samples: samples[-1:])
                self._rest_began = None
            case = Case(self._with_limits(self._capture.snapshot()))
            if not case.ranks:
                return None
            self._unreadable_polls = 0 if case.readable else self._unreadable_polls + 1
            if self._unreadable_polls == _UNREADABLE_POLLS:
                require_a_stack(case.snapshot)
            if case.readable and not self._announced:
                self._announce()
            if not case.settled:
                self._note_progress()
            elif self._look_is_due(case):
                if self._has_new_ranks():
                    return None
                if hung := self._look():
                    return hung
            self._capture.forget(partial(_worth_keeping, case))
            polled = time.monotonic()
            time.sleep(_INTERVAL_SECONDS)

    def _announce(self) -> None:
        self._announced = True
        given = self._stall_seconds
        stall = "10 min, or three times its longest pause" if given is None else f"{given:g} s"
        self._tell(f"Watching {name_ranks(member.id for member in self._job.members)} of {self._job.program}.")
        self._tell(f"It counts as hung when a deadlock is proven, or without progress for {stall}.")

    def _with_limits(self, snapshot: Snapshot) -> Snapshot:
        snapshot.stall_seconds, snapshot.longest_pause_seconds = self._stall_seconds, round(self._longest_pause, 1)
        return snapshot

    def _resting_seconds(self) -> float:
        return 0.0 if self._rest_began is None else time.monotonic() - self._rest_began

    def _note_progress(self) -> None:
        if self._warned:
            self._tell(f"The job is moving again, after {duration(self._resting_seconds())}.")
        self._longest_pause = max(self._longest_pause, self._resting_seconds())
        self._rest_began, self._next_look, self._warned = None, 0.0, False

    def _look_is_due(self, case: Case) -> bool:
        if self._rest_began is None:
            self._rest_began = time.monotonic() - min(rank.still_seconds for rank in case.readable)
        return self._resting_seconds() >= self._next_look or verdict.decide(case)[0] == "hung"

    def _has_new_ranks(self) -> bool:
        """A rank that started after we found the job must not be taken for dead."""
        try:
            now = _rediscovered(self._job)
        except CannotLook:
            return False
        known = {member.process.pid for member in self._job.members}
        return now is not None and any(member.process.pid not in known for member in now.members)

    def _look(self) -> Snapshot | None:
        rested = self._resting_seconds()
        self._next_look = rested + min(rested, _LONGEST_GAP_BETWEEN_LOOKS)
        self._capture.retry_unresponsive()
        snapshot = self._with_limits(look_closely(self._capture, may_pause=rested >= _PAUSE_AFTER_SECONDS))
        diagnosis = diagnose(snapshot)
        if diagnosis.verdict == "hung":
            return snapshot
        if rested >= _WARN_SECONDS and not self._warned:
            self._warned = True
            cause = diagnosis.findings[0].summary if diagnosis.findings else diagnosis.reason
            self._tell(f"No progress for {duration(rested)}. {cause}")
        return None


def _worth_keeping(case: Case, rank_id: str, samples: list[Sample]) -> list[Sample]:
    """The last few, and the first of a rest, which dates it. Work on one line is progress, so it starts no rest."""
    recent = samples[-_RECENT_SAMPLES:]
    rank = next((rank for rank in case.ranks if rank.id == rank_id), None)
    if rank is None or len(samples) <= _RECENT_SAMPLES or case.suspended:
        return recent
    worked = motion.cpu_share(*samples[-2:]) > motion.BUSY_SHARE or motion.children_work(*samples[-2:])
    if (worked or motion.moves_data(*samples[-2:])) and not rank.waits:
        return recent
    began = motion.still_since(case.snapshot, samples)
    return [samples[began], *recent] if began < len(samples) - _RECENT_SAMPLES else recent
