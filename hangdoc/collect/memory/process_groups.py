"""Each process group's timeout and status. Offsets vary by build, so a part is found by its class, or not at all."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from hangdoc.collect.memory import cpp
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.evidence.mesh import ProcessGroup, Team

# With the number of words in which its members lie.
_BACKENDS = {b"N4c10d16ProcessGroupNCCLE": ("nccl", 320), b"N4c10d16ProcessGroupGlooE": ("gloo", 128)}
_GROUP_WORDS = 40
_DEVICE_TYPES = 4
_OPTIONS_WORDS = 5
_STATUS_OWNER = b"St23_Sp_counted_ptr_inplaceIN4c10d18ProcessGroupStatusE"
_OPERATION = re.compile(r"[A-Za-z_]{1,48}")


def read_process_groups(heap: Heap, modules: Modules) -> list[ProcessGroup]:
    """One entry for each backend of each group that torch.distributed knows."""
    found = []
    size = modules.default_group_size() or 0
    for group, (members, name) in modules.process_groups().items():
        team = Team.of_the_job(size) if len(members) in (0, size) else Team.of(members)
        with suppress(BadRead):
            for backend in _backends(heap, cpp.behind(heap, group)):
                kind, words = _BACKENDS[cpp.class_of(heap, backend)]
                fields = heap.words(backend, words)
                found.append(entry := ProcessGroup(name, team, kind, _timeout(heap, fields, kind)))
                _add_status(heap, fields, entry)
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


def _timeout(heap: Heap, fields: tuple[int, ...], backend: str) -> float | None:
    """In its options, the milliseconds stand just before the backend's name."""
    options = next((field for field in fields if cpp.class_of(heap, field).endswith(b"7OptionsE")), None)
    for at in range(options + 16, options + 8 * _OPTIONS_WORDS, 8) if options else ():
        with suppress(BadRead):
            if cpp.text(heap, at) == backend and (milliseconds := heap.word(at - 8)) > 0:
                return milliseconds / 1000
    return None


def _add_status(heap: Heap, fields: tuple[int, ...], group: ProcessGroup) -> None:
    """It has no class of its own to show, but the shared_ptr that holds it has. Its numbers start at -1."""
    for status, owner in pairwise(fields):
        if cpp.class_of(heap, owner).startswith(_STATUS_OWNER):
            issued, _started, completed = heap.words(status, 3)
            group.issued, group.completed = max(issued, 0), max(completed, 0)
            operation = cpp.text(heap, status + 24)
            group.operation = operation if _OPERATION.fullmatch(operation) else None
            return
