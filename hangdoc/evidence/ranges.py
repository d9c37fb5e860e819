"""Rank numbers, folded."""

from collections.abc import Iterable


def fold(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] gives "0-2,5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def name_ranks(ids: Iterable[str | int]) -> str:
    """ "rank 1", "ranks 0-2,5", or "pid 4121" for a process whose rank is not known."""
    names = [str(id) for id in ids]
    numbers = [int(name) for name in names if name.isdecimal()]
    parts = [f"rank{'s' if len(numbers) > 1 else ''} {fold(numbers)}"] if numbers else []
    return ", ".join(parts + [name for name in names if not name.isdecimal()])
