"""Locks, queues and paths in the memory of a process, and the names by which its frames reach them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from hangdoc.collect.memory import layout
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules, module_globals
from hangdoc.collect.stacks.pyspy import Dump, SpyFrame, SpyThread
from hangdoc.evidence import paths
from hangdoc.evidence.host import Lock, LockKind

_KINDS: dict[str, LockKind] = {
    "lock": "lock",
    "RLock": "rlock",
    "Queue": "queue",
    "SimpleQueue": "queue",
    "Event": "event",
    "Condition": "condition",
    "Semaphore": "semaphore",
    "Barrier": "barrier",
    "Future": "future",
}
_WAITING_FILES = ("/threading.py", "/queue.py", "/concurrent/futures/_base.py")
_NO_LOCKS_IN = {"function", "method", "builtin_function_or_method", "str", "int", "float", "TensorBase", "_TensorBase"}
_DEPTH = 3  # loader.dataset.cache.lock
_MAX_ITEMS = 8
_MAX_VISITS = 20_000
# In both kinds of lock. Up to Python 3.12 the first points to a semaphore, and from 3.14 on it is a byte of flags.
_STATE = layout.OBJECT_BODY
_OWNER = _STATE + 8


def path_in(heap: Heap, address: int) -> str | None:
    with suppress(BadRead, KeyError):
        address = heap.without_cell(address)
        if heap.is_a(address, "PurePath"):
            address = heap.slots(address)["_str"]
        if heap.is_a(address, "bytes"):
            return heap.read(address + 32, min(heap.length(address), 4096)).decode(errors="replace")
        return heap.text(address)
    return None


class LockFinder:
    def __init__(self, heap: Heap, dump: Dump, words: Container[str]) -> None:
        self.locks: dict[int, Lock] = {}
        self._heap, self._dump, self._words = heap, dump, words
        self._visits_left = _MAX_VISITS
        self._globals_by_file: dict[str, dict[str, int]] = {}
        self._closures: dict[int, list[tuple[str, dict[str, int]]]] = {}

    def names(self, thread: SpyThread, frame: SpyFrame) -> dict[str, int]:
        """By expressions that are made of the words of the kept source."""
        variables = self._shared(self._dump.threads, frame) | self._globals(frame.filename)
        variables |= self._shared([thread], frame) | frame.addresses
        found: dict[str, int] = {}
        for name, address in variables.items():
            if name in self._words:
                found.update(self._beneath(name, address, _DEPTH, self._words))
        return found

    def _shared(self, threads: list[SpyThread], frame: SpyFrame) -> dict[str, int]:
        """py-spy leaves out the variables that nested functions share. The functions of this file hold them too."""
        found: dict[str, int] = {}
        for thread in threads:
            if id(thread) not in self._closures:
                self._closures[id(thread)] = list(self._closures_in(thread))
            for file, cells in self._closures[id(thread)]:
                found |= cells if file == frame.filename else {}
        return found

    def _closures_in(self, thread: SpyThread) -> Iterator[tuple[str, dict[str, int]]]:
        heap = self._heap
        for frame in reversed(thread.frames):
            addresses = [] if paths.is_installed(frame.filename) else list(frame.addresses.values())
            with suppress(BadRead, KeyError):
                if frame.function == "run":  # of a Thread, a Process or a pool's task
                    runner = heap.attributes(heap.without_cell(frame.addresses["self"]))
                    addresses += [runner[name] for name in ("_target", "fn") if name in runner]
            for address in addresses:
                with suppress(BadRead):
                    if heap.is_a(function := heap.without_cell(address), "function"):
                        yield heap.function_place(function)[0], heap.closure(function)

    def awaited(self, thread: SpyThread, futex: int | None) -> int | None:
        """The object of the outermost `wait` or `get`, or else the lock whose semaphore the kernel waits on."""
        found = None
        for frame in thread.frames:
            if not frame.filename.endswith(_WAITING_FILES):
                break
            with suppress(BadRead, KeyError):
                found = self._add(self._heap.without_cell(frame.addresses["self"])) or found
        if found or not futex or not thread.frames:
            return found
        innermost = thread.frames[0]
        for name, address in innermost.addresses.items():
            list(self._beneath(name, address, 1, None))
        for address in self._globals(innermost.filename).values():
            with suppress(BadRead):
                self._add(address)
        with suppress(BadRead):
            plain = (address for address, lock in self.locks.items() if lock.kind in ("lock", "rlock"))
            return next((address for address in plain if self._heap.word(address + _STATE) == futex), None)
        return None

    def _beneath(self, name: str, address: int, depth: int, words: Container[str] | None) -> Iterator[tuple[str, int]]:
        self._visits_left -= 1
        with suppress(BadRead):
            address = self._heap.without_cell(address)
            if found := self._add(address):
                yield name, found
            elif depth and self._visits_left > 0:
                for suffix, inner in self._parts(address, words, depth).items():
                    yield from self._beneath(name + suffix, inner, depth - 1, words)

    def _parts(self, address: int, words: Container[str] | None, depth: int) -> dict[str, int]:
        heap = self._heap
        kind = heap.type_of(address)
        if kind.base_names & _NO_LOCKS_IN:
            return {}
        if kind.base_names & {"list", "tuple"}:
            return {f"[{position}]": item for position, item in enumerate(heap.sequence(address, _MAX_ITEMS))}
        if "dict" in kind.base_names:
            entries = heap.mapping(address) if heap.length(address) <= _MAX_ITEMS else {}
            return {f"[{key!r}]": item for key, item in entries.items() if words is None or key in words}
        attributes: Mapping[str, int] = heap.attributes(address)
        if "module" in kind.base_names:
            if depth < _DEPTH or not self._is_own_module(attributes):
                return {}
        elif depth == _DEPTH and "type" not in kind.base_names:
            attributes = {**heap.class_attributes(kind), **attributes}
        return {f".{key}": item for key, item in attributes.items() if words is None or key in words}

    def _is_own_module(self, attributes: Mapping[str, int]) -> bool:
        file = path_in(self._heap, attributes.get("__file__", 0))
        return file is not None and not (paths.in_standard_library(file) or paths.is_installed(file))

    def _add(self, address: int) -> int | None:
        """Its key, if it is something to wait on."""
        classes = self._heap.type_of(address).base_names
        kind = next((kind for name, kind in _KINDS.items() if name in classes), None)
        if kind is None:
            return None
        if address not in self.locks:
            self.locks[address] = self._plain(address, kind) if kind in ("lock", "rlock") else Lock(kind)
            if kind == "condition" and (inner := self._heap.attributes(address).get("_lock")) and self._add(inner):
                self.locks[address] = Lock(kind, self.locks[inner].held, self.locks[inner].owner)
        return address

    def _plain(self, address: int, kind: LockKind) -> Lock:
        heap = self._heap
        if heap.attributes(address) or "SemLock" in heap.type_of(address).base_names:  # shared between processes
            return Lock("semaphore")
        state = heap.word(address + _STATE)
        has_a_semaphore = tuple(map(int, (self._dump.python or "0.0").split(".")[:2])) < (3, 13) or (
            state > 0xFFFF and state % 8 == 0 and heap.type_of(address).basic_size > _OWNER
        )
        held = heap.read(state, 4) == bytes(4) if has_a_semaphore else bool(state & 1)
        return Lock(kind, held, (heap.word(address + _OWNER) or None) if kind == "rlock" and held else None)

    @cached_property
    def _modules(self) -> dict[str, int]:
        return Modules(self._heap, self._dump.interpreter).loaded()

    def _globals(self, file: str) -> dict[str, int]:
        if file not in self._globals_by_file:
            self._globals_by_file[file] = self._find_globals(file)
        return self._globals_by_file[file]

    def _find_globals(self, file: str) -> dict[str, int]:
        parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
        for name in [*(".".join(parts[start:]) for start in range(len(parts))), "__main__", "__mp_main__"]:
            if variables := module_globals(self._heap, self._modules.get(name), file):
                return variables
        return {}
