"""Models that each rank has a copy or a shard of, but for those under ZeRO-3."""

from __future__ import annotations

from contextlib import suppress
from types import ModuleType

from hangdoc.collect.frameworks import deepspeed
from hangdoc.collect.frameworks.instances import find_instances
from hangdoc.collect.frameworks.pytorch import data_parallel
from hangdoc.collect.frameworks.pytorch.module_tree import ModelReading
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.replica import Replica
from hangdoc.evidence.zero3 import Model

_FRAMEWORKS = (data_parallel, deepspeed)
WRAPPERS = frozenset(name for framework in _FRAMEWORKS for name in framework.WRAPPERS)
_MAX_REPLICAS = 4


def read_replicas(
    heap: Heap, variables: list[int], known: dict[str, Model], deadline: float
) -> list[tuple[ModelReading, Replica]]:
    """`variables` are those of all frames, innermost first."""
    readings: list[tuple[ModelReading, Replica]] = []
    for wrapper in find_instances(heap, variables, WRAPPERS):
        with suppress(BadRead, KeyError, RecursionError, TimeoutError):
            for framework in _of(heap, wrapper) if len(readings) < _MAX_REPLICAS else ():
                readings += filter(None, [framework.read_replica(heap, wrapper, variables, known, deadline)])
    return readings


def sharing_groups(heap: Heap, model: int) -> list[int]:
    """The process groups over which its parts are kept in step."""
    return [group for framework in _of(heap, model) for group in framework.sharing_groups(heap, model)]


def _of(heap: Heap, model: int) -> list[ModuleType]:
    return [each for each in _FRAMEWORKS if each.WRAPPERS & heap.type_of(model).base_names][:1]
