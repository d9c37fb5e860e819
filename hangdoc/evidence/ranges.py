"""Rank numbers, folded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

_MOST_RUNS = 8
_RUNS_SHOWN = 3


@dataclass(eq=False)
class Following:
    spokesmen: int  # how many
    ranks: Sequence[int]


class Representative(str):
    """The id of a rank that stands for others. What holds for all their spokesmen is said of them too."""

    following: Following


def followers(ids: Iterable[str | int]) -> list[int]:
    present = Counter(id.following for id in set(ids) if isinstance(id, Representative))
    return [rank for each, count in present.items() if count == each.spokesmen for rank in each.ranks]


def runs(numbers: Iterable[int]) -> list[list[int]]:
    """The first and the last of each."""
    found: list[list[int]] = []
    for number in sorted(set(numbers)):
        if found and number == found[-1][1] + 1:
            found[-1][1] = number
        else:
            found.append([number, number])
    return found


def fold(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] gives "0-2,5". Many runs are cut short: "0,8,16,…,792 (100 ranks)"."""
    found = runs(numbers)
    if len(found) <= _MOST_RUNS:
        return _joined(found)
    count = sum(last - first + 1 for first, last in found)
    is_regular = len({(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(found)}) == 1
    # Without a stride, dots would suggest one.
    rest = f",…,{_joined(found[-1:])}" if is_regular else " and more"
    return f"{_joined(found[:_RUNS_SHOWN])}{rest} ({count:,} ranks)"


def _joined(found: list[list[int]]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in found)


def name_ranks(ids: Iterable[str | int]) -> str:
    """ "rank 1", "ranks 0-2,5", or "pid 4121" for a process whose rank is not known."""
    given = list(ids)
    names = [str(id) for id in given]
    numbers = [int(name) for name in names if name.isdecimal()] + followers(given)
    parts = [f"rank{'s' if len(numbers) > 1 else ''} {fold(numbers)}"] if numbers else []
    others = [name for name in names if not name.isdecimal()]
    if len(others) > _MOST_RUNS:
        others[_RUNS_SHOWN:] = [f"and {len(others) - _RUNS_SHOWN:,} more"]
    return ", ".join(parts + others)
