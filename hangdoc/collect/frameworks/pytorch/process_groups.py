"""Each process group's timeout and status. Offsets vary by build, so a part is found by its class, or not at all.

NCCL's transfers put their own numbers into the status. gloo counts its transfers there, and records none.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from hangdoc.collect.frameworks.pytorch.group_table import ListedGroup
from hangdoc.collect.memory import cpp
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.mesh import ProcessGroup

# With the number of words in which its members lie.
_BACKENDS = {b"N4c10d16ProcessGroupNCCLE": ("nccl", 320), b"N4c10d16ProcessGroupGlooE": ("gloo", 128)}
_GROUP_WORDS = 40
_DEVICE_TYPES = 4
_OPTIONS_WORDS = 5
_WORKERS_WITHIN_WORDS = 40
_QUEUE_ENDS = 64
_QUEUE_BLOCK = 512  # the bytes that a std::deque allocates at a time
_MAX_WORKERS = 256
_STATUS_OWNER = b"St23_Sp_counted_ptr_inplaceIN4c10d18ProcessGroupStatusE"
_OPERATION = re.compile(r"[A-Za-z_]{1,48}")


@dataclass
class Backend:
    """Where one backend of a group lies. To find that takes hundreds of reads, and to read it again a few."""

    group: ListedGroup
    kind: str
    address: int
    virtual_table: int  # which lies in the backend's library
    timeout: int | None = None
    status: int | None = None
    status_holder: int | None = None
    workers: int | None = None  # gloo's vector of what each of its threads is working on

    def read(self, heap: Heap) -> ProcessGroup:
        moved = self.status_holder and heap.word(self.status_holder) != self.status
        if moved or heap.word(self.address) != self.virtual_table:
            raise BadRead(f"no backend at {self.address:#x}")
        group = ProcessGroup(self.group.name, self.group.team, self.kind)
        if self.timeout and (milliseconds := heap.word(self.timeout)) > 0:  # a job may change it
            group.timeout_seconds = milliseconds / 1000
        if self.status:
            _add_status(heap, self.status, group)
        # gloo's threads write their numbers as they finish, so an earlier one can overwrite a later one.
        if self.workers and group.issued:
            group.completed = max(group.issued - _unfinished(heap, self.workers), 0)
        return group


def find_backends(heap: Heap, group: int, listed: ListedGroup) -> list[Backend]:
    """Of torch.distributed's object for a group. A rank outside the group has a number in its place."""
    found = []
    with suppress(BadRead):
        for address in _backends(heap, cpp.behind(heap, group)):
            kind, words = _BACKENDS[cpp.class_of(heap, address)]
            fields = heap.words(address, words)
            found.append(backend := Backend(listed, kind, address, fields[0]))
            backend.timeout = _timeout(heap, fields, kind)
            # The status has no class of its own to show, but the shared_ptr that holds it has.
            for at, (status, owner) in enumerate(pairwise(fields)):
                if cpp.class_of(heap, owner).startswith(_STATUS_OWNER):
                    backend.status, backend.status_holder = status, address + 8 * at
                    backend.workers = _workers(heap, backend.status_holder) if kind == "gloo" else None
                    break
    return found


def _backends(heap: Heap, group: int) -> list[int]:
    tables = (list(_in_a_hash_table(heap, field)) for field in heap.words(group, _GROUP_WORDS))
    return list(dict.fromkeys(next(filter(None, tables), [])))


def _in_a_hash_table(heap: Heap, node: int) -> Iterator[int]:
    """A node of std::unordered_map is the next node, the key and the value."""
    with suppress(BadRead):
        for _ in range(_DEVICE_TYPES):
            node, _key, value = heap.words(node, 3)
            if cpp.class_of(heap, value) in _BACKENDS:
                yield value


def _timeout(heap: Heap, fields: tuple[int, ...], backend: str) -> int | None:
    """In its options, the milliseconds stand just before the backend's name."""
    options = next((field for field in fields if cpp.class_of(heap, field).endswith(b"7OptionsE")), None)
    for at in range(options + 16, options + 8 * _OPTIONS_WORDS, 8) if options else ():
        with suppress(BadRead):
            if cpp.text(heap, at) == backend and heap.word(at - 8) > 0:
                return at - 8
    return None


def _workers(heap: Heap, status_holder: int) -> int | None:
    """It stands before the status, and just after the queue: a std::deque, whose two ends each name their block."""
    for at in range(status_holder, status_holder - 8 * _WORKERS_WITHIN_WORDS, -8):
        _, first, first_end, _, _, last, last_end, _, start, end, room = heap.words(at - _QUEUE_ENDS, 11)
        if first_end - first == last_end - last == _QUEUE_BLOCK and start < end == room <= start + 8 * _MAX_WORKERS:
            return at
    return None


def _unfinished(heap: Heap, workers: int) -> int:
    """Those that wait in the queue, and those that a thread has taken."""
    first, _, first_end, head, last, last_start, _, tail, start, end = heap.words(workers - _QUEUE_ENDS, 10)
    queued = (tail - head - 8) // 8 * _QUEUE_BLOCK + first_end - first + last - last_start
    if queued < 0:
        raise BadRead("the queue is changing")
    return queued // 8 + sum(map(bool, heap.words(start, (end - start) // 8)))


def _add_status(heap: Heap, status: int, group: ProcessGroup) -> None:
    """Three numbers that start at -1, three names, and the sizes: each for the last issued, started and completed."""
    issued, started, completed = heap.words(status, 3)
    if min(issued, started, completed) < -1:
        raise BadRead(f"no status at {status:#x}")
    group.issued, group.completed, group.started = max(issued, 0), max(completed, 0), started if started >= 0 else None
    names = status + 24
    with suppress(BadRead):  # a name may be freed just now
        string = cpp.string_bytes(heap, names)
        group.operation, group.completed_operation = _operation(heap, names), _operation(heap, names + 2 * string)
        given, returned = heap.words(names + 3 * string, 2)
        if issued > 0 and group.backend == "nccl" and min(given, returned) >= 0:  # gloo writes zeros
            group.elements = given, returned


def _operation(heap: Heap, string: int) -> str | None:
    return name if _OPERATION.fullmatch(name := cpp.text(heap, string)) else None
