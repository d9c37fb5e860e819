"""Who waits for whom, across process groups."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hangdoc.diagnose import meaning, waits
from hangdoc.diagnose.calls import WORLD, Call, call_of
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.meaning.roles import OF_A_SHARDED_MODEL
from hangdoc.diagnose.meaning.training import FUNCTIONAL_COLLECTIVES
from hangdoc.diagnose.mesh.layout import Ids, Layout, in_a_schedule, in_a_transfer, mesh_of, pipeline_of, stage_of
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.mesh import Team


@dataclass(frozen=True)
class Wait:
    on: Ids  # the ranks that have not come
    may_end: bool = False  # all that it needs may be there, and just slow
    certain: bool = True  # it needs each of `on`. Otherwise it needs some of them.
    axis: str | None = None
    likely: Ids = frozenset()  # of `on`, where it is not certain: those in its smaller groups, or the stages next to it


class WaitGraph:
    def __init__(self, layout: Layout, waiting: list[RankState]) -> None:
        self._layout = layout
        self.ranks = {rank.id: rank for rank in layout.ranks}
        self._numbered = {rank.rank.rank: rank.id for rank in layout.ranks}
        self._transferring = {rank.id for rank in waiting if in_a_transfer(rank)}
        self._calls = {rank.id: call_of(rank) for rank in waiting}
        self._groups = {rank.id: self._possible_groups(rank) for rank in waiting if not in_a_transfer(rank)}
        self._absent: dict[tuple[Ids, Call, bool], Ids] = {}
        self.waits = {rank.id: self._transfer(rank) if in_a_transfer(rank) else self._call(rank) for rank in waiting}

    def _in_sight(self, numbers: Iterable[int]) -> Ids:
        return frozenset(self._numbered[number] for number in numbers if number in self._numbered)

    def _possible_groups(self, rank: RankState) -> list[Ids]:
        call = self._calls[rank.id]
        if call.members:
            return [self._in_sight(call.members)]
        if call.group == WORLD:
            return [self._layout.everyone]
        if sharers := _awaited_sharers(rank):
            return [self._layout.members(sharers)]
        # Without its list of groups, the call may be of itself and any other rank.
        unlisted = [] if rank.rank.mesh or not self._layout.is_divided else [frozenset([rank.id])]
        return [*map(self._layout.members, mesh_of(rank).teams), self._layout.everyone, *unlisted]

    def _call(self, rank: RankState) -> Wait:
        call, groups = self._calls[rank.id], self._groups[rank.id]
        absent = [self._absent_from(group, call, _is_of_a_dtensor(rank)) for group in groups]
        if len(groups) == 1 and rank.state != "device":
            return Wait(absent[0], not absent[0], axis=self._layout.axis_through(rank, groups[0]))
        smaller = (ids for ids, group in zip(absent, groups, strict=True) if group != self._layout.everyone)
        may_end = rank.state == "device" or not all(absent)
        return Wait(max(absent, key=len), may_end, certain=False, likely=frozenset().union(*smaller))

    def _absent_from(self, group: Ids, call: Call, of_a_dtensor: bool) -> Ids:
        if (key := (group, call, of_a_dtensor)) not in self._absent:
            alike = (id for id in group if group in self._groups.get(id, ()) and not call.differences(self._calls[id]))
            there = (id for id in alike if _is_of_a_dtensor(self.ranks[id]) == of_a_dtensor)
            # A GPU rank may have queued the call long before the place where it rests.
            queued = (id for id in group if id in self._calls and self.ranks[id].rank.uses_cuda)
            self._absent[key] = group.difference(there, queued)
        return self._absent[key]

    def _transfer(self, rank: RankState) -> Wait:
        pipeline, peer = pipeline_of(rank), waits.peer(rank)
        stages = self._layout.members(pipeline.team) if pipeline else frozenset()
        if peer is not None:
            possible, all_in_sight = self._in_sight([peer]), peer in self._numbered
        elif pipeline and in_a_schedule(rank):
            possible, all_in_sight = stages - {rank.id}, len(stages) == pipeline.team.size
        else:
            members = self._calls[rank.id].members
            possible, all_in_sight = (self._in_sight(members) if members else self._layout.everyone) - {rank.id}, True
        may_end = rank.rank.uses_cuda or not all_in_sight or any(self._may_answer(id, rank) for id in possible)
        axis = pipeline.name if pipeline and possible <= stages else None
        certain = len(possible) == 1 and all_in_sight
        if certain:
            return Wait(frozenset() if self._may_answer(min(possible), rank) else possible, may_end, axis=axis)
        # A stage's request does not name its peer. That is a stage next to it, but for skips and loops.
        beside = (pipeline.index - 1, pipeline.index + 1) if pipeline and axis else ()
        likely = frozenset(id for id in possible if stage_of(self.ranks[id]) in beside) if beside else frozenset()
        return Wait(possible, may_end, False, axis, likely)

    def _may_answer(self, id: str, rank: RankState) -> bool:
        if id not in self._transferring:
            # A request that the user's code waits for may be a transfer too.
            return id in self._calls and self.ranks[id].state == "collective" and _awaits_a_request(self.ranks[id])
        other = self.ranks[id]
        ways, tags = (waits.direction(rank), waits.direction(other)), (self._calls[rank.id].tag, self._calls[id].tag)
        same_way = ways[0] is not None and ways[0] == ways[1]
        return not same_way and waits.peer(other) in (None, rank.rank.rank) and (None in tags or tags[0] == tags[1])

    def group_of(self, rank: RankState) -> Ids | None:
        """Of the collective that it is in, where that is known."""
        groups = self._groups.get(rank.id, [])
        return groups[0] if len(groups) == 1 else None

    @cached_property
    def deadlocked(self) -> bool:
        """Every rank in sight waits, and none has what it waits for."""
        return len(self.waits) == len(self.ranks) and not any(wait.may_end for wait in self.waits.values())

    def layers(self, awaited: Iterable[str]) -> Iterator[dict[str, Ids]]:
        """The ranks that wait for these, then those that wait for them, and so on: each with whom it waits for."""
        reached = frozenset(awaited)
        left = {id: wait for id, wait in self.waits.items() if id not in reached}
        while layer := {
            id: on for id, wait in left.items() if (on := (wait.on if wait.certain else wait.likely) & reached)
        }:
            yield layer
            reached = frozenset(layer)
            left = {id: wait for id, wait in left.items() if id not in layer}

    @cached_property
    def knots(self) -> list[list[RankState]]:
        """Sets of ranks that wait for each other, and for no other such set. All else is their consequence."""
        edges = {
            id: wait.on for id, wait in self.waits.items() if self.deadlocked or (wait.certain and not wait.may_end)
        }
        while ends := {id for id, on in edges.items() if edges.keys().isdisjoint(on)}:
            edges = {id: on for id, on in edges.items() if id not in ends}
        found = []
        while edges:
            ahead, behind = {next(iter(edges))}, set[str]()
            while beyond := ahead - behind:
                ahead, behind = _ahead(edges, min(beyond)), _behind(edges, min(beyond))
            found.append([rank for id, rank in self.ranks.items() if id in ahead])
            edges = {id: on for id, on in edges.items() if id not in behind}
        return found


def _awaited_sharers(rank: RankState) -> Team | None:
    in_ddp = _rests_in_backward(rank) and any(replica.kind == "ddp" for replica in rank.rank.replicas)
    return mesh_of(rank).sharers if rank.state != "device" and (in_ddp or rank.roles & OF_A_SHARDED_MODEL) else None


def possible_teams(rank: RankState) -> list[Team]:
    """Of a collective that does not name its group. It may also be of the whole job."""
    return [sharers] if (sharers := _awaited_sharers(rank)) else mesh_of(rank).teams


def _ahead(edges: dict[str, Ids], start: str) -> set[str]:
    found, last = {start}, {start}
    while last := {id for on in {edges[id] for id in last} for id in on if id in edges} - found:
        found |= last
    return found


def _behind(edges: dict[str, Ids], end: str) -> set[str]:
    found, last = {end}, {end}
    while last := {id for id, on in edges.items() if id not in found and not on.isdisjoint(last)}:
        found |= last
    return found


def _rests_in_backward(rank: RankState) -> bool:
    return meaning.role(meaning.innermost(rank.frames)) is Role.AUTOGRAD


def _is_of_a_dtensor(rank: RankState) -> bool:
    """Such a collective shows neither its kind nor its group. But the ranks of a mesh all make it in this way."""
    return meaning.innermost(rank.frames).short_file.endswith(FUNCTIONAL_COLLECTIVES)


def _awaits_a_request(rank: RankState) -> bool:
    return rank.operation is None and meaning.is_user_code(meaning.innermost(rank.frames))


def may_wait_in_backward(rank: RankState) -> bool:
    """DDP does, where only native frames would show the collective."""
    return rank.state == "blocked" and _rests_in_backward(rank)
