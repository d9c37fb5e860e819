"""Tries each way in that needs no ptrace. Each is abandoned at its deadline, and costs only itself."""

from __future__ import annotations

import time
from functools import partial

from hangdoc.collect.discovery.job import Job, Member
from hangdoc.collect.system import deadline, procfs
from hangdoc.collect.without_stacks import dump_pipe, logs, ras
from hangdoc.evidence.outside import Outside

_FILE_SECONDS = 2.0
_PARSE_SECONDS = 1.0  # for each rank's dump


class OutsideLook:
    """Begins when it is made, so that /proc can be sampled in the time that must pass until `finish`."""

    def __init__(self, job: Job) -> None:
        self._job, self._seen = job, Outside()
        self._files = deadline.within(_FILE_SECONDS, partial(logs.find, job)) or []
        self._ask_ras()
        self._ready_at = time.monotonic() + ras.APART_SECONDS

    def finish(self) -> Outside:
        if self._seen.ras:
            time.sleep(max(0.0, self._ready_at - time.monotonic()))
            self._ask_ras()
        self._ask_recorders()
        started = max(member.process.stat.started for member in self._job.members)
        read = deadline.each(lambda file: logs.read(file, started), self._files, _FILE_SECONDS)
        self._seen.logs = [log for log in read if log]
        return self._seen

    def _ask_ras(self) -> None:
        answer = deadline.within(ras.SECONDS + 1, partial(ras.ask, self._job))
        if isinstance(answer, list):
            self._seen.ras = [*self._seen.ras, answer]
        else:
            self._seen.ras, self._seen.ras_gap = [], answer or "silent"

    def _ask_recorders(self) -> None:
        """A dump needs the rank's GIL, so a job that is seen to get on is left alone."""
        gets_on = bool(self._seen.ras) and self._seen.ras[0] != self._seen.ras[1]
        members = self._job.members
        seconds = dump_pipe.SECONDS + _PARSE_SECONDS * len(members)
        answers = deadline.each(lambda each: dump_pipe.ask(each, not gets_on and _can_answer(each)), members, seconds)
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, list):
                self._seen.records[member.id] = answer
            else:
                self._seen.recorder_gaps[member.id] = answer or "silent"


def _can_answer(member: Member) -> bool:
    """A stopped rank would dump at some later time, when nobody asks."""
    now = procfs.read_stat(member.process.pid)
    return now is not None and now.start_ticks == member.process.stat.start_ticks and now.state not in "TtZX"
