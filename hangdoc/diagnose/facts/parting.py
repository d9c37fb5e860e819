"""A root at which the ranks in the files are apart: its sides, the odd ones, and the words for that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from hangdoc.diagnose.core.divergence import outvoted
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts import clues, layout
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.describe import are, listed, verb
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.facts.pasted import at_its_call
from hangdoc.diagnose.facts.sides import Side, place, told
from hangdoc.diagnose.facts.workload import parallelism
from hangdoc.diagnose.model.ops import Op
from hangdoc.evidence.ranges import name_ranks

# One rank in four, or fewer.
_CLEAR_MAJORITY = 4


@dataclass
class Parting:
    sides: list[Side]  # the smallest first
    odd: list[str]
    clue: clues.Clue | None  # which chose them. Otherwise a head count did.
    summary: str
    evidence: list[str]
    training: list[Side]
    beside: list[Side]  # the training: in a call of their own, at a chore, or on their way out

    @property
    def has_stacks(self) -> bool:
        return all(rank.readable for side in self.sides for rank in side.ranks)

    @property
    def is_clear(self) -> bool:
        return bool(self.clue) or len(self.odd) * _CLEAR_MAJORITY <= len(ids_of(self.sides))

    def speaks_against(self, ids: list[str]) -> bool:
        return bool(self.clue) and set(self.odd).isdisjoint(ids)


def ids_of(sides: list[Side]) -> list[str]:
    return [id for side in sides for id in side.ids]


def parting_at(case: Case, root: Root) -> Parting | None:
    return _partings(case)(root) if root.sides else None


@once_per_case
def _partings(case: Case) -> Callable[[Root], Parting]:
    return cache(lambda root: _parting(case, root))


def _parting(case: Case, root: Root) -> Parting:
    numbers = {op.sequence for op, _ in root.sides if op}
    sides = sorted(
        (_side(case, op, ids, len(numbers) > 1) for op, ids in root.sides), key=lambda side: _size(case, side)
    )
    for number, side in enumerate(sides if root.at is At.CIRCLE else ()):
        side.what += f" of {'another' if number else 'one'} group"
    first, *rest = sides
    others = listed([f"{name_ranks(side.ids)} {verb(side.ids, 'is', 'are')} {side.what}" for side in rest])
    clue = clues.left_their_order(case) or clues.lacks_a_tensor(sides)
    if not clue and parallelism(case) == "zero3" and all(side.shards for side in sides):
        clue = clues.lag_in_forward(sides)
    odd = clue.ids if clue else ids_of(outvoted(sides, lambda side: range(_size(case, side))))
    counted = [f"`{name}` is {_on_each(sides, values)}." for name, values in clues.counters(sides).items()]
    evidence = [clue.why if clue else "", *counted[:2], "" if root.at is At.CIRCLE else _how_sure(case, numbers)]
    # On a GPU, a rank at any other line may wait for the same step's collective.
    beside = [
        each for each in sides if not each.trains and (each.operation or each.chore or teardown_of(case, each.ranks[0]))
    ]
    summary = f"{are(first.ids)} {first.what}, while {others}."
    return Parting(sides, odd, clue, summary, evidence, [side for side in sides if side.trains], beside)


def _size(case: Case, side: Side) -> int:
    """One stack may stand for all the ranks that are not shown."""
    return len(side.ranks) + len(case.ranks) * (case.logs.read.the_rest in side.ids)


def _side(case: Case, op: Op | None, ids: tuple[str, ...], with_number: bool) -> Side:
    ranks = [case.by_id[id] for id in ids]
    if op:
        return Side([at_its_call(rank, op) for rank in ranks], f"in {told(case, op, with_number)}", op)
    own = ranks[0].own_frame
    at = f" at {own.file.rpartition('/')[2]}{f':{own.line}' * bool(own.line)}" if own else ""
    return Side(ranks, place(case, ranks[0]) + at)


def _how_sure(case: Case, numbers: set[int | None]) -> str:
    if len(numbers) > 1:
        return "Their numbers differ, so they may be of different groups."
    if number := next(iter(numbers), None):
        return f"Each is call {number}."
    if any(map(layout.in_a_schedule, case.readable)):
        return layout.UNKNOWN
    return "On GPUs, ranks can stop in different places behind one stuck collective." * (case.on_gpus and not numbers)


def _on_each(sides: list[Side], values: list[int]) -> str:
    if len(set(values)) == 1:
        return f"{values[0]} on all of them"
    return listed([f"{value} on {name_ranks(side.ids)}" for side, value in zip(sides, values, strict=True)])
