"""Who waits for whom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from hangdoc.diagnose.core import match
from hangdoc.diagnose.model.ops import Basis, Ids, Members, Op, RankFacts


@dataclass(frozen=True)
class Wait:
    op: Op
    on: Ids  # the ranks that have not come to its op
    may_end: bool = False  # all that it needs may be there, and just slow
    certain: bool = True  # it needs each of `on`. Otherwise it needs some of them.
    among: Members | None = None  # where its group is known
    likely: Ids = frozenset()  # of `on`, where it is not certain
    assumed: Ids = frozenset()  # of `on`: they have issued the op, behind one that may not hold it up
    passed: Ids = frozenset()  # the members that have completed it
    on_the_gone: bool = False


class _Place(Enum):
    """Of a member, towards another rank's op."""

    ABSENT = auto()  # it has not issued it, or has to finish another first
    MAYBE_BEHIND = auto()
    THERE = auto()
    PAST = auto()


class WaitGraph:
    def __init__(self, ranks: Iterable[RankFacts]) -> None:
        self.ranks = {rank.id: rank for rank in ranks}
        self.left = frozenset(id for id, rank in self.ranks.items() if _takes_no_further_part(rank))
        self._known: dict[tuple[Op, Members], Wait] = {}
        self.waits = {id: self._wait(rank) for id, rank in self.ranks.items() if rank.needs}

    @cached_property
    def mismatches(self) -> dict[str | None, match.Mismatch]:
        """By queue, the first number under which ops differ and one of them is still open."""
        made = ((id, op) for id, rank in self.ranks.items() for op in (*rank.ended, *rank.ops))
        still_open = {(op.queue, op.sequence) for rank in self.ranks.values() for op in rank.ops if not op.is_transfer}
        found = [each for each in match.mismatches(made) if (each.first.queue, each.first.sequence) in still_open]
        return {each.first.queue: each for each in reversed(found)}

    def _wait(self, rank: RankFacts) -> Wait:
        each = [
            self._in_a_transfer(rank, op, among[0]) if op.is_transfer else self._in_one_of(rank, op, among)
            for op, among in rank.needs
        ]
        unmet = next((wait for wait in each if not wait.may_end), each[0])
        # Nothing shows which parts of a batch of transfers are done, so a peer that has gone on may have done its.
        is_partly_met = rank.needs[0][0].is_transfer and any(wait.may_end for wait in each)
        return replace(unmet, assumed=unmet.on) if is_partly_met else unmet

    def _in_one_of(self, rank: RankFacts, op: Op, groups: list[Members]) -> Wait:
        each = [self._in_a_collective(op, members) for members in groups]
        if len(each) == 1 and not rank.may_end:
            return each[0]
        return Wait(
            op,
            max((wait.on for wait in each), key=len),
            rank.may_end or any(wait.may_end for wait in each),
            certain=False,
            among=groups[0] if len(groups) == 1 else None,
            likely=frozenset[str]().union(*(wait.likely for wait in each)),
            on_the_gone=all(wait.on_the_gone for wait in each),
        )

    def _in_a_collective(self, op: Op, members: Members) -> Wait:
        if (op, members) not in self._known:
            found: dict[_Place, set[str]] = defaultdict(set)
            for id in members.in_sight:
                found[_place_of(self.ranks[id], op, members)].add(id)
            absent = found[_Place.ABSENT] | self._at_odds_with(op)
            on = frozenset(absent | found[_Place.MAYBE_BEHIND])
            likely = on if members.likely is None else on & members.likely
            gone = members.has_lost_one or not self.left.isdisjoint(absent)
            self._known[op, members] = Wait(
                op, on, not on, True, members, likely, on - absent, frozenset(found[_Place.PAST] - on), gone
            )
        return self._known[op, members]

    def _at_odds_with(self, op: Op) -> set[str]:
        """Where only a later op of the queue is known to differ, none of the members gets past that either."""
        if op.sequence is None or (found := self.mismatches.get(op.queue)) is None:
            return set()
        if found.first.sequence == op.sequence and op.operation:
            return {id for other, ids in found.sides if match.differences(op, other) for id in ids}
        return {id for _, ids in found.sides for id in ids} if op.sequence <= (found.first.sequence or 0) else set()

    def _in_a_transfer(self, rank: RankFacts, op: Op, peers: Members) -> Wait:
        answers = {id: _answer_of(self.ranks[id], op, rank.number) for id in peers.in_sight}
        there = {id for id, place in answers.items() if place is _Place.THERE}
        assumed = frozenset(id for id, place in answers.items() if place is _Place.MAYBE_BEHIND)
        may_end = rank.may_end or peers.has_unseen or bool(there)
        if len(peers.in_sight) == 1 and not peers.has_unseen:
            on = peers.in_sight - there
            return Wait(op, on, may_end, True, peers, assumed=assumed, on_the_gone=not self.left.isdisjoint(on))
        return Wait(
            op,
            peers.in_sight,
            may_end,
            False,
            peers,
            peers.likely or frozenset(),
            assumed,
            on_the_gone=peers.has_lost_one,
        )

    @cached_property
    def awaited(self) -> Ids:
        """Those at the ends of the waits."""
        return frozenset[str]().union(*{wait.on for wait in self.waits.values()}).difference(self.waits)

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
    def knots(self) -> list[list[str]]:
        """Sets of ranks that wait for each other, and for no other such set. All else is their consequence."""
        return self._knots(self.waits)

    @cached_property
    def deadlocks(self) -> list[list[str]]:
        """The knots that observed waits alone make."""
        sure = {
            wait: replace(wait, on=wait.on - wait.assumed, may_end=wait.may_end or wait.on == wait.assumed)
            for wait in set(self.waits.values())
        }
        return self._knots({id: sure[wait] for id, wait in self._observed.items()})

    @cached_property
    def abandoned(self) -> list[str]:
        """The ranks that are seen to wait for one that has ended or left."""
        return [id for id, wait in self._observed.items() if wait.on_the_gone]

    @property
    def _observed(self) -> dict[str, Wait]:
        return {id: wait for id, wait in self.waits.items() if self.ranks[id].basis is Basis.OBSERVED}

    def _knots(self, waits: dict[str, Wait]) -> list[list[str]]:
        # A wait for some of several ranks cannot end only if none of them can go on.
        none_can = len(waits) == len(self.ranks) and not any(wait.may_end for wait in waits.values())
        edges = {id: wait.on for id, wait in waits.items() if none_can or (wait.certain and not wait.may_end)}
        while ends := {id for id, on in edges.items() if edges.keys().isdisjoint(on)}:
            edges = {id: on for id, on in edges.items() if id not in ends}
        found = []
        while edges:
            ahead, behind = {next(iter(edges))}, set[str]()
            while beyond := ahead - behind:
                ahead, behind = _ahead(edges, min(beyond)), _behind(edges, min(beyond))
            found.append([id for id in self.ranks if id in ahead])
            edges = {id: on for id, on in edges.items() if id not in behind}
        return found


def _takes_no_further_part(rank: RankFacts) -> bool:
    """The device of a rank on its way out still works through what was issued."""
    return rank.has_left and not rank.needs and not any(op.on_device for op in rank.ops)


def _place_of(member: RankFacts, op: Op, members: Members) -> _Place:
    count, unnumbered = member.counts.get(op.queue or ""), member.ops
    if count and op.sequence is not None:
        if count.completed >= op.sequence:
            return _Place.PAST
        if count.issued >= op.sequence:
            return _in_the_queue(member, op)
        unnumbered = [each for each in member.ops if each.sequence is None]
    elsewhere = [own for own, groups in member.needs if all(each.in_sight != members.in_sight for each in groups)]
    may_be_it = any(match.may_be_one(op, each) for each in unnumbered if each not in elsewhere)
    return _Place.THERE if may_be_it or member.may_have_issued_any else _Place.ABSENT


def _in_the_queue(member: RankFacts, op: Op) -> _Place:
    """Issued is not reached: a device takes its ops in order."""
    awaited = [own for own, _ in member.needs if own.on_device]
    earlier = member.ops[: member.ops.index(awaited[0])] if awaited else []
    if not (op.on_device and awaited) or any(each.key == op.key for each in (*earlier, *awaited)):
        return _Place.THERE
    in_one_queue = any((own.queue, own.is_transfer) == (op.queue, op.is_transfer) for own in awaited)
    return _Place.ABSENT if in_one_queue or member.held_up is None or op.key in member.held_up else _Place.MAYBE_BEHIND


def _answer_of(peer: RankFacts, transfer: Op, asker: int | None) -> _Place:
    answer = next((op for op in peer.ops if match.may_answer(op, transfer, asker)), None)
    return _in_the_queue(peer, answer) if answer else _Place.ABSENT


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
