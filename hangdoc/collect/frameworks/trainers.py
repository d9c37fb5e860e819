"""What the frameworks' Trainers have in common: flags, and objects whose methods they call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.collect.memory import layout
from hangdoc.collect.memory.heap import Heap
from hangdoc.evidence.trainer import Trainer

MAX_OWNERS = 32
_FRAMEWORKS = frozenset({"torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "trl"})


@dataclass
class TrainerReading:
    """With the addresses of what it calls and passes."""

    trainer: Trainer
    owners: list[int]
    functions: list[int]
    given: dict[str, int]


def is_set(heap: Heap, address: int) -> bool:
    if heap.is_a(address, "generic"):  # numpy's
        return heap.type_of(address).name in ("bool", "bool_") and bool(heap.read(address + layout.OBJECT_BODY, 1)[0])
    return heap.is_a(address, "int") and bool(heap.integer(address))


def add_flags(heap: Heap, trainer: Trainer, holder: int, names: tuple[str, ...]) -> None:
    fields = heap.attributes(holder)
    trainer.flags = [name for name in names if name in fields and is_set(heap, fields[name])]
    trainer.unread = [name for name in names if name in fields and heap.is_a(fields[name], "Tensor")]


def methods_of(heap: Heap, owner: int) -> Iterator[int]:
    """Those that are not overridden, and not a framework's own."""
    seen: set[str] = set()
    for namespace in heap.class_namespaces(heap.type_of(owner)):
        if heap.text(namespace["__module__"]).partition(".")[0] not in _FRAMEWORKS:
            yield from (at for name, at in namespace.items() if name not in seen and heap.is_a(at, "function"))
            seen.update(namespace)
