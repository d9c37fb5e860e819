"""A snapshot with all that is worked out once and shared by the verdict and the signatures."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property, wraps
from typing import TypeVar, cast

from hangdoc.diagnose.core.divergence import by_key, split
from hangdoc.diagnose.facts import engines, pasted
from hangdoc.diagnose.facts.activity import mark_those_behind_their_device, rank_state
from hangdoc.diagnose.facts.layout import Layout, mesh_of, stage_of
from hangdoc.diagnose.facts.logs import Logs
from hangdoc.diagnose.facts.places import with_places
from hangdoc.diagnose.facts.stack_groups import group_ranks
from hangdoc.diagnose.facts.zero3.divergence import Zero3Divergence, find_zero3_divergence
from hangdoc.diagnose.facts.zero3.generation import UnsyncedGeneration, find_unsynced_generation
from hangdoc.diagnose.frameworks import runs_a_trainer
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Group
from hangdoc.diagnose.source.call_path import CallPath
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.diagnose.source.loops import loop_count
from hangdoc.diagnose.source.rank_tests import RankTests
from hangdoc.diagnose.source.syncs import Syncs, parallelism
from hangdoc.evidence.snapshot import Snapshot

# So long, and over so many samples, must a rank be in one place before anything is concluded from that place.
SETTLED_SECONDS = 2.0
SETTLED_SAMPLES = 3

_Result = TypeVar("_Result")


class Case:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.code = CodeIndex(snapshot.sources)
        # One rank is unwound for each stack, and stands for all that share it.
        threads = (thread for rank in snapshot.ranks for sample in rank.samples[-1:] for thread in sample.threads)
        unwound = {thread.stack: thread for thread in threads if thread.native or thread.awaits}
        placed = with_places(snapshot.ranks, snapshot.world_size)
        self.ranks = engines.taking_part([rank_state(snapshot, self.code, rank, unwound) for rank in placed])
        self.logs = Logs(snapshot.outside.files if snapshot.outside else None)
        if self.is_of_files:
            pasted.add_states(self.ranks, self.logs, snapshot, self.code)
            self.ranks = engines.without_its_clients(self.ranks)
        else:
            mark_those_behind_their_device(self.ranks)
        self.readable = [rank for rank in self.ranks if rank.readable]
        self._call_paths: dict[str, CallPath] = {}
        self._worked_out: dict[object, object] = {}

    @property
    def whole(self) -> Case:
        return self

    @property
    def as_it_rests(self) -> Case:
        """A framework's own state is that of now, also where the ranks are seen at their calls."""
        return self

    @cached_property
    def by_id(self) -> dict[str, RankState]:
        return {rank.id: rank for rank in self.ranks}

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.ranks)

    @cached_property
    def stages(self) -> list[Case]:
        """Of a pipeline. Any other job has one."""
        return self._parts(stage_of)

    @cached_property
    def sharing_a_model(self) -> list[Case]:
        """Only ranks that exchange a model's weights or gradients must take one path through it."""
        return self._parts(lambda rank: (stage_of(rank), mesh_of(rank).sharers))

    def _parts(self, by: Callable[[RankState], Hashable]) -> list[Case]:
        parts = split(self.readable, by)
        return [Peers(self, ranks) for ranks in parts] if parts[1:] else [self]

    def call_path(self, rank: RankState) -> CallPath:
        if rank.id not in self._call_paths:
            self._call_paths[rank.id] = CallPath(rank, self.code)
        return self._call_paths[rank.id]

    @cached_property
    def rank_tests(self) -> RankTests:
        return RankTests(list(map(self.call_path, self.readable)), self.code, self.by_host)

    @cached_property
    def syncs(self) -> Syncs:
        return Syncs(self.code, parallelism(self.readable))

    @cached_property
    def one_of_each_group(self) -> list[RankState]:
        """Smallest group first."""
        return [self.by_id[group.ids[0]] for group in reversed(self.groups)]

    @property
    def is_of_files(self) -> bool:
        return bool(self.snapshot.outside and self.snapshot.outside.files)

    @property
    def has_ended(self) -> bool:
        return self.snapshot.exit_status is not None

    @cached_property
    def is_an_engine(self) -> bool:
        return any(map(engines.is_a_worker, self.ranks))

    @cached_property
    def is_an_idle_engine(self) -> bool:
        return self.is_an_engine and not self.dead and all(rank.state == "idle" for rank in self.ranks)

    @cached_property
    def on_gpus(self) -> bool:
        return any(rank.rank.uses_cuda for rank in self.ranks)

    @cached_property
    def runs_ahead(self) -> bool:
        return any(rank.runs_ahead for rank in self.ranks)

    @cached_property
    def groups(self) -> list[Group]:
        return group_ranks(self.ranks, self.code)

    @staticmethod
    def is_settled(rank: RankState) -> bool:
        if rank.rank.source == "file":  # people dump a job that has stood still, and that is taken on their word
            return rank.last is not None
        return rank.still_seconds >= SETTLED_SECONDS and rank.still_samples >= SETTLED_SAMPLES

    @cached_property
    def settled(self) -> bool:
        return bool(self.readable) and all(map(self.is_settled, self.readable))

    @cached_property
    def quiet_seconds(self) -> float:
        """For how long no rank has made progress of any kind."""
        return min((rank.quiet_seconds for rank in self.ranks), default=0.0)

    @cached_property
    def waiting(self) -> list[RankState]:
        return [rank for rank in self.readable if rank.waits and self.is_settled(rank)]

    @cached_property
    def awaited(self) -> list[RankState]:
        """Those that wait for no other rank, and so hold the rest up."""
        return [rank for rank in self.ranks if not rank.waits]

    @cached_property
    def in_one_collective(self) -> bool:
        """All in sight wait, and nothing tells their calls apart."""
        return self.all_wait and len(self.groups) == 1 and len(set(map(self.steps_of, self.readable))) == 1

    @cached_property
    def suspended(self) -> bool:
        return all(rank.state == "stopped" for rank in self.ranks)

    @cached_property
    def all_wait(self) -> bool:
        """No rank in sight does anything that could release the others."""
        return self.settled and all(rank.waits for rank in self.readable)

    @cached_property
    def sees_everything(self) -> bool:
        if self.is_of_files:
            return self.snapshot.world_size == len(self.readable)
        return not self.unseen and len(self.readable) == len(self.ranks)

    @cached_property
    def unseen(self) -> list[int]:
        return [rank for each in self.snapshot.missing if each.reason == "out-of-sight" for rank in each.ranks]

    @cached_property
    def by_host(self) -> dict[str, list[int]]:
        """The living ranks of each, in order, those in crowds too."""
        placed = [(rank.rank, rank.host or "") for rank in self.snapshot.ranks if rank.rank is not None]
        placed += (pair for crowd in self.snapshot.crowds for pair in zip(crowd.ranks, crowd.hosts, strict=True))
        return by_key((host, number) for number, host in sorted(placed))

    @cached_property
    def by_process(self) -> dict[tuple[str | None, int | None], RankState]:
        """By host and PID."""
        return {(rank.rank.host, rank.rank.pid): rank for rank in self.ranks}

    @cached_property
    def all_at_their_ops(self) -> bool:
        """Each is seen in the very op that holds it up. Asleep rules out a transfer in progress."""
        blocked = (rank.state == "collective" and rank.asleep and not rank.runs_ahead for rank in self.ranks)
        return self.sees_everything and all(blocked) and not any(rank.busy for rank in self.ranks)

    @cached_property
    def dead(self) -> list[int]:
        return [rank for missing in self.snapshot.missing if missing.reason == "dead" for rank in missing.ranks]

    @cached_property
    def generation(self) -> UnsyncedGeneration | None:
        return find_unsynced_generation(self.readable, self.code) if self.all_wait else None

    @cached_property
    def zero3_divergence(self) -> Zero3Divergence | None:
        return find_zero3_divergence(self.snapshot, self.readable, self.all_at_their_ops) if self.all_wait else None

    def steps_of(self, rank: RankState) -> int | None:
        """An engine that only generates or evaluates counts no steps, so the user's own loop has to."""
        counters = rank.last.counters if rank.last else {}
        if counters.get("steps") or counters.get("micro_steps") or (counters and rank.phase in ("backward", "step")):
            return counters.get("steps")
        if rank.rank.trainer:
            return rank.rank.trainer.steps
        counted = None if any(map(runs_a_trainer, rank.frames)) else loop_count(rank.user_frames, self.code)
        return counters.get("steps") if counted is None else counted

    @cached_property
    def step(self) -> int | None:
        """The number of steps that the job has completed: those of its slowest rank."""
        return min((step for rank in self.readable if (step := self.steps_of(rank)) is not None), default=None)


class Peers(Case):
    """Some ranks of a job, to be compared with each other alone."""

    def __init__(self, whole: Case, ranks: list[RankState]) -> None:
        self._whole = whole
        self.snapshot, self.code, self._call_paths = whole.snapshot, whole.code, whole._call_paths
        self.logs = whole.logs
        self.ranks = self.readable = ranks
        self._worked_out = {}
        self.layout, self.rank_tests = whole.layout, whole.rank_tests
        self.by_host, self.sees_everything = whole.by_host, whole.sees_everything

    @property
    def whole(self) -> Case:
        return self._whole

    @cached_property
    def as_it_rests(self) -> Case:
        resting = self._whole.as_it_rests
        return self if resting is self._whole else Peers(resting, [resting.by_id[rank.id] for rank in self.ranks])


class Rewound(Case):
    """The job with its ranks as they were at earlier calls."""

    def __init__(self, resting: Case, ranks: list[RankState]) -> None:
        self._resting = resting
        self.snapshot, self.code, self.syncs, self.logs = resting.snapshot, resting.code, resting.syncs, resting.logs
        self.ranks, self.readable = ranks, [rank for rank in ranks if rank.readable]
        self._call_paths, self._worked_out = {}, {}

    @property
    def as_it_rests(self) -> Case:
        return self._resting


def once_per_case(work_out: Callable[[Case], _Result]) -> Callable[[Case], _Result]:
    """As `cached_property`, for what several signatures share from a module that itself imports this one."""

    @wraps(work_out)
    def remembered(case: Case) -> _Result:
        if work_out not in case._worked_out:
            case._worked_out[work_out] = work_out(case)
        return cast(_Result, case._worked_out[work_out])

    return remembered
