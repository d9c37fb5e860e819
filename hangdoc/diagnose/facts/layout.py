"""Which ranks belong together."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from hangdoc.diagnose.facts.calls import in_a_transfer, op_of
from hangdoc.diagnose.facts.records import queue_of
from hangdoc.diagnose.frameworks import runs_a_schedule
from hangdoc.diagnose.model.ops import Ids
from hangdoc.diagnose.model.rank import RankState
from hangdoc.evidence.mesh import Axis, Membership, Mesh

UNKNOWN = "The job's ranks work in stages or groups whose layout hangdoc does not know, so healthy ranks may differ."


def mesh_of(rank: RankState) -> Mesh:
    return rank.rank.mesh or Mesh()


def pipeline_of(rank: RankState) -> Axis | None:
    return next((axis for axis in mesh_of(rank).axes if axis.of_stages), None)


def stage_of(rank: RankState) -> int | None:
    return axis.index if (axis := pipeline_of(rank)) else None


def in_a_schedule(rank: RankState) -> bool:
    return any(map(runs_a_schedule, rank.frames))


def takes_its_turn(awaited: list[RankState], everyone: list[RankState]) -> bool:
    """Whole stages are at work inside the schedule. That the others wait meanwhile is how a pipeline runs."""
    stages = set(map(stage_of, awaited))
    at_work = all(rank.state == "running" and in_a_schedule(rank) for rank in awaited)
    is_whole = None in stages or len(awaited) == sum(stage_of(rank) in stages for rank in everyone)
    return bool(awaited) and at_work and is_whole


class Layout:
    def __init__(self, ranks: list[RankState]) -> None:
        self.ranks = ranks
        self.everyone: Ids = frozenset(rank.id for rank in ranks)
        self._numbered = {rank.rank.rank: rank.id for rank in ranks}

    @cached_property
    def is_known(self) -> bool:
        return any(mesh_of(rank).axes for rank in self.ranks)

    @cached_property
    def is_divided(self) -> bool:
        """Not all its calls are of the whole job, so two ranks in different calls need not be at odds."""
        return any(rank.rank.mesh or in_a_schedule(rank) or op_of(rank).members for rank in self.ranks)

    @cached_property
    def is_unknown(self) -> bool:
        """It has one, by its groups or its transfers. Ranks that all keep one model in step are peers."""
        if self.is_known or all((team := mesh_of(rank).sharers) and team.is_the_job for rank in self.ranks):
            return False
        return self.is_divided or any(map(in_a_transfer, self.ranks))

    @cached_property
    def _members(self) -> dict[Membership, Ids]:
        found: dict[Membership, set[str]] = {}
        for rank in self.ranks:
            mesh = mesh_of(rank)
            teams = [*mesh.teams, *(axis.team for axis in mesh.axes), *(each.team for each in rank.rank.process_groups)]
            for team in (*teams, *filter(None, [mesh.sharers])):
                found.setdefault(team, set()).add(rank.id)
        return {team: frozenset(ids) for team, ids in found.items()}

    def members(self, team: Membership) -> Ids:
        """Those in sight."""
        return self._members[team]

    def in_sight(self, numbers: Iterable[int]) -> Ids:
        return frozenset(self._numbered[number] for number in numbers if number in self._numbered)

    @cached_property
    def teams_by_queue(self) -> dict[str, Membership]:
        return {queue_of(group): group.team for rank in self.ranks for group in rank.rank.process_groups}

    @cached_property
    def has_stages(self) -> bool:
        return any(pipeline_of(rank) or in_a_schedule(rank) for rank in self.ranks)

    def axis_through(self, rank: RankState, members: Ids) -> str | None:
        return next((axis.name for axis in mesh_of(rank).axes if self.members(axis.team) == members), None)

    def splits_along_an_axis(self, inside: list[RankState]) -> bool:
        """Whether one coordinate alone tells these ranks from the others."""
        ids = {rank.id for rank in inside}
        sides: dict[str, tuple[set[int], set[int]]] = {}
        for rank in self.ranks:
            for axis in mesh_of(rank).axes:
                sides.setdefault(axis.name, (set(), set()))[rank.id in ids].add(axis.index)
        return any(theirs and ours and theirs.isdisjoint(ours) for theirs, ours in sides.values())
