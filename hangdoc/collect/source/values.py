"""Objects in memory to Values, by allow-list: numbers, sizes, and only such names as the job's source holds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

from hangdoc.collect.frameworks.pytorch import p2p_requests
from hangdoc.collect.frameworks.pytorch.group_table import GroupTable
from hangdoc.collect.frameworks.pytorch.tensors import shape_and_dtype
from hangdoc.collect.memory import layout
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.source.masking import Vocabulary
from hangdoc.evidence.redaction import is_secret_name
from hangdoc.evidence.values import BOTH_WAYS, Value

_FIRST_ITEMS = 8
_MAX_KEYS = 4096
_MAX_VALUES = 5000
# Code and plumbing: following their attributes would read the whole program.
_OPAQUE = {"type", "module", "function", "method", "builtin_function_or_method", "_Environ", "_IOBase"}


class ValueReader:
    def __init__(
        self,
        heap: Heap,
        vocabulary: Vocabulary,
        module_paths: Mapping[int, str],
        process_groups: GroupTable | None = None,
    ) -> None:
        self._process_groups = process_groups or {}
        self._heap = heap
        self._vocabulary = vocabulary
        self._module_paths = module_paths
        self._values_left = _MAX_VALUES

    def variables(self, addresses: Mapping[str, int], depth: int) -> dict[str, Value]:
        found = {}
        for name, address in addresses.items():
            try:
                found[name] = self._value(name, self._heap.without_cell(address), depth)
            except BadRead:
                found[name] = Value("object")  # there, but not known
        return found

    def _value(self, name: str, address: int, depth: int) -> Value:
        heap = self._heap
        kind = heap.type_of(address)
        bases = kind.base_names
        self._values_left -= 1
        if self._values_left < 0:
            depth = 0
        if kind.name == "NoneType":
            return Value("none")
        if kind.name == "bool":
            return Value("bool", scalar=bool(heap.integer(address)))
        if is_secret_name(name) and bases & {"str", "int", "float", "bytes"}:
            return Value("object", kind.name)
        if "int" in bases:
            return Value("int", scalar=heap.integer(address))
        if "float" in bases:
            number = heap.floating(address)
            return Value("float", scalar=number if math.isfinite(number) else None)
        if "str" in bases:
            text = heap.text(address) if heap.length(address) <= 64 else None
            return Value("str", scalar=text if text in self._vocabulary.literals else None)
        if bases & {"TensorBase", "_TensorBase"}:
            shape, dtype = shape_and_dtype(heap, address) or (None, None)
            return Value("tensor", kind.name, shape=shape, dtype=dtype)
        if "UserDict" in bases and (data := heap.attributes(address).get("data")):
            return self._mapping(kind.name, data, depth)
        if "dict" in bases:
            return self._mapping(kind.name, address, depth)
        if bases & {"list", "tuple"}:
            return self._sequence(address, depth)
        if bases & {"set", "frozenset", "deque"}:
            return Value("sequence", kind.name, length=heap.length(address))
        if "DeepSpeedEngine" in bases:
            return Value("engine", kind.name)
        if any(base.startswith("ProcessGroup") for base in bases):
            return self._process_group(kind.name, address)
        if kind.name == "Work":
            return Value("object", kind.name, transfer=p2p_requests.direction(heap, address))
        if "range" in bases:
            return Value("sequence", kind.name, length=heap.integer(heap.word(address + layout.RANGE_LENGTH)))
        value = self._object(address, depth)
        if "DataLoader" in bases:
            value.length = self._batches(heap.attributes(address))
        return value

    def _process_group(self, type_name: str, address: int) -> Value:
        known = self._process_groups
        if address == next(iter(known), address):  # the world, or nothing could be read
            return Value("object", type_name)
        listed = known.get(address)
        members, name = (sorted(listed.members), listed.name) if listed else (None, None)
        return Value("object", type_name, members=members, group=name, foreign=name is None)

    def _batches(self, loader: Mapping[str, int]) -> int | None:
        """Where the number of samples is stored. A dataset's own __len__ would have to be run."""
        heap = self._heap
        with suppress(BadRead, KeyError, IndexError, ZeroDivisionError):
            sampler, dataset = heap.attributes(loader["sampler"]), loader["dataset"]
            if heap.is_a(loader["sampler"], "DistributedSampler"):
                samples = heap.integer(sampler["num_samples"])
            elif heap.type_of(loader["sampler"]).name not in ("SequentialSampler", "RandomSampler"):
                return None
            else:
                if heap.type_of(dataset).name == "TensorDataset":
                    dataset = heap.sequence(heap.attributes(dataset)["tensors"], 1)[0]
                found = self._value("", dataset, 0)
                if (found.shape or found.length) is None:
                    return None
                samples = found.shape[0] if found.shape else found.length or 0
            full, rest = divmod(samples, heap.integer(loader["batch_size"]))
            return full + bool(rest and not heap.integer(loader["drop_last"]))
        return None

    def _named(self, addresses: Mapping[str, int], depth: int) -> dict[str, Value]:
        names = self._vocabulary.names
        return self.variables({name: at for name, at in addresses.items() if name in names}, depth - 1)

    def _mapping(self, type_name: str, address: int, depth: int) -> Value:
        length = self._heap.length(address)
        readable = depth > 0 and length <= _MAX_KEYS
        items = self._named(self._heap.mapping(address), depth) if readable else None
        return Value("mapping", type_name, length=length, items=items)

    def _sequence(self, address: int, depth: int) -> Value:
        heap = self._heap
        kind = heap.type_of(address)
        value = Value("sequence", kind.name, length=heap.length(address))
        elements = heap.sequence(address, _FIRST_ITEMS)
        if elements and heap.is_a(elements[0], "Work"):
            directions = {p2p_requests.direction(heap, element) for element in heap.sequence(address, _MAX_KEYS)}
            value.transfer = directions.pop() if len(directions) == 1 else None if None in directions else BOTH_WAYS
        if depth > 0:
            named = {str(position): element for position, element in enumerate(elements)}
            if fields := heap.class_attributes(kind).get("_fields"):
                named |= zip(map(heap.text, heap.sequence(fields)), elements, strict=False)
            value.items = self.variables(named, depth - 1)
            for item in value.items.values():
                if item.kind in ("int", "float") and not fields:
                    item.scalar = None  # a list of numbers is data: token ids, say
        return value

    def _object(self, address: int, depth: int) -> Value:
        kind = self._heap.type_of(address)
        value = Value("object", kind.name)
        if address in self._module_paths:
            value.kind, value.path = "module", self._module_paths[address]
        if depth > 0 and not kind.base_names & _OPAQUE:
            with suppress(BadRead):
                attributes = self._heap.attributes(address) or self._heap.slots(address)
                if "_modules" in attributes:
                    attributes |= self._heap.mapping(attributes["_modules"])
                value.items = self._named(attributes, depth)
        return value
