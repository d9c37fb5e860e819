"""Samples all ranks of a job at once, and makes snapshots of what was seen."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable

from hangdoc.collect import access, deadline, procfs, pyspy
from hangdoc.collect.details import add_details
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source import SourceLibrary
from hangdoc.evidence.snapshot import Frame, MissingRanks, MissingReason, Rank, Sample, Snapshot
from hangdoc.evidence.zero3 import Model

_NATIVE_FRAMES = 24


class Capture:
    def __init__(self, job: Job, is_user_code: Callable[[Frame], bool]) -> None:
        pyspy.executable()  # fail now, and once, if there is none
        self.job = job
        self._library = SourceLibrary(is_user_code)
        self._readers = [RankReader(member, self._library) for member in job.members]
        self._models: dict[str, Model] = {}
        self._unresponsive: set[int] = set()

    @property
    def readers(self) -> list[RankReader]:
        return [reader for reader in self._readers if not reader.ended]

    def sample(self) -> None:
        tree = procfs.family_tree()
        asked = [reader for reader in self.readers if reader.pid not in self._unresponsive]
        answers = deadline.each(lambda reader: [reader.sample(tree)], asked, pyspy.SECONDS + 1)
        for reader, answer in zip(asked, answers, strict=True):
            if answer is None:
                self._give_up_on(reader)
            elif answer[0]:
                _append(reader.rank, answer[0])
                if reader.dump is None and answer[0].time < time.monotonic() - pyspy.SECONDS:
                    self._unresponsive.add(reader.pid)

    def _give_up_on(self, reader: RankReader) -> None:
        """Its thread may wake at any time and write to the reader, so the job goes on with a copy."""
        stand_in = copy.copy(reader)
        stand_in.dump, stand_in.stacks, stand_in.rank = None, dict(reader.stacks), copy.deepcopy(reader.rank)
        stand_in.rank.problem, stand_in.rank.remedy = access.explain(reader.pid, "timeout")
        stand_in.rank.samples.append(Sample(round(time.monotonic(), 3)))
        self._readers[self._readers.index(reader)] = stand_in
        self._unresponsive.add(reader.pid)

    def retry_unresponsive(self) -> None:
        self._unresponsive.clear()

    def forget(self, keep: Callable[[str, list[Sample]], list[Sample]]) -> None:
        """Thins out each rank's samples, so that a long watch does not grow."""
        for reader in self.readers:
            reader.rank.samples = keep(reader.rank.id, reader.rank.samples)
            used = {thread.stack for sample in reader.rank.samples for thread in sample.threads}
            reader.stacks = {key: frames for key, frames in reader.stacks.items() if key in used}
            reader.rank.zero3 = []

    def snapshot(self) -> Snapshot:
        readers = [reader for reader in self.readers if reader.is_alive()]
        for reader in readers:
            reader.rank.source = "py-spy" if reader.dump else "proc"
        return Snapshot(
            ranks=[reader.rank for reader in readers],
            world_size=self.job.world_size,
            missing=self._missing(),
            only_rank_asked_for=self.job.only_rank_asked_for,
            stacks={key: frames for reader in readers for key, frames in reader.stacks.items()},
            models={state.model: self._models[state.model] for reader in readers for state in reader.rank.zero3},
            sources={file: kept for file, kept in self._library.files.items() if kept.blocks or kept.lines},
        )

    def add_details(self) -> None:
        """Models, source and values for the last sample. They pass on to later ones while a thread does not move."""
        add_details(self.readers, self._models, self._library)
        ages = deadline.each(lambda reader: procfs.output_age(reader.pid), self.readers, 0.5)
        for reader, age in zip(self.readers, ages, strict=True):
            reader.rank.output_age_seconds = age

    def add_native_frames(self, rank_id: str) -> None:
        """The one read that pauses a rank. A thread in state D would not stop, and would leave the rest frozen."""
        reader = next((reader for reader in self.readers if reader.rank.id == rank_id), None)
        if reader is None or not reader.is_alive() or procfs.any_thread_in_disk_wait(reader.pid):
            return
        now = procfs.read_stat(reader.pid)
        if now is None or now.state != "S":
            return
        dump = deadline.within(pyspy.NATIVE_SECONDS + 1, lambda: _native_or_none(reader.pid))
        names = []
        for frame in dump.main.frames if dump and dump.main else []:
            if frame.module is None:
                break
            names.append(frame.name)
        for thread in reader.rank.samples[-1].threads:
            if thread.main:
                thread.native = names[:_NATIVE_FRAMES]

    def _missing(self) -> list[MissingRanks]:
        present = {reader.rank.rank for reader in self.readers}
        ended = {reader.rank.rank for reader in self._readers if reader.ended}
        # A process whose number is unknown may be any of the absent ranks.
        gone = ended if None in present else ended | self.job.expected_here
        by_reason: dict[MissingReason, list[int]] = {}
        if None in present and len(self.readers) >= (self.job.world_size or 0):
            return []
        for rank in range(self.job.world_size or 0):
            if rank not in present:
                by_reason.setdefault("dead" if rank in gone else "out-of-sight", []).append(rank)
        return [MissingRanks(ranks, reason) for reason, ranks in by_reason.items()]


def _native_or_none(pid: int) -> pyspy.Dump | None:
    try:
        return pyspy.dump_native(pid)
    except pyspy.SpyFailed:
        return None


def _append(rank: Rank, sample: Sample) -> None:
    for before in rank.samples[-1:]:
        earlier = {(thread.stack, thread.locals_digest): thread for thread in before.threads}
        for thread in sample.threads:
            if same := earlier.get((thread.stack, thread.locals_digest)):
                thread.locals, thread.native = same.locals, same.native
        for thread in before.threads:
            thread.locals, thread.native = {}, []
        if sample.counters != before.counters:
            rank.zero3 = []
    rank.samples.append(sample)
