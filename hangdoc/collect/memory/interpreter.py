"""From py-spy's addresses to a process's loaded modules, and so to a script's globals."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect.memory.heap import MAX_TEXT, BadRead, Heap
from hangdoc.collect.memory.layout import BYTES_DATA, OBJECT_BODY
from hangdoc.evidence.mesh import Membership

# The pointers to sys.__dict__ and to the threads lie within this many words of the start of the interpreter's state.
_SEARCHED_WORDS = 1400
_COUNT_OR_HASH = re.compile(r"[0-9a-f]+")
C10D = "torch.distributed.distributed_c10d"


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


def find_sys(heap: Heap, interpreter: int | None, last_seen: int | None = None) -> int | None:
    """The address of sys.__dict__. Its offset changes between patch releases, so it is found by its content."""
    if interpreter is None:
        return None
    if last_seen and _is_sys(heap, last_seen):
        return last_seen
    return next((address for address in pointers_in(heap, interpreter) if _is_sys(heap, address)), None)


def pointers_in(heap: Heap, interpreter: int) -> Iterator[int]:
    with suppress(BadRead):
        for start in range(0, _SEARCHED_WORDS, 50):
            yield from (word for word in heap.words(interpreter + 8 * start, 50) if word > 0xFFFF and word % 8 == 0)


def _is_sys(heap: Heap, address: int) -> bool:
    try:
        is_candidate = heap.type_of(address).name == "dict" and 50 < heap.length(address) < 400
        return is_candidate and {"modules", "argv", "meta_path"} <= heap.mapping(address).keys()
    except BadRead:
        return False


def script_globals(heap: Heap, main_module: int | None, file: str) -> dict[str, int]:
    """The globals of the main script, if `file` is that script."""
    with suppress(BadRead, KeyError):
        variables = heap.attributes(main_module) if main_module else {}
        if os.path.basename(heap.text(variables["__file__"])) == os.path.basename(file):
            return variables
    return {}


def group_table(heap: Heap, ranks: int, names: int) -> GroupTable:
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


class Modules:
    """sys.modules of the process. Each method gives nothing where it cannot read."""

    def __init__(self, heap: Heap, sys_dict: int | None) -> None:
        self._heap = heap
        self._table: int | None = None
        if sys_dict:
            with suppress(BadRead, KeyError):
                self._table = heap.mapping(sys_dict)["modules"]

    def count(self) -> int:
        return self._heap.length(self._table) if self._table else 0

    def find(self, name: str) -> int | None:
        with suppress(BadRead):
            # Not heap.mapping: it would read thousands of keys to find one near the start.
            for key, module in self._heap.pairs(self._table) if self._table else ():
                is_as_long = self._heap.word(key + OBJECT_BODY) == len(name)
                if is_as_long and self._heap.is_a(key, "str") and self._heap.text(key) == name:
                    return module
        return None

    def find_all(self, names: set[str]) -> dict[str, int]:
        """In one pass, since a module that is not loaded costs a whole one."""
        with suppress(BadRead):
            loaded = self._heap.mapping(self._table) if self._table else {}
            return {name: loaded[name] for name in names & loaded.keys()}
        return {}

    def globals_of(self, name: str) -> dict[str, int]:
        with suppress(BadRead):
            if module := self.find(name):
                return self._heap.attributes(module)
        return {}

    def environment(self, *names: str) -> dict[str, str]:
        """These variables of os.environ. Unlike /proc/PID/environ, it shows what was set after the start."""
        found = {}
        with suppress(BadRead, KeyError):
            data = self._heap.attributes(self.globals_of("os")["environ"])["_data"]
            for key, value in self._heap.pairs(data):
                if (name := self._bytes(key)) in names:
                    found[name] = self._bytes(value)
        return found

    def _bytes(self, address: int) -> str:
        size = min(self._heap.length(address), MAX_TEXT)
        return self._heap.read(address + BYTES_DATA, size).decode(errors="replace")

    def default_group_size(self) -> int | None:
        """The size of the first process group that torch.distributed made: the world."""
        with suppress(BadRead, KeyError, IndexError):
            groups = self.globals_of(C10D)["_pg_group_ranks"]
            return self._heap.length(self._heap.pairs(groups)[0][1])
        return None
