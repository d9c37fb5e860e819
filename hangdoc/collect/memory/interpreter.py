"""From py-spy's addresses to a process's loaded modules, and so to a script's globals."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from hangdoc.collect.memory.heap import MAX_TEXT, BadRead, Heap
from hangdoc.collect.memory.layout import BYTES_DATA

# The pointer to sys.__dict__ lies within this many words of the start of the interpreter's state.
_SEARCHED_WORDS = 1400
_COUNT_OR_HASH = re.compile(r"[0-9a-f]+")


def find_sys(heap: Heap, interpreter: int | None, last_seen: int | None = None) -> int | None:
    """The address of sys.__dict__. Its offset changes between patch releases, so it is found by its content."""
    if interpreter is None:
        return None
    if last_seen and _is_sys(heap, last_seen):
        return last_seen
    with suppress(BadRead):
        for start in range(0, _SEARCHED_WORDS, 50):
            for address in heap.words(interpreter + 8 * start, 50):
                if address > 0xFFFF and address % 8 == 0 and _is_sys(heap, address):
                    return address
    return None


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


class Modules:
    """sys.modules of the process. Each method gives nothing where it cannot read."""

    def __init__(self, heap: Heap, sys_dict: int | None) -> None:
        self._heap = heap
        self._table: int | None = None
        if sys_dict:
            with suppress(BadRead, KeyError):
                self._table = heap.mapping(sys_dict)["modules"]

    def find(self, name: str) -> int | None:
        with suppress(BadRead):
            # Not heap.mapping: it would read thousands of keys to find one near the start.
            for key, module in self._heap.pairs(self._table) if self._table else ():
                if self._heap.is_a(key, "str") and self._heap.text(key) == name:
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

    def process_groups(self) -> dict[int, tuple[list[int], str | None]]:
        """The ranks and the name of each, by its address. The world comes first, without its ranks."""
        heap = self._heap
        found: dict[int, tuple[list[int], str | None]] = {}
        with suppress(BadRead, KeyError):
            c10d = self.globals_of("torch.distributed.distributed_c10d")
            names = {group: heap.text(name) for group, name in heap.pairs(c10d["_pg_names"])}
            for group, ranks in heap.pairs(c10d["_pg_group_ranks"]):
                name = names.get(group, "") if found else "0"
                members = sorted(heap.integer(rank) for rank, _ in heap.pairs(ranks)) if found else []
                found[group] = members, name if _COUNT_OR_HASH.fullmatch(name) else None
        return found

    def default_group_size(self) -> int | None:
        """The size of the first process group that torch.distributed made: the world."""
        with suppress(BadRead, KeyError, IndexError):
            groups = self.globals_of("torch.distributed.distributed_c10d")["_pg_group_ranks"]
            return self._heap.length(self._heap.pairs(groups)[0][1])
        return None
