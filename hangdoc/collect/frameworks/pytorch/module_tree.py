"""A model's tree of modules."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Set
from dataclasses import dataclass

from msgspec.structs import replace

from hangdoc.agent.wire import WRAPPED
from hangdoc.collect.frameworks.pytorch.tensors import element_size, has_gradient, numel
from hangdoc.collect.memory.heap import Heap
from hangdoc.evidence.zero3 import Model, Module


@dataclass
class ModelReading:
    key: str
    model: Model
    paths: dict[int, str]  # by the module's address
    examples: dict[str, int]  # a module of each type that has children, for finding its methods


class ModuleTree:
    """The modules beneath a root, in the order and with the paths of `named_modules()`."""

    def __init__(self, heap: Heap, root: int, deadline: float, unwraps: bool = False) -> None:
        self._heap = heap
        self._deadline = deadline
        self._unwraps = unwraps
        self._type_names: dict[int, str] = {}
        self._names: dict[int, int] = {}  # of the weights of modules that have children
        self._examples: dict[str, int] = {}
        self.modules: list[Module] = []
        self.pending: list[int] = []
        self.index: dict[int, int] = {}
        self.parameters: list[tuple[int, int]] = []  # each with its module
        # Tells apart two engines with equal models, such as a policy and its reference.
        fields = heap.attributes(root)
        first_id = heap.count(fields, "ds_id" if "ds_id" in fields else "id")
        self._visit(root, "", None)
        self.key = hashlib.blake2b(repr((first_id, self.modules)).encode(), digest_size=8).hexdigest()

    def reading(
        self, known: dict[str, Model], size_of: Callable[[Heap, int], int] = numel, trained: Set[int] = frozenset()
    ) -> ModelReading:
        """`trained` are the optimizer's weights, where they are known."""
        paths = {address: self.modules[index].path for address, index in self.index.items()}
        return ModelReading(self.key, known.get(self.key) or self._weighed(size_of, trained), paths, self._examples)

    def with_gradients(self) -> list[int]:
        return sorted({module for module, weight in self.parameters if has_gradient(self._heap, weight)})

    def _weighed(self, size_of: Callable[[Heap, int], int], trained: Set[int]) -> Model:
        """Sizes are the same on every rank, and cost as much to read as all the rest. So one rank gives them."""
        sizes = {weight: size_of(self._heap, weight) for _, weight in self.parameters}
        own: list[list[int]] = [[] for _ in self.modules]
        for index, weight in self.parameters:
            own[index] += [weight] * bool(sizes[weight])
        modules = [
            replace(
                module,
                weights=sum(map(sizes.__getitem__, weights)),
                frozen=bool(weights and trained and trained.isdisjoint(weights)),
                parameters=tuple(self._heap.text(self._names[weight]) for weight in weights if weight in self._names),
            )
            for module, weights in zip(self.modules, own, strict=True)
        ]
        largest = max(sizes, key=sizes.__getitem__, default=0)
        return Model(modules, bytes_per_weight=element_size(self._heap, largest))

    def _type_name(self, address: int) -> str:
        """Two classes of one name get different names here, because their methods differ."""
        kind = self._heap.type_of(address)
        if kind.address not in self._type_names:
            # fully_shard() makes a class for each module, named FSDP and then as the user's.
            name = kind.name.removeprefix("FSDP") if "FSDPModule" in kind.base_names else kind.name
            taken = sum(other.partition("#")[0] == name for other in self._type_names.values())
            self._type_names[kind.address] = f"{name}#{taken + 1}" if taken else name
        return self._type_names[kind.address]

    def _visit(self, address: int, path: str, parent: int | None) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        heap = self._heap
        fields = heap.attributes(address)
        children = heap.mapping(fields["_modules"])
        index = self.index[address] = len(self.modules)
        if self._unwraps and (wrapped := next((children[name] for name in WRAPPED if name in children), None)):
            self._visit(wrapped, path, parent)
            return
        weights = heap.pairs(fields["_parameters"])
        self.parameters += [(index, weight) for _, weight in weights]
        self._names |= {weight: name for name, weight in weights if children}
        type_name = self._type_name(address)
        self.modules.append(Module(path, type_name, parent, leaf=bool(heap.count(fields, "_z3_leaf"))))
        self.pending.append(heap.count(fields, "applied_pre_backward_ref_cnt"))
        for name, child in children.items():
            if child not in self.index and not heap.is_a(child, "NoneType"):
                self._examples.setdefault(type_name, address)
                self._visit(child, f"{path}.{name}" if path else name, index)
