"""`hangdoc watch`: beside a job that someone else started, until it ends or hangs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from hangdoc.collect.discovery.follow import Follower
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.discovery.target import find_jobs_to_watch, find_process
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.diagnose.pipeline.diagnosis import ended
from hangdoc.errors import NoRanksYet
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.dump import require_a_stack
from hangdoc.supervise.ending import kill, last_snapshot
from hangdoc.supervise.ending.on_hang import Hook
from hangdoc.supervise.output.delivery import Output
from hangdoc.supervise.output.streams import tell
from hangdoc.supervise.watch.display import Display
from hangdoc.supervise.watch.watcher import Hang, Watcher

# For a script that starts its next job at once.
_LINGER_SECONDS = 3.0
_UNREADABLE_ROUNDS = 2


def watch(pid: int | None, stall: float | None, kills: bool, hook: Hook | None, output: Output) -> int:
    with Display() as display:
        watcher = Watcher(Follower({}, spared={os.getpid()}), stall, display.tell, display.shows_a_table)
        hang = _until_the_end(watcher, pid, display)
    if hang is None:
        return report_the_end(watcher.epitaph(None), stall, hook, output)
    job = hang.watch.capture.job
    return report_and_end(hang.snapshot, (lambda: kill.end_job(job).sentence) if kills else None, hook, output)


def report_the_end(
    epitaph: tuple[Diagnosis, Snapshot] | None, stall: float | None, hook: Hook | None, output: Output
) -> int:
    diagnosis, snapshot = epitaph or (ended(stall), None)
    status = output.deliver_diagnosis(diagnosis, snapshot)
    if hook and diagnosis.verdict == "hung":
        hook.start(output.plain(diagnosis))
        hook.finish()
    return status


def report_and_end(snapshot: Snapshot, end: Callable[[], str] | None, hook: Hook | None, output: Output) -> int:
    """`end` ends the job, and says how that went."""
    spared = end is not None and kill.is_forbidden(snapshot)
    diagnosis = output.diagnose(snapshot, job_runs_on=end is None or spared)
    if output.lacks_a_way_to_patch(diagnosis):
        diagnosis = last_snapshot.keep(diagnosis, snapshot)
    status = output.deliver_diagnosis(diagnosis, snapshot)
    if hook:
        hook.start(output.plain(diagnosis))
        hook.wait(kill.AFTER_THE_REPORT_SECONDS)
    if end:
        tell(kill.SPARED if spared else end())
    if hook:
        hook.finish()
    if end and not spared:
        output.repeat(diagnosis, snapshot)
    return status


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
        display.tell("Waiting for the job to start its ranks.")
    busy_at = time.monotonic()
    while True:
        if hang := watcher.poll():
            return hang
        _require_stacks(watcher)
        display.show_watches(watcher.watches)
        is_left_over = not follower.living_roots() and all(each.capture.job.ray for each in watcher.watches)
        if (watcher.watches and not is_left_over) or watcher.may_see_ranks_start:
            busy_at = time.monotonic()
        elif not follower.living_roots() or time.monotonic() - busy_at > _LINGER_SECONDS:
            return None
        time.sleep(watcher.seconds_to_next_poll())


def _lifeline(job: Job, is_named: bool) -> list[Process]:
    """The processes whose end is that of the watch. Ray's actors may outlive their driver."""
    if job.ray and job.ray.driver and not is_named:
        return [job.ray.driver]
    return [*job.own_launchers, *(member.process for member in job.members)]


def _has(job: Job, process: Process | None) -> bool:
    return process is not None and any(member.process.pid == process.pid for member in job.members)


def _require_stacks(watcher: Watcher) -> None:
    """Else a user who may not read the job would think it guarded. A rank that has only just started gets time."""
    for each in watcher.watches:
        if each.rounds >= _UNREADABLE_ROUNDS and each.case and each.capture.is_refused:
            require_a_stack(each.case.snapshot)
