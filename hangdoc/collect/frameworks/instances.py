"""Finds a framework's objects from the variables on the stacks."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap

_MAX_ATTRIBUTES = 400
_NEVER_HOLDS_ONE = {"type", "module", "function", "TensorBase", "_TensorBase", "Module"}


def find_instances(heap: Heap, variables: Iterable[int], classes: frozenset[str]) -> list[int]:
    """Those that these variables are, or hold as an attribute, as a trainer object does."""
    found: list[int] = []
    holders = []
    for variable in dict.fromkeys(variables):
        with suppress(BadRead):
            address = heap.without_cell(variable)
            bases = heap.type_of(address).base_names
            if bases & classes:
                found.append(address)
            elif not bases & _NEVER_HOLDS_ONE:
                holders.append(address)
    for holder in dict.fromkeys(holders):
        with suppress(BadRead):
            fields = heap.attributes(holder)
            if connector := fields.get("_accelerator_connector"):  # Lightning's Trainer, whose strategy has the model
                fields = heap.attributes(heap.attributes(connector).get("strategy", connector))
            held = list(fields.values())[:_MAX_ATTRIBUTES]
            found += [address for address in held if heap.type_of(address).base_names & classes]
    return list(dict.fromkeys(found))
