"""`hangdoc collect`: what runs on each host. It answers on standard output until its standard input ends."""

from __future__ import annotations

import math
import os
import select
import time
from contextlib import suppress

import msgspec

from hangdoc.collect.discovery.follow import Follower
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.markers import SLURM_NODE
from hangdoc.collect.discovery.table import scan
from hangdoc.collect.discovery.target import all_jobs, why_no_job
from hangdoc.collect.remote import framing
from hangdoc.collect.system import agents
from hangdoc.errors import NoRanksYet
from hangdoc.supervise.cluster import messages
from hangdoc.supervise.cluster.collector import Collector, foreign_pids
from hangdoc.supervise.cluster.messages import Answer, Offer, Offers, Reply, Request, Wanted, request_for
from hangdoc.supervise.watch.watcher import Watcher

_SEARCH_SECONDS = 10.0
# So that nothing stays behind a connection that was cut without a word.
_ABANDONED_SECONDS = 1800.0


class RemoteCollector:
    def __init__(self) -> None:
        self._token = os.urandom(8).hex()
        self._collector: Collector | None = None
        self._jobs: list[Job] = []
        self._is_starting = self._samples = False
        self._why_none = ""
        self._searched_at = -math.inf

    def serve(self) -> None:
        _write(framing.Greeting(self._token, os.environ.get(SLURM_NODE, "")).line())
        unread, asked_at = b"", time.monotonic()
        while time.monotonic() - asked_at < _ABANDONED_SECONDS:
            collector = self._collector if self._samples else None
            seconds = collector.seconds_to_next_poll() if collector else _SEARCH_SECONDS
            if select.select([0], [], [], seconds)[0]:
                if not (data := os.read(0, 1 << 20)):
                    if self._searched_at < 0:
                        _write(framing.NO_INPUT + b"\n")
                    return
                *lines, unread = (unread + data).split(b"\n")
                # After a freeze, only the last is still awaited.
                if request := next(filter(None, (request_for(self._token, line) for line in reversed(lines))), None):
                    self._reply(Reply(request.number, self._answer(request)))
                    asked_at = time.monotonic()
            if collector and not collector.is_held:
                collector.watcher.poll()

    def _reply(self, reply: Reply) -> None:
        for line in framing.lines(self._token, msgspec.json.encode(reply)):
            _write(line)

    def _answer(self, request: Request) -> Answer:
        if not request.wanted.asks_agents:
            agents.ask_no_agent()
        if isinstance(request.order, messages.Find):
            self._search()
            jobs = _of_slurm_job(self._jobs, request.wanted)
            return Offers(list(map(_offer, jobs)), self._is_starting, self._why_none)
        if self._collector is None:
            watcher = Watcher(Follower({}, spared={os.getpid()}), request.wanted.stall_seconds, lambda message: None)
            watcher.judges = lambda job: False
            self._collector = Collector(watcher)
        self._samples |= isinstance(request.order, messages.Pulse)
        watcher = self._collector.watcher
        if watcher.latest is None and isinstance(request.order, messages.Pulse | messages.Look):
            self._follow(watcher, request.wanted)
        answer = self._collector.answer(request.order)
        if isinstance(answer, messages.Beat) and watcher.latest is None:
            answer.is_over = not self._is_starting
        return answer

    def _search(self) -> None:
        self._jobs = all_jobs(table := scan())
        why = None if self._jobs else why_no_job(table)
        self._is_starting = isinstance(why, NoRanksYet)
        self._why_none = why.cause if why and not why.cause.startswith("Found no") else ""
        self._searched_at = time.monotonic()

    def _follow(self, watcher: Watcher, wanted: Wanted) -> None:
        if self._searched_at < 0 or (self._samples and time.monotonic() - self._searched_at > _SEARCH_SECONDS):
            self._search()
        fitting = [job for job in _of_slurm_job(self._jobs, wanted) if wanted.mark and wanted.mark.fits(job.mark)]
        if len(fitting) > 1:
            named = [job for job in fitting if wanted.pid in _offer(job).pids]
            fitting = named or [job for job in fitting if len(foreign_pids(job)) < len(job.members)]
        if len(fitting) == 1:
            watcher.follower.add_roots([*fitting[0].own_launchers, *(member.process for member in fitting[0].members)])
            # Not its driver's other groups.
            watcher.follows = lambda job: job.ray is None or job.mark == fitting[0].mark
            watcher.add(fitting[0])


def _of_slurm_job(jobs: list[Job], wanted: Wanted) -> list[Job]:
    """Ranks that were started by ssh inside an allocation do not have Slurm's variables."""
    if wanted.slurm_job is None:
        return jobs
    marked = [job for job in jobs if job.mark.slurm_job == wanted.slurm_job]
    return marked or [job for job in jobs if job.mark.slurm_job is None]


def _offer(job: Job) -> Offer:
    pids = [job.handle, *(each.pid for each in job.own_launchers), *(member.process.pid for member in job.members)]
    pids += [job.ray.driver.pid] if job.ray and job.ray.driver else []
    return Offer(job.mark, job.program, pids, job.is_a_part)


def _write(line: bytes) -> None:
    while line:
        line = line[os.write(1, line) :]


def serve() -> None:
    with suppress(BrokenPipeError):
        RemoteCollector().serve()
