"""DeepSpeed's engine, its model and its ZeRO-3 coordinator, read from a rank's memory."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.zero3 import Model, Module, Zero3State

_PRIVATE = "_PartitionedParameterCoordinator__"
_TRACE_MODES: dict[str, Literal["record", "complete", "invalid"]] = {
    "RECORD": "record",
    "COMPLETE": "complete",
    "INVALID": "invalid",
}
_MAX_ENGINES = 4
_MAX_ATTRIBUTES = 400
_NEVER_HOLDS_AN_ENGINE = {"type", "module", "function", "TensorBase", "_TensorBase", "Module"}


def find_engines(heap: Heap, variables: Iterable[int]) -> list[int]:
    """Engines that these variables are, or hold as an attribute, as a trainer object does."""
    engines: list[int] = []
    holders = []
    for variable in dict.fromkeys(variables):
        with suppress(BadRead):
            address = heap.without_cell(variable)
            bases = heap.type_of(address).base_names
            if "DeepSpeedEngine" in bases:
                engines.append(address)
            elif not bases & _NEVER_HOLDS_AN_ENGINE:
                holders.append(address)
    for holder in dict.fromkeys(holders):
        with suppress(BadRead):
            held = list(heap.attributes(holder).values())[:_MAX_ATTRIBUTES]
            engines += [address for address in held if heap.is_a(address, "DeepSpeedEngine")]
    return list(dict.fromkeys(engines))[:_MAX_ENGINES]


def read_counters(heap: Heap, engines: list[int]) -> dict[str, int]:
    """Cheap enough for every sample. With several engines, the steps are those of the one that trains."""
    counters: dict[str, int] = {}
    for engine in engines:
        with suppress(BadRead, KeyError):
            fields = heap.attributes(engine)
            counters["steps"] = max(counters.get("steps", 0), heap.integer(fields["global_steps"]))
            counters["micro_steps"] = counters.get("micro_steps", 0) + heap.integer(fields["micro_steps"])
            entered = heap.integer(_coordinator(heap, fields)[_PRIVATE + "step_id"])
            counters["modules_entered"] = counters.get("modules_entered", 0) + entered
    return counters


def _offload(heap: Heap, engine: dict[str, int]) -> dict[str, int]:
    """An engine without an optimizer keeps the offload object in its place."""
    optimizer = heap.attributes(engine["optimizer"])
    return heap.attributes(optimizer["parameter_offload"]) if "parameter_offload" in optimizer else optimizer


def _coordinator(heap: Heap, engine: dict[str, int]) -> dict[str, int]:
    offload = _offload(heap, engine)
    if "param_coordinator" in offload:
        return heap.attributes(offload["param_coordinator"])
    # DeepSpeed before 0.16 keeps one for training and one for evaluation.
    by_mode = {heap.integer(mode): held for mode, held in heap.pairs(offload["param_coordinators"])}
    return heap.attributes(by_mode[heap.integer(heap.attributes(offload["module"])["training"])])


@dataclass
class EngineReading:
    model: Model
    state: Zero3State
    paths: dict[int, str]  # by the module's address
    examples: dict[str, int]  # a module of each type that has children, for finding its methods


def read_engine(
    heap: Heap, engine: int, on_stack: set[int], entering: int | None, known: dict[str, Model], deadline: float
) -> EngineReading | None:
    """None unless this is a ZeRO-3 engine that could be read whole."""
    try:
        fields = heap.attributes(engine)
        coordinator = _coordinator(heap, fields)
        tree = _Tree(heap, _offload(heap, fields)["module"], deadline)
        trace = heap.text(heap.attributes(coordinator[_PRIVATE + "trace_mode"])["_name_"])
        state = Zero3State(
            model=hashlib.blake2b(repr((tree.first_id, tree.modules)).encode(), digest_size=8).hexdigest(),
            trace=_TRACE_MODES[trace],
            order=[tree.index[module] for module in heap.sequence(coordinator[_PRIVATE + "submodule_order"])],
            entered=heap.integer(coordinator[_PRIVATE + "step_id"]),
            entering=tree.index.get(entering or 0),
            running=engine in on_stack or not on_stack.isdisjoint(tree.index),
            steps=heap.integer(fields["global_steps"]),
            micro_steps=heap.integer(fields["micro_steps"]),
            pending=tree.pending,
            gradients=sorted({tree.owners[weight] for weight in _bucket(heap, fields) if weight in tree.owners}),
        )
        model = known.get(state.model) or Model(tree.weighed())
    except (BadRead, KeyError, RecursionError, TimeoutError):
        return None
    paths = {address: tree.modules[index].path for address, index in tree.index.items()}
    return EngineReading(model, state, paths, tree.examples)


def _bucket(heap: Heap, engine: dict[str, int]) -> list[int]:
    with suppress(BadRead, KeyError):
        optimizer = heap.attributes(engine["optimizer"])
        if "params_in_ipg_bucket" in optimizer:  # before 0.17
            return list(heap.sequence(optimizer["params_in_ipg_bucket"]))
        buckets = [heap.attributes(bucket) for _, bucket in heap.pairs(optimizer["ipg_buckets"])]
        return [weight for bucket in buckets for weight in heap.sequence(bucket["params"])]
    return []


class _Tree:
    """The modules beneath a root, in the order and with the paths of `named_modules()`."""

    def __init__(self, heap: Heap, root: int, deadline: float) -> None:
        self._heap = heap
        self._deadline = deadline
        self._type_names: dict[int, str] = {}
        self.modules: list[Module] = []
        self.pending: list[int] = []
        self.index: dict[int, int] = {}
        self.owners: dict[int, int] = {}  # parameter to module
        self.examples: dict[str, int] = {}
        self._parameters: list[tuple[int, int]] = []
        # Tells apart two engines with equal models, such as a policy and its reference.
        fields = heap.attributes(root)
        self.first_id = self._count(fields, "ds_id" if "ds_id" in fields else "id")
        self._visit(root, "", None)

    def weighed(self) -> list[Module]:
        """Sizes are the same on every rank, and cost as much to read as all the rest. So one rank gives them."""
        sizes = [0] * len(self.modules)
        for index, weight in self._parameters:
            sizes[index] += self._count(self._heap.attributes(weight), "ds_numel")
        return [replace(module, weights=size) for module, size in zip(self.modules, sizes, strict=True)]

    def _count(self, fields: dict[str, int], name: str) -> int:
        return self._heap.integer(fields[name]) if name in fields and self._heap.is_a(fields[name], "int") else 0

    def _type_name(self, address: int) -> str:
        """Two classes of one name get different names here, because their methods differ."""
        kind = self._heap.type_of(address)
        if kind.address not in self._type_names:
            taken = sum(name.partition("#")[0] == kind.name for name in self._type_names.values())
            self._type_names[kind.address] = f"{kind.name}#{taken + 1}" if taken else kind.name
        return self._type_names[kind.address]

    def _visit(self, address: int, path: str, parent: int | None) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        heap = self._heap
        fields = heap.attributes(address)
        index = self.index[address] = len(self.modules)
        for _, weight in heap.pairs(fields["_parameters"]):
            self.owners.setdefault(weight, index)
            self._parameters.append((index, weight))
        type_name = self._type_name(address)
        self.modules.append(Module(path, type_name, parent, leaf=bool(self._count(fields, "_z3_leaf"))))
        self.pending.append(self._count(fields, "applied_pre_backward_ref_cnt"))
        for name, child in heap.mapping(fields["_modules"]).items():
            if child not in self.index and not heap.is_a(child, "NoneType"):
                self.examples.setdefault(type_name, address)
                self._visit(child, f"{path}.{name}" if path else name, index)
