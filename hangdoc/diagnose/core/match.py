"""Whether ops pair up. What is not known of an op matches anything."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations

from hangdoc.diagnose.core.divergence import outvoted, sides_of, split
from hangdoc.diagnose.model.ops import Op

COMPARED = ("operation", "group", "elements", "dtype", "root")
Side = tuple[Op, list[str]]


def differences(one: Op, other: Op, by_name: bool = False) -> list[str]:
    """`by_name` also tells apart what a backend pairs although the user never meant it to: a barrier and a sum."""
    pairs = {name: (getattr(one, name), getattr(other, name)) for name in COMPARED}
    found = [name for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]]
    is_paired = not by_name and (one.runs_as or one.operation) == (other.runs_as or other.operation)
    return found[1:] if is_paired and found[:1] == ["operation"] else found


def all_differences(ops: Iterable[Op], by_name: bool = False) -> list[str]:
    found = {name for pair in combinations(set(ops), 2) for name in differences(*pair, by_name)}
    return [name for name in COMPARED if name in found]


def may_be_one(one: Op, other: Op) -> bool:
    """Of two collectives whose numbers are not both known."""
    alike = one.is_functional == other.is_functional or bool(one.queue or other.queue)
    return alike and not other.is_transfer and not differences(one, other)


def may_answer(other: Op, transfer: Op, asker: int | None) -> bool:
    """`asker` is the rank that waits in `transfer`."""
    same_way = transfer.operation is not None and transfer.operation == other.operation
    same_tag = None in (transfer.tag, other.tag) or transfer.tag == other.tag
    return (other.is_transfer or other.may_be_a_transfer) and not same_way and other.peer in (None, asker) and same_tag


@dataclass
class Mismatch:
    """The ops that a queue's members made under one number."""

    sides: list[Side]  # the largest first

    @property
    def first(self) -> Op:
        return self.sides[0][0]

    @property
    def differences(self) -> list[str]:
        return all_differences((op for op, _ in self.sides), by_name=True)

    @property
    def is_hopeless(self) -> bool:
        """Even unseen, these cannot end. Other sizes may, with wrong data, and a barrier may be run as a sum."""
        operations = {op.operation for op, _ in self.sides}
        return len(operations) > 1 and operations != {"barrier", "all_reduce"}

    @property
    def outvoted(self) -> list[str]:
        return [id for _, ids in outvoted(self.sides, lambda side: side[1]) for id in ids]


def mismatches(made: Iterable[tuple[str, Op]], by_name: bool = False) -> Iterator[Mismatch]:
    """Of the ranks' numbered collectives, the lowest number first."""
    numbered = (pair for pair in made if pair[1].sequence is not None and pair[1].operation and not pair[1].is_transfer)
    at_one_number = split(numbered, lambda pair: (pair[1].queue, pair[1].sequence))
    for calls in sorted(at_one_number, key=lambda calls: calls[0][1].sequence or 0):
        sides = [(side[0][1], [id for id, _ in side]) for side in sides_of(calls, lambda pair: pair[1])]
        if any(differences(sides[0][0], op, by_name) for op, _ in sides[1:]):
            yield Mismatch(sides)
