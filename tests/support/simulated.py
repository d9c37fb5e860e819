"""A job on a made-up clock, so that hours of watching take a moment. Its samples are constructed."""

import random
from dataclasses import dataclass, field

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.without_stacks.ras_watch import RasWatch
from hangdoc.evidence.mesh import Membership, ProcessGroup
from hangdoc.evidence.snapshot import MissingRanks, Rank, Sample, Snapshot, Thread, stack_key
from hangdoc.supervise.watch.job_watch import JobWatch
from tests.support.constructed import c10d, own

REDUCE, BARRIER = (c10d("all_reduce"), own("main", 5)), (c10d("barrier"), own("main", 9))
MINE = (own("main", 1),)


@dataclass
class At:
    frames: tuple
    count: object = 0  # stands for its variables
    works: bool = False
    state: str = "S"


def training(now, step_seconds=0.1):
    return At(REDUCE, now // step_seconds)


@dataclass
class SimulatedJob:
    """`script(rank, now)` says where each rank is, or None once it has ended. It stands in for a Capture."""

    script: object
    size: int = 3
    stall: float | None = None
    out_of_sight: bool = False
    timeout: float | None = None
    may_end: bool | None = None  # as of the last hang
    now: float = 0.0
    samples_taken: int = 0
    pauses: list = field(default_factory=list)
    told: list = field(default_factory=list)

    def __post_init__(self):
        random.seed(0)  # of the ticks' times
        self.ranks = [Rank(str(rank), rank, "node", 100 + rank) for rank in range(self.size)]
        self.stacks, self._ticked = {}, None
        self.readers = []  # of real processes
        self.ras = RasWatch(Job([], self.size))  # no rank here has a GPU, so it asks nothing
        self.watch = JobWatch(self, self.stall, self.told.append, clock=lambda: self.now)

    def watch_until(self, end):
        """The time at which it was called hung, or None."""
        while (due := max(self.watch.next_at, self.now + 0.01)) < end:
            self.now = due
            if not self.living_ids():
                break
            if self.watch.poll():
                self.may_end = self.watch.mark_reported()
                return self.now
        else:
            self.now = end
        return None

    def living_ids(self):
        self.ranks = [rank for rank in self.ranks if self.script(rank.rank, self.now + 0.1)]
        return [rank.id for rank in self.ranks]

    def sample(self, ids=None):
        self.now += 0.03
        for rank in self.ranks:
            if ids is None or rank.id in ids:
                self.samples_taken += 1
                at = self.script(rank.rank, self.now)
                self.stacks[key := stack_key(at.frames)] = list(at.frames)
                last = rank.samples[-1] if rank.samples else Sample(self.now, cpu_seconds=0.0)
                spent = last.cpu_seconds + (self.now - last.time) * at.works
                thread = Thread(key, "MainThread", True, frame_digests=[hash(at.count)] * len(at.frames))
                rank.samples.append(Sample(self.now, at.state, "futex_wait", cpu_seconds=spent, threads=[thread]))

    def tick(self, seconds, interval):
        """It sees lines, and not variables or work. Counts stand for those of the collectives."""
        self.now += seconds
        places = (self.script(rank.rank, self.now) for rank in self.ranks)
        before, self._ticked = self._ticked, [at and (at.frames, at.count) for at in places]
        return before != self._ticked

    def add_profiles(self):
        pass

    def snapshot(self):
        missing = [MissingRanks([self.size], "out-of-sight")] * self.out_of_sight
        return Snapshot(self.ranks, self.size + self.out_of_sight, missing, stacks=self.stacks)

    def forget(self, keep):
        for rank in self.ranks:
            rank.samples = keep(rank.id, rank.samples)

    def add_native_frames(self, rank_id):
        self.pauses.append(self.now)

    def add_details(self):
        for rank in self.ranks if self.timeout else ():
            is_open = self.script(rank.rank, self.now).frames in (REDUCE, BARRIER)
            rank.process_groups = [
                ProcessGroup("0", Membership.of_the_job(self.size), "gloo", self.timeout, 8 + is_open, 8)
            ]

    def retry_unresponsive(self):
        return False
