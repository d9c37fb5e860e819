"""The process groups that torch.distributed lists."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.evidence.mesh import Membership

C10D = "torch.distributed.distributed_c10d"
_COUNT_OR_HASH = re.compile(r"[0-9a-f]+")


@dataclass(frozen=True)
class ListedGroup:
    members: Sequence[int]  # in the group's own order
    team: Membership
    given_name: str  # which may be the job's own text

    @property
    def name(self) -> str | None:
        if isinstance(self.members, range):  # the world
            return "0"
        return self.given_name if _COUNT_OR_HASH.fullmatch(self.given_name) else None


GroupTable = dict[int, ListedGroup]


def read_table(heap: Heap, ranks: int, names: int) -> GroupTable:
    """torch.distributed's process groups by their addresses, from its two dicts. The world comes first."""
    found: GroupTable = {}
    named = {group: heap.text(name) for group, name in heap.pairs(names)}
    size = 0
    for group, own in heap.pairs(ranks):
        size = size or heap.length(own)
        if not found:
            found[group] = ListedGroup(range(size), Membership.of_the_job(size), named.get(group, ""))
            continue
        members = [heap.integer(rank) for rank, _ in heap.pairs(own)]
        team = Membership.of_the_job(size) if len(members) in (0, size) else Membership.of(members)
        found[group] = ListedGroup(members, team, named.get(group, ""))
    return found


def world_size(heap: Heap, modules: Modules) -> int | None:
    """Of the first group that it made."""
    with suppress(BadRead, KeyError, IndexError):
        return heap.length(heap.pairs(modules.globals_of(C10D)["_pg_group_ranks"])[0][1])
    return None
