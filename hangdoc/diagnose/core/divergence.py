"""The sides into which ranks fall, and which of them a head count blames."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from typing import TypeVar

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)
_Side = TypeVar("_Side")


def by_key(pairs: Iterable[tuple[_Key, _Item]]) -> dict[_Key, list[_Item]]:
    parts: dict[_Key, list[_Item]] = {}
    for key, item in pairs:
        parts.setdefault(key, []).append(item)
    return parts


def split(items: Iterable[_Item], by: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    return list(by_key((by(item), item) for item in items).values())


def sides_of(items: Iterable[_Item], by: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The largest first."""
    return sorted(split(items, by), key=len, reverse=True)


def outvoted(sides: Sequence[_Side], ranks: Callable[[_Side], Sized]) -> list[_Side]:
    """All but the largest. Where none is, that is all of them."""
    sizes = [len(ranks(side)) for side in sides]
    most = max(sizes, default=0)
    return [side for side, size in zip(sides, sizes, strict=True) if size < most or sizes.count(most) > 1]
