"""A capture that leaves the ranks which it may not read to the deputies of their `run`s. Each rank may have its own."""

from __future__ import annotations

import itertools
import math
import socket
import time
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hangdoc.collect.capture import plain_job
from hangdoc.collect.capture.sampler import Capture
from hangdoc.collect.discovery import deputies
from hangdoc.collect.discovery.deputies import Deputy
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.system import deadline
from hangdoc.evidence.merge import Merger
from hangdoc.evidence.snapshot import Frame, Sample, Snapshot

_numbers = itertools.count()
_abandoned: list[int] = []


class Seen(Struct):
    snapshot: Snapshot
    refused: list[str]


class RelayedCapture(Capture):
    def __init__(
        self, job: Job, is_user_code: Callable[[Frame], bool], turns_to_an_engine: Callable[[Frame], bool]
    ) -> None:
        super().__init__(job, is_user_code, turns_to_an_engine)
        self._number = next(_numbers)
        self._shares: dict[Deputy, set[str]] = {}  # the ids of the ranks that each reads
        weakref.finalize(self, _abandoned.append, self._number)

    @property
    def _has_own_share(self) -> bool:
        return not self._shares or any(reader.reads_stacks for reader in self.readers)

    def _ask(self, order: str, *arguments: Any, result: Any = None) -> list[Any]:
        request = [self._number, *arguments]
        return deadline.each(lambda each: each.ask(order, request, result), list(self._shares), deputies.SECONDS)

    def sample(self, ids: Collection[str] | None = None) -> None:
        listed = None if ids is None else list(ids)
        self._ask("sample", listed)
        self._take_back()
        if self._has_own_share:
            super().sample(ids)
            if self._hand_over():
                self._ask("sample", listed)

    def tick(self, seconds: float, interval: float) -> bool:
        if not self._shares:
            return super().tick(seconds, interval)
        asks: list[Callable[[], Any]] = [partial(super().tick, seconds, interval)] * self._has_own_share
        asks += [partial(deputy.ask, "tick", [self._number, seconds, interval]) for deputy in self._shares]
        end = time.monotonic() + seconds
        answers = deadline.each(lambda ask: ask(), asks, seconds + deputies.SECONDS)
        time.sleep(max(0.0, end - time.monotonic()))  # a deputy that has gone answers at once
        return any(answer is not False for answer in answers)

    def add_profiles(self) -> None:
        self._ask("profiles")
        super().add_profiles()

    def _hand_over(self) -> bool:
        refused = [reader for reader in self.readers if reader.is_refused and reader.reads_stacks]
        found = deputies.of_each([reader.pid for reader in refused])
        for reader, deputy in zip(refused, found, strict=True):
            if deputy:
                self._shares.setdefault(deputy, set()).add(reader.rank.id)
                reader.reads_stacks = reader.is_refused = False
        for deputy in set(filter(None, found)):
            deputy.ask("follow", [self._number, plain_job.of(self.job), [*self._shares[deputy]], [*_abandoned]])
        return any(found)

    def _take_back(self) -> None:
        """From a deputy that has gone. Those ranks are then refused anew, and get another if there is one."""
        for deputy in [deputy for deputy in self._shares if deputy.is_gone]:
            ids = self._shares.pop(deputy)
            for reader in self.readers:
                if reader.rank.id in ids:
                    reader.reads_stacks, reader.rank.samples = True, []

    def retry_unresponsive(self) -> bool:
        return any([super().retry_unresponsive(), *self._ask("retry")])

    def forget(self, keep: Callable[[str, list[Sample]], list[Sample]]) -> None:
        if self._shares:
            ranks = self.snapshot().ranks
            self._ask("forget", {rank.id: [each.time for each in keep(rank.id, rank.samples)] for rank in ranks})
        super().forget(keep)

    def add_details(self) -> None:
        self._ask("details")
        if self._has_own_share:
            super().add_details()

    def add_native_frames(self, rank_id: str) -> None:
        if deputy := next((deputy for deputy, ids in self._shares.items() if rank_id in ids), None):
            deputy.ask("unwind", [self._number, rank_id])
        else:
            super().add_native_frames(rank_id)

    def snapshot(self, alive_at: float = math.inf) -> Snapshot:
        answers = self._ask("snapshot", alive_at if math.isfinite(alive_at) else None, result=Seen)
        parts = [(seen.snapshot, ids) for seen, ids in zip(answers, self._shares.values(), strict=True) if seen]
        refused = {id for seen in answers if seen for id in seen.refused}
        own = super().snapshot(alive_at)
        for reader in self.readers:
            if not reader.reads_stacks:
                reader.is_refused = reader.rank.id in refused
        if left := {rank.id for rank in own.ranks}.difference(*(ids for _, ids in parts)):
            parts.append((own, left))
        whole = _merged(parts) if len(parts) > 1 else parts[0][0] if parts else own
        self.ras.add_to(whole)
        return whole


def _merged(parts: list[tuple[Snapshot, set[str]]]) -> Snapshot:
    """Each part has every rank, but the stacks of these alone."""
    merger, first = Merger(), parts[0][0]
    for part, ids in parts:
        merger.add(socket.gethostname(), part, ids)
    whole = merger.whole
    by_pid = {rank.pid: rank for rank in whole.ranks}
    ranks = [replace(by_pid.get(rank.pid, rank), id=rank.id) for rank in first.ranks]
    shared = {name: getattr(whole, name) for name in ("stacks", "models", "sources", "routes", "sites", "test")}
    return replace(first, ranks=ranks, **shared)
