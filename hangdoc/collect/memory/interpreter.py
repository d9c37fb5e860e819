"""From py-spy's addresses to a process's loaded modules, and so to a script's globals."""

from __future__ import annotations

import os
from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap

# The pointer to sys.__dict__ lies within this many words of the start of the interpreter's state.
_SEARCHED_WORDS = 1400


def find_sys(heap: Heap, interpreter: int | None) -> int | None:
    """The address of sys.__dict__. Its offset changes between patch releases, so it is found by its content."""
    if interpreter is None:
        return None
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


class Modules:
    """sys.modules of the process. Each method gives nothing where it cannot read."""

    def __init__(self, heap: Heap, sys_dict: int | None) -> None:
        self._heap = heap
        self._table: int | None = None
        if sys_dict:
            with suppress(BadRead, KeyError):
                self._table = heap.mapping(sys_dict)["modules"]

    def globals_of(self, *names: str) -> dict[str, int]:
        """The globals of the first of these modules that is loaded."""
        if self._table is None:
            return {}
        with suppress(BadRead):
            # Not heap.mapping: it would read thousands of keys to find one near the start.
            for key, module in self._heap.pairs(self._table):
                if self._heap.is_a(key, "str") and self._heap.text(key) in names:
                    return self._heap.attributes(module)
        return {}

    def script_globals(self, file: str) -> dict[str, int]:
        """The globals of the main script, if `file` is that script."""
        variables = self.globals_of("__main__")
        with suppress(BadRead, KeyError):
            if os.path.basename(self._heap.text(variables["__file__"])) == os.path.basename(file):
                return variables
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
        return self._heap.read(address + 32, min(self._heap.length(address), 64)).decode(errors="replace")

    def default_group_size(self) -> int | None:
        """The size of the first process group that torch.distributed made: the world."""
        with suppress(BadRead, KeyError, IndexError):
            groups = self.globals_of("torch.distributed.distributed_c10d")["_pg_group_ranks"]
            return self._heap.length(self._heap.pairs(groups)[0][1])
        return None
