"""A snapshot with all that is worked out once and shared by the verdict and the signatures."""

from __future__ import annotations

from functools import cached_property

from hangdoc.diagnose.code.index import CodeIndex
from hangdoc.diagnose.code.loops import loop_count
from hangdoc.diagnose.groups import group_ranks
from hangdoc.diagnose.result import Group
from hangdoc.diagnose.state import RankState, rank_state
from hangdoc.diagnose.zero3.generation import UnsyncedGeneration, find_unsynced_generation
from hangdoc.diagnose.zero3.parting import Parting, find_parting
from hangdoc.evidence.snapshot import Snapshot

# So long, and over so many samples, must a rank be in one place before anything is concluded from that place.
SETTLED_SECONDS = 2.0
SETTLED_SAMPLES = 3


class Case:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.code = CodeIndex(snapshot.sources)
        # One rank is unwound for each stack, and stands for all that share it.
        threads = (thread for rank in snapshot.ranks for sample in rank.samples[-1:] for thread in sample.threads)
        native = {thread.stack: thread.native for thread in threads if thread.native}
        self.ranks = [rank_state(snapshot, self.code, rank, native) for rank in snapshot.ranks]
        self.readable = [rank for rank in self.ranks if rank.readable]

    @cached_property
    def groups(self) -> list[Group]:
        return group_ranks(self.ranks, self.code)

    @staticmethod
    def is_settled(rank: RankState) -> bool:
        return rank.still_seconds >= SETTLED_SECONDS and rank.still_samples >= SETTLED_SAMPLES

    @cached_property
    def settled(self) -> bool:
        return bool(self.readable) and all(map(self.is_settled, self.readable))

    @cached_property
    def suspended(self) -> bool:
        return all(rank.state == "stopped" for rank in self.ranks)

    @cached_property
    def all_wait(self) -> bool:
        """No rank in sight does anything that could release the others."""
        return self.settled and all(rank.waits for rank in self.readable)

    @cached_property
    def sees_everything(self) -> bool:
        hidden = any(missing.reason == "out-of-sight" for missing in self.snapshot.missing)
        return not hidden and len(self.readable) == len(self.ranks)

    @cached_property
    def all_asleep_in_collectives(self) -> bool:
        """Asleep rules out a transfer in progress. A GPU rank's stack need not show the collective that is stuck."""
        blocked = (rank.state == "collective" and rank.asleep and not rank.rank.uses_cuda for rank in self.ranks)
        return self.sees_everything and all(blocked)

    @cached_property
    def dead(self) -> list[int]:
        return [rank for missing in self.snapshot.missing if missing.reason == "dead" for rank in missing.ranks]

    @cached_property
    def generation(self) -> UnsyncedGeneration | None:
        return find_unsynced_generation(self.readable, self.code) if self.all_wait else None

    @cached_property
    def parting(self) -> Parting | None:
        return find_parting(self.snapshot, self.readable, self.all_asleep_in_collectives) if self.all_wait else None

    def steps_of(self, rank: RankState) -> int | None:
        """An engine that only generates or evaluates counts no steps, so the user's own loop has to."""
        counters = rank.last.counters if rank.last else {}
        if counters.get("steps") or counters.get("micro_steps") or (counters and rank.phase in ("backward", "step")):
            return counters.get("steps")
        counted = loop_count(rank.user_frames, self.code)
        return counters.get("steps") if counted is None else counted

    @cached_property
    def step(self) -> int | None:
        """The number of steps that the job has completed: those of its slowest rank."""
        return min((step for rank in self.readable if (step := self.steps_of(rank)) is not None), default=None)
