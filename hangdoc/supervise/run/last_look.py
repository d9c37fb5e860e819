"""The report on a command that is about to be ended from outside: by the time limit, or by a signal."""

from __future__ import annotations

import copy

from hangdoc.collect.discovery.job import Job, Member
from hangdoc.collect.system import deadline
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.diagnose.pipeline.diagnosis import without_ranks
from hangdoc.evidence.durations import duration
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.dump import look, start_capture
from hangdoc.supervise.run.protocol import Report, Settings
from hangdoc.supervise.watch.job_watch import JobWatch
from hangdoc.supervise.watch.watcher import Watcher

_WORST_FIRST = ("hung", "waiting", "inconclusive", "progressing")
_SECONDS = 30.0
_MOST_PLAIN_PROCESSES = 4
# A signal may end the ranks a moment before the supervisor tells of it.
_SLACK_SECONDS = 2.0

Evidence = tuple[Diagnosis, Snapshot | None]


def last_look(watcher: Watcher, request: Report, settings: Settings) -> Evidence:
    """Of several jobs, the one that looks worst."""
    watcher.search()
    watches = watcher.watches or list(filter(None, [watcher.latest]))
    looks = deadline.each(lambda watch: _look_at(watch, request, settings), watches, _SECONDS)
    if not (found := sorted(filter(None, looks), key=lambda each: _WORST_FIRST.index(each[0].verdict))):
        return _plain_processes(watcher, request, settings)
    for other, _ in found[1:]:
        found[0][0].notes.append(f"Another job beside it{f' ({other.test})' if other.test else ''}: {other.verdict}.")
    return found[0]


def _look_at(watch: JobWatch, request: Report, settings: Settings) -> Evidence | None:
    earlier = copy.deepcopy(watch.last_seen(request.asked_at - _SLACK_SECONDS))
    if not earlier.ranks:
        return None
    snapshot = watch.last_look(hurried=request.ending.by == "signal")
    seen = [rank.samples[-1].time for rank in earlier.ranks if rank.samples]
    if len(snapshot.ranks) >= len(earlier.ranks) or len(seen) < len(earlier.ranks):
        return (settings.output.diagnose(snapshot, job_runs_on=False), snapshot) if snapshot.ranks else None
    diagnosis = settings.output.diagnose(earlier, job_runs_on=False)
    # The ranks were read at different times, which proves nothing.
    diagnosis.verdict = "inconclusive" if diagnosis.verdict == "hung" else diagnosis.verdict
    age = duration(max(1.0, request.asked_at - min(seen)))
    diagnosis.notes.append(f"The ranks ended before hangdoc could look again. Their stacks are up to {age} older.")
    return diagnosis, earlier


def _plain_processes(watcher: Watcher, request: Report, settings: Settings) -> Evidence:
    """With no rank in sight, the stack of a script or a test runner still says where the time went."""
    pythons = [each for each in watcher.follower.family if each.is_python and not each.stat.forked]
    members = [Member(None, process) for process in pythons[:_MOST_PLAIN_PROCESSES]]
    snapshot = look(start_capture(Job(members, None)), hurried=True) if members else None
    if snapshot is None or not snapshot.ranks:
        return without_ranks(request.ending, settings.stall), None
    diagnosis = settings.output.diagnose(snapshot, job_runs_on=False)
    diagnosis.notes.append("No rank of a distributed job was in sight. These are the command's Python processes.")
    return diagnosis, snapshot
