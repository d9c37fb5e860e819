"""Ends a job's processes, and no others."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from hangdoc.collect.discovery import ray, servers
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.ray_processes import serves_other_drivers
from hangdoc.collect.system import procfs
from hangdoc.evidence.snapshot import Snapshot

# So long may report files and the hook have the job alive. The kill does not depend on them.
AFTER_THE_REPORT_SECONDS = 10.0
_GRACE_SECONDS = 5.0
_DYING_SECONDS = 10.0
SPARED = "The job was left running, since some of its ranks are out of sight. With --stall it would be ended."
SPARED_FOR_RAY = "The job was left running, since its Ray cluster would end with it, and another driver uses that."


@dataclass
class Outcome:
    count: int
    left: list[int]
    remark: str = ""  # in place of "Ended the job"
    servers: list[int] = field(default_factory=list)  # named with --also, although the job started them

    @property
    def sentence(self) -> str:
        servers = ", ".join(map(str, self.servers))
        return f"{self._of_the_job} Left running, because of --also: {servers}." if servers else self._of_the_job

    @property
    def processes(self) -> str:
        return f"{self.count} process{'es' * (self.count != 1)}"

    @property
    def _of_the_job(self) -> str:
        if not self.left:
            return self.remark or f"Ended the job ({self.processes})."
        return (
            f"Could not end process{'es' * (len(self.left) > 1)} {', '.join(map(str, self.left))} of the job: "
            "another user's, or stuck in the kernel."
        )


def is_forbidden(snapshot: Snapshot) -> bool:
    """A partial view ends no job, unless the user has set a limit."""
    return snapshot.stall_seconds is None and any(each.reason == "out-of-sight" for each in snapshot.missing)


def end_job(job: Job) -> Outcome:
    """Launchers first, so that none starts the ranks again."""
    if job.ray:
        return _end_under_ray(job)
    tops = [*job.own_launchers, *(member.process for member in job.members)]
    # As they were when the job was found, too: a helper may have lost its parent since.
    family = [*tops, *(process for top in tops for process in top.descendants())]
    spared = {os.getpid(), *servers.spared(tops)}
    known = {process.pid: process.stat.start_ticks for process in family if process.pid not in spared}
    beneath = spared.intersection(servers.named(), procfs.descendants(known))
    outcome = end(known, spared=spared)
    return Outcome(outcome.count, outcome.left, servers=sorted(beneath))


def _end_under_ray(job: Job) -> Outcome:
    """Never an idle actor or a daemon. Nor the driver of a group, since it may have others that are well."""
    members = ray.without_idle_members(job).members
    tops = [member.process for member in members]
    if serves_other_drivers([top.pid for top in tops if job.ray and top is job.ray.driver]):
        return Outcome(0, [], SPARED_FOR_RAY)
    spared = {os.getpid(), *servers.spared(tops), *(pid for member in members for pid in member.apart)}
    outcome = end({top.pid: top.stat.start_ticks for top in tops}, spared=spared)
    if not job.is_a_driver:
        outcome.remark = "Ended the group's workers that were in a call. Its driver gets an error from Ray."
    return outcome


def stat_of(pid: int, start_ticks: int) -> procfs.Stat | None:
    """Of a zombie too, and never of a later process with the same PID."""
    stat = procfs.read_stat(pid)
    return stat if stat and stat.start_ticks == start_ticks else None


def send(pid: int, start_ticks: int, number: int) -> None:
    """Never to a later process with the same PID. A pidfd closes the gap between the check and the signal."""
    try:
        handle = os.pidfd_open(pid)
    except (AttributeError, OSError):  # before Linux 5.3
        handle = None
    with suppress(OSError):
        if stat_of(pid, start_ticks):
            if handle is None:
                os.kill(pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
    if handle is not None:
        os.close(handle)


def end(
    processes: dict[int, int],
    beneath: Collection[int] = (),
    spared: Collection[int] = (),
    sleep: Callable[[float], None] = time.sleep,
) -> Outcome:
    """Ends `processes` (start times by PID), their descendants and those of `beneath`: SIGTERM, and later SIGKILL."""
    known = dict(processes)
    asked: set[tuple[int, int]] = set()
    began = time.monotonic()
    while living := _living(known, beneath, spared):
        elapsed = time.monotonic() - began
        if elapsed > _GRACE_SECONDS + _DYING_SECONDS:
            break
        for pid, ticks in living.items():
            if elapsed >= _GRACE_SECONDS:
                send(pid, ticks, signal.SIGKILL)
            elif (pid, ticks) not in asked:
                send(pid, ticks, signal.SIGTERM)
                send(pid, ticks, signal.SIGCONT)  # a stopped process would not act on it
        asked.update(living.items())
        sleep(0.05)
    return Outcome(len(asked), list(living))


def _living(known: dict[int, int], beneath: Collection[int], spared: Collection[int]) -> dict[int, int]:
    """Walks again each time, for what the dying have started. `known` remembers those whose parent has gone."""
    alive = [pid for pid, ticks in known.items() if procfs.is_alive(pid, ticks)]
    found = procfs.descendants([*beneath, *alive], stop_at=spared)
    known.update((pid, stat.start_ticks) for pid, stat in found.items())
    return {pid: ticks for pid, ticks in known.items() if pid not in spared and _has_a_thread(pid, ticks)}


def _has_a_thread(pid: int, start_ticks: int) -> bool:
    """A process whose main thread has ended shows as a zombie, while its other threads run on."""
    if (now := stat_of(pid, start_ticks)) is None:
        return False
    return not now.ended or any(not thread.ended for thread in procfs.thread_stats(pid).values())
