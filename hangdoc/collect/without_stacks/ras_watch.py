"""Asks NCCL's RAS service in the background, beside a look at a job whose stacks can be read."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.without_stacks import ras
from hangdoc.evidence.outside import Communicator, Outside, RasGap
from hangdoc.evidence.snapshot import Snapshot

# RAS answers within milliseconds, unless it waits for a silent rank.
_PATIENCE_SECONDS = 0.4


@dataclass
class _Query:
    asked_at: float
    answered: threading.Event
    answer: list[Communicator] | RasGap = "silent"


class RasWatch:
    def __init__(self, job: Job) -> None:
        self.is_wanted = True  # not where another host asks: each answer is of the whole job
        self._job = job
        self._queries: list[_Query] = []  # the last two

    def ask(self, snapshot: Snapshot) -> None:
        """Of a job on GPUs, unless it was asked just now, or two queries are still unanswered."""
        now = time.monotonic()
        if not self.is_wanted or not any(rank.uses_cuda for rank in snapshot.ranks):
            return
        is_early = any(now < query.asked_at + ras.APART_SECONDS for query in self._queries)
        if is_early or not all(query.answered.is_set() for query in self._queries[:-1]):
            return
        self._queries = [*self._queries[-1:], query := _Query(now, threading.Event())]
        threading.Thread(target=self._answer, args=(query,), daemon=True).start()

    def _answer(self, query: _Query) -> None:
        try:
            query.answer = ras.ask(self._job)
        finally:
            query.answered.set()

    def finish(self, snapshot: Snapshot) -> None:
        """Waits a moment for the last answer, or for a second query that is almost due."""
        for query in self._queries[-1:]:
            if (due_in := query.asked_at + ras.APART_SECONDS - time.monotonic()) < _PATIENCE_SECONDS:
                time.sleep(max(due_in, 0.0))
                self.ask(snapshot)
        for query in self._queries[-1:]:
            query.answered.wait(query.asked_at + _PATIENCE_SECONDS - time.monotonic())

    def add_to(self, snapshot: Snapshot) -> None:
        """Those that were given in the time of its samples. A watch keeps the first sample of the present rest."""
        began = min((sample.time for rank in snapshot.ranks for sample in rank.samples[:1]), default=time.monotonic())
        given = [query.answer for query in self._queries if query.asked_at >= began]
        if given and any(rank.source != "proc" for rank in snapshot.ranks):
            answers = [answer for answer in given if isinstance(answer, list)]
            gaps = [] if answers else [answer for answer in given if not isinstance(answer, list)]
            snapshot.outside = Outside(ras=answers, ras_gap=next(iter(gaps), None))
