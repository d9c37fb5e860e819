"""Samples all ranks of a job at once, and makes snapshots of what was seen."""

from __future__ import annotations

import copy
import math
import os
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import takewhile

from hangdoc.collect.agent import rings
from hangdoc.collect.agent.histories import Histories
from hangdoc.collect.capture.details import add_details
from hangdoc.collect.capture.devices import add_devices
from hangdoc.collect.capture.profiler import Profiler
from hangdoc.collect.discovery import access
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.pytest_name import current_test
from hangdoc.collect.lifecycle import exited, living
from hangdoc.collect.local_waits.server_finder import Finder
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.stacks.interpreters import Interpreters
from hangdoc.collect.system import activity, agents, deadline, procfs, tcp
from hangdoc.collect.without_stacks.ras_watch import RasWatch
from hangdoc.evidence.engine import CORE
from hangdoc.evidence.lifecycle import ExitedRank
from hangdoc.evidence.snapshot import Frame, MissingRanks, MissingReason, Rank, Sample, Snapshot
from hangdoc.evidence.zero3 import Model

_NATIVE_FRAMES = 24
_SAMPLE_SECONDS = pyspy.SECONDS + 3.0
_THREADS_FOR_A_CORE = 12


class Capture:
    def __init__(
        self, job: Job, is_user_code: Callable[[Frame], bool], turns_to_an_engine: Callable[[Frame], bool]
    ) -> None:
        pyspy.executable()  # fail now, and once, if there is none
        self.job = job
        self.ras = RasWatch(job)
        self._library = SourceLibrary(is_user_code)
        finder = Finder(job, turns_to_an_engine)
        interpreters = Interpreters()
        self._readers = [RankReader(member, self._library, finder, interpreters) for member in job.members]
        self._profiler = Profiler(self._library)
        self._histories = Histories(self._library)
        self._models: dict[str, Model] = {}
        self._slow: set[int] = set()  # py-spy ran out of time on these
        self._stuck: set[int] = set()  # not even /proc answers for these
        self._departures: list[ExitedRank] = []
        self._peers: list[str] = []
        self._test: list[str | None] = []

    @property
    def readers(self) -> list[RankReader]:
        return [reader for reader in self._readers if not reader.ended]

    @property
    def _answering(self) -> list[RankReader]:
        return [reader for reader in self.readers if reader.pid not in self._stuck]

    @property
    def is_refused(self) -> bool:
        """No rank may be read, and trying again will not change that."""
        return bool(self.readers) and all(reader.is_refused for reader in self.readers)

    def living_ids(self) -> list[str]:
        return [reader.rank.id for reader in self._readers if reader.is_alive()]

    def sample(self, ids: Collection[str] | None = None) -> None:
        """Of these ranks, or of all."""
        asked = [reader for reader in self.readers if ids is None or reader.rank.id in ids]
        answers = deadline.each(
            lambda reader: self._sample_one(reader, ids is not None), asked, _SAMPLE_SECONDS, in_turn=True
        )
        for reader, answer in zip(asked, answers, strict=True):
            if answer is None:
                self._give_up_on(reader)
            elif answer[0]:
                # One that was read a moment ago gets a second try: the whole machine may have stalled.
                was_read = any(sample.threads for sample in reader.rank.samples[-1:])
                _append(reader.rank, answer[0])
                timed_out = reader.dump is None and answer[0].time < time.monotonic() - pyspy.SECONDS
                if timed_out and not was_read and not _is_overloaded():
                    self._slow.add(reader.pid)
                for thread in answer[0].threads:  # its source tells a loop that only polls from one that gets on
                    self._library.add_users_frames(reader.stacks[thread.stack], reader.pid, reader.started)

    def tick(self, seconds: float, interval: float) -> bool:
        """Adds to the ranks' profiles for so long, and at least once. Whether any rank may have moved."""
        return self._profiler.take([reader for reader in self._answering if reader.reads_stacks], seconds, interval)

    def add_profiles(self) -> None:
        for reader in self.readers:
            self._profiler.add_to(reader)

    def _sample_one(self, reader: RankReader, routine: bool) -> list[Sample | None]:
        """In a list, since None would stand for no answer."""
        if reader.pid in self._stuck:
            return [Sample(round(time.monotonic(), 3))]
        return [reader.sample(reader.pid not in self._slow, routine)]

    def _give_up_on(self, reader: RankReader) -> None:
        """Its thread may wake at any time and write to the reader, so the job goes on with a copy."""
        stand_in = copy.copy(reader)
        stand_in.dump, stand_in.stacks, stand_in.rank = None, dict(reader.stacks), copy.deepcopy(reader.rank)
        stand_in.rank.problem, stand_in.rank.remedy = access.explain(reader.pid, "timeout")
        stand_in.rank.samples.append(Sample(round(time.monotonic(), 3)))
        self._readers[self._readers.index(reader)] = stand_in
        self._stuck.add(reader.pid)

    def retry_unresponsive(self) -> bool:
        """Whether any rank will now be asked again."""
        before = len(self._slow) + len(self._stuck)
        self._slow.clear()
        if not deadline.any_still_stuck():
            self._stuck.clear()
            self._library.retry_late_files()
        return len(self._stuck) < before

    def forget(self, keep: Callable[[str, list[Sample]], list[Sample]]) -> None:
        """Thins out each rank's samples, so that a long watch does not grow."""
        for reader in self.readers:
            reader.rank.samples = keep(reader.rank.id, reader.rank.samples)
            used = {thread.stack for sample in reader.rank.samples for thread in sample.threads}
            used |= {child.stack for sample in reader.rank.samples for child in sample.sleepers}
            if waits := reader.rank.host_waits:
                used |= {thread.stack or "" for process in waits.processes for thread in process.threads}
            reader.stacks = {key: frames for key, frames in reader.stacks.items() if key in used}
            reader.rank.zero3, reader.rank.replicas, reader.rank.life = [], [], None
            reader.rank.profile = []
            reader.rank.history = reader.rank.trainer = None
        self._histories.forget()

    def snapshot(self, alive_at: float = math.inf) -> Snapshot:
        """With `alive_at`, the ranks that have ended since then are in it too, as they were last seen."""
        readers = [reader for reader in self._readers if reader.is_alive() or (reader.ended_at or 0) >= alive_at]
        for reader in readers:
            has_stacks = reader.rank.samples and reader.rank.samples[-1].threads
            reader.rank.source = "proc" if not has_stacks else "agent" if reader.by_agent else "py-spy"
        stacks = {key: frames for reader in readers for key, frames in reader.stacks.items()}
        keys = [state.model for reader in readers for state in reader.rank.zero3]
        keys += [replica.model for reader in readers for replica in reader.rank.replicas]
        models = {key: self._models[key] for key in keys}
        # The library also holds what a long watch has seen pass by.
        files = {frame.file for frames in stacks.values() for frame in frames}
        files |= {each.file for model in models.values() for own in model.methods.values() for each in own.values()}
        files |= {hook.file for reader in readers if reader.rank.trainer for hook in reader.rank.trainer.hooks}
        present = {reader.rank.rank for reader in readers}
        departed = [gone for gone in self._departures if gone.rank not in present]
        files |= {place.file for place in _places(readers, departed)}
        found = Snapshot(
            ranks=[reader.rank for reader in readers],
            world_size=self.job.world_size,
            missing=self._missing(readers),
            departures=departed,
            only_rank_asked_for=self.job.only_rank_asked_for,
            stacks=stacks,
            models=models,
            may_restart=self.job.may_restart,
            test=self._test[0] if self._test else None,
            job=self.job.mark if self.job.is_a_part else None,
            peers=self._peers,
            ray=self.job.ray.view if self.job.ray else None,
        )
        found.sources = self._library.kept(files | self._histories.add_to(found))
        self.ras.add_to(found)
        return found

    def add_details(self) -> None:
        """Models, source and values for the last sample. They pass on to later ones while a thread does not move."""
        add_details(self.readers, self._models, self._library)
        self._add_lifecycle()
        add_devices([reader for reader in self._readers if reader.pid not in self._stuck], self._departures)
        self._add_histories()
        ages = deadline.each(lambda reader: activity.output_age(reader.pid), self.readers, 0.5)
        for reader, age in zip(self.readers, ages, strict=True):
            reader.rank.output_age_seconds = age
        self._test = self._test or [deadline.within(pyspy.SECONDS, lambda: current_test(self.job))]

    def _add_histories(self) -> None:
        asked = self._answering
        # Anew, since an agent has its ring only from the first collective on.
        found = deadline.each(lambda reader: agents.find(reader.pid, anew=True), asked, _SAMPLE_SECONDS)
        for reader, session in zip(asked, found, strict=True):
            if session and (ring := rings.read(session)):
                reader.rank.history = self._histories.read(ring, reader.pid, reader.started)

    def _add_lifecycle(self) -> None:
        tables = tcp.Tables()
        self._peers = living.add_lives(self.job, self._answering, tables, self._library)
        alive = [reader for reader in self._readers if reader.is_alive()]
        dead = {rank for missing in self._missing(alive) if missing.reason == "dead" for rank in missing.ranks}
        remains = partial(exited.find, self.job, dead, self._readers, tables, self._library)
        self._departures = deadline.within(living.SECONDS, remains) or self._departures

    def add_native_frames(self, rank_id: str) -> None:
        """The one read that pauses a rank. A thread in state D would not stop, and would leave the rest frozen."""
        reader = next((reader for reader in self.readers if reader.rank.id == rank_id), None)
        if reader is None or not reader.is_alive() or reader.by_agent:
            return
        states = {id: thread.state for id, thread in procfs.thread_stats(reader.pid).items()}
        if states.get(reader.main_id) != "S" or "D" in states.values():
            return
        unwound = deadline.within(pyspy.NATIVE_SECONDS + 2, reader.unwind_main)
        native = takewhile(lambda frame: frame.module is not None, unwound.frames if unwound else [])
        names = [frame.name for frame in native]
        for thread in (thread for thread in reader.rank.samples[-1].threads if thread.main):
            thread.native = names[:_NATIVE_FRAMES]

    def _missing(self, readers: list[RankReader]) -> list[MissingRanks]:
        readers = [reader for reader in readers if not reader.rank.id.startswith(CORE)]
        present = {reader.rank.rank for reader in readers}
        ended = {reader.rank.rank for reader in self._readers if reader.ended}
        ended |= {gone.rank for gone in self._departures}
        # A process whose number is unknown may be any of the absent ranks.
        gone = ended if None in present else ended | self.job.expected_here
        by_reason: dict[MissingReason, list[int]] = {}
        if None in present and len(readers) >= (self.job.world_size or 0):
            return []
        for rank in range(self.job.world_size or 0):
            if rank not in present:
                by_reason.setdefault("dead" if rank in gone else "out-of-sight", []).append(rank)
        return [MissingRanks(ranks, reason) for reason, ranks in by_reason.items()]


def _is_overloaded() -> bool:
    """Then py-spy may have run out of time for want of a core, and is worth trying again."""
    return procfs.runnable_threads() > _THREADS_FOR_A_CORE * (os.cpu_count() or 1)


def _places(readers: list[RankReader], departed: list[ExitedRank]) -> Iterator[Frame]:
    """Those that are on no stack."""
    lives = [reader.rank.life for reader in readers if reader.rank.life]
    for error in [*(life.error for life in lives), *(gone.error for gone in departed)]:
        yield from error.traceback if error else ()
    for life in lives:
        for lingerer in life.lingerers:
            yield from lingerer.frames
    for group in (group for reader in readers for group in reader.rank.process_groups):
        for call in (*group.ended, *group.pending):
            yield from call.frames


def _append(rank: Rank, sample: Sample) -> None:
    for before in rank.samples[-1:]:
        earlier = {(thread.stack, *thread.frame_digests): thread for thread in before.threads}
        for thread in sample.threads:
            if same := earlier.get((thread.stack, *thread.frame_digests)):
                thread.locals, thread.native = same.locals, same.native
        for thread in before.threads:
            thread.locals, thread.native = {}, []
        if sample.counters != before.counters:
            rank.zero3, rank.replicas = [], []
    rank.samples.append(sample)
