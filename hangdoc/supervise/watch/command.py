"""`hangdoc watch`: beside a job that someone else started, until it ends or hangs."""

from __future__ import annotations

import os
import time

from hangdoc.collect.discovery.follow import Follower
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.discovery.target import find_jobs_to_watch, find_process
from hangdoc.errors import NoRanksYet
from hangdoc.supervise.dump import require_a_stack
from hangdoc.supervise.ending import kill
from hangdoc.supervise.ending.policy import Policy
from hangdoc.supervise.watch.display import Display
from hangdoc.supervise.watch.watcher import Hang, Watcher

# For a script that starts its next job at once.
LINGER_SECONDS = 3.0
NO_RANKS_YET = "Waiting for the job to start its ranks."


def watch(pid: int | None, policy: Policy) -> int:
    with Display() as display:
        watcher = Watcher(Follower({}, spared={os.getpid()}), policy.stall, display.tell, display.shows_a_table)
        hang = _until_the_end(watcher, pid, display)
    if hang is None:
        return policy.report_the_end(watcher.epitaph(None))
    return policy.report_and_end(hang.snapshot, lambda: kill.end_job(hang.watch.job).sentence)


def _until_the_end(watcher: Watcher, pid: int | None, display: Display) -> Hang | None:
    follower = watcher.follower
    target = find_process(pid) if pid else None
    follower.add_roots([target] if target else [])
    try:
        jobs = find_jobs_to_watch(pid)
        named = next((job for job in jobs if job.ray and not job.is_a_driver and _has(job, target)), None)
        for job in jobs:
            follower.add_roots(_lifeline(named or job, is_named=bool(named)))
            watcher.add(job)
        if named:  # its driver's other processes are watched too, but the user has not asked for their end
            watcher.judges = lambda job: not job.is_a_driver and _has(job, target)
        if jobs[0].ray:
            watcher.search()
    except NoRanksYet as waiting:
        follower.add_roots([] if target else [find_process(waiting.pid)])
        display.tell(NO_RANKS_YET)
    busy_at = time.monotonic()
    while True:
        if hang := watcher.poll():
            return hang
        for each in watcher.watches:
            if each.case and each.is_refused:  # or a user who may not read the job would think it guarded
                require_a_stack(each.case.snapshot)
        display.show_watches(watcher.watches)
        is_left_over = not follower.living_roots() and all(each.job.ray for each in watcher.watches)
        if (watcher.watches and not is_left_over) or watcher.may_see_ranks_start:
            busy_at = time.monotonic()
        elif not follower.living_roots() or time.monotonic() - busy_at > LINGER_SECONDS:
            return None
        time.sleep(watcher.seconds_to_next_poll())


def _lifeline(job: Job, is_named: bool) -> list[Process]:
    """The processes whose end is that of the watch. Ray's actors may outlive their driver."""
    if job.ray and job.ray.driver and not is_named:
        return [job.ray.driver]
    return [*job.own_launchers, *(member.process for member in job.members)]


def _has(job: Job, process: Process | None) -> bool:
    return process is not None and any(member.process.pid == process.pid for member in job.members)
