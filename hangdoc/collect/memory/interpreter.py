"""From py-spy's addresses to a process's threads and loaded modules, and so to their globals."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from hangdoc.collect.memory.heap import MAX_TEXT, BadRead, Heap
from hangdoc.collect.memory.layout import BYTES_DATA, OBJECT_BODY, THREAD_INTERPRETER, THREAD_NEWER, THREAD_OLDER

# The pointers to sys.__dict__ and to the threads lie within this many words of the start of the interpreter's state.
_SEARCHED_WORDS = 1400
_MAX_THREADS = 1024


def _pointers_in(heap: Heap, interpreter: int) -> Iterator[int]:
    with suppress(BadRead):
        for start in range(0, _SEARCHED_WORDS, 50):
            yield from (word for word in heap.words(interpreter + 8 * start, 50) if word > 0xFFFF and word % 8 == 0)


def oldest_thread(heap: Heap, interpreter: int) -> int:
    """The list of their states is found by its content, since its offset changes between patch releases."""
    for state in _pointers_in(heap, interpreter):
        with suppress(BadRead):
            for _ in range(_MAX_THREADS):
                if heap.word(state + THREAD_INTERPRETER) != interpreter:
                    break
                if not (older := heap.word(state + THREAD_OLDER)):
                    return state
                state = older
    raise BadRead(f"no interpreter at {interpreter:#x}")


def thread_states(heap: Heap, oldest: int) -> Iterator[tuple[int, int]]:
    """From that one on: Python's number for each thread, and its state."""
    state = oldest
    for _ in range(_MAX_THREADS):
        yield heap.word(state + heap.layout.frames.thread_ident) % 2**64, state
        if not (state := heap.word(state + THREAD_NEWER)):
            return
    raise BadRead("the threads form a cycle")


def _is_sys(heap: Heap, address: int) -> bool:
    try:
        is_candidate = heap.type_of(address).name == "dict" and 50 < heap.length(address) < 400
        return is_candidate and {"modules", "argv", "meta_path"} <= heap.mapping(address).keys()
    except BadRead:
        return False


def module_globals(heap: Heap, module: int | None, file: str) -> dict[str, int]:
    """Those of a module, if `file` is its source."""
    with suppress(BadRead, KeyError):
        variables = heap.attributes(module) if module else {}
        if os.path.basename(heap.text(variables["__file__"])) == os.path.basename(file):
            return variables
    return {}


class Modules:
    """sys.modules of the process. Each method gives nothing where it cannot read."""

    def __init__(self, heap: Heap, interpreter: int | None, last_seen: int | None = None) -> None:
        """The offset of sys.__dict__ changes between patch releases, so it is found by its content."""
        candidates = chain(filter(None, [last_seen]), _pointers_in(heap, interpreter)) if interpreter else ()
        self.sys_dict = next((address for address in candidates if _is_sys(heap, address)), None)
        self._heap = heap
        self._table: int | None = None
        with suppress(BadRead, KeyError):
            self._table = heap.mapping(self.sys_dict)["modules"] if self.sys_dict else None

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

    def loaded(self) -> dict[str, int]:
        """For several at once, since `find` takes a whole pass for one that is not loaded."""
        with suppress(BadRead):
            return self._heap.mapping(self._table) if self._table else {}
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
