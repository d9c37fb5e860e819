"""Models under DDP, FSDP, ZeRO-1 and ZeRO-2, read from a rank's memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

from hangdoc.collect.frameworks.instances import find_instances
from hangdoc.collect.frameworks.pytorch.module_tree import ModelReading, ModuleTree
from hangdoc.collect.frameworks.pytorch.tensors import has_gradient, shape_and_dtype
from hangdoc.collect.memory import layout
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.replica import Replica
from hangdoc.evidence.zero3 import Model

WRAPPERS = frozenset({"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"})
_MAX_REPLICAS = 4
_METHOD_SELF = layout.OBJECT_BODY + 8

Reading = tuple[ModelReading, Replica]


def read_replicas(heap: Heap, variables: list[int], known: dict[str, Model], deadline: float) -> list[Reading]:
    """`variables` are those of all frames, innermost first."""
    readings: list[Reading] = []
    for wrapper in find_instances(heap, variables, WRAPPERS):
        with suppress(BadRead, KeyError, RecursionError, TimeoutError):
            if len(readings) < _MAX_REPLICAS and (found := _read(heap, wrapper, known, deadline)):
                tree, reading, replica = found
                replica.in_unit = _unit_on_the_stack(heap, tree, variables)
                readings.append((reading, replica))
    return readings


def _read(
    heap: Heap, wrapper: int, known: dict[str, Model], deadline: float
) -> tuple[ModuleTree, ModelReading, Replica] | None:
    bases, fields = heap.type_of(wrapper).base_names, heap.attributes(wrapper)
    root, order = wrapper, None
    if "DistributedDataParallel" in bases:
        replica = Replica("ddp", "", finds_unused=_is_true(heap, fields["find_unused_parameters"]))
        root = heap.mapping(fields["_modules"])["module"]
    elif "DeepSpeedEngine" in bases:
        if not heap.is_a(fields["optimizer"], "DeepSpeedZeroOptimizer"):
            return None
        partitions = _is_true(heap, heap.attributes(fields["optimizer"])["partition_gradients"])
        replica, root = Replica("zero2" if partitions else "zero1", ""), fields["module"]
    elif "FullyShardedDataParallel" in bases:
        if not _is_true(heap, fields["_is_root"]):
            return None
        replica, order = Replica("fsdp", ""), heap.attributes(fields["_exec_order_data"])["handles_post_forward_order"]
    else:
        state = _fsdp2_state(heap, fields)
        if not _is_true(heap, state["_is_root"]):
            return None
        replica, order = Replica("fsdp2", ""), heap.attributes(state["_comm_ctx"])["post_forward_order"]
    tree = ModuleTree(heap, root, deadline, unwraps=True)
    replica.model = tree.key
    if order:
        replica.ran = _indexes(heap, tree, heap.sequence(order))
        with suppress(BadRead, KeyError, IndexError):
            units, ever_ran = _fsdp_units(heap, fields) if replica.kind == "fsdp" else _fsdp2_units(heap, fields)
            replica.units, replica.ever_ran = _indexes(heap, tree, units), _indexes(heap, tree, ever_ran)
    else:
        replica.gradients = sorted({module for module, weight in tree.parameters if has_gradient(heap, weight)})
    return tree, tree.reading(known, lambda weight: _size(heap, weight), fields.get("optimizer", 0)), replica


def sharing_groups(heap: Heap, wrapper: int) -> list[int]:
    """The process groups over which the parts of a model are kept in step. None of hybrid sharding, which has two."""
    bases, fields = heap.type_of(wrapper).base_names, heap.attributes(wrapper)
    if "DistributedDataParallel" in bases:
        return [fields["process_group"]]
    if "DeepSpeedEngine" in bases:
        return [fields["seq_data_parallel_group"]]
    if "FullyShardedDataParallel" in bases:
        is_hybrid = "_inter_node_pg" in fields and heap.is_a(fields["_inter_node_pg"], "ProcessGroup")
        units = () if is_hybrid else heap.sequence(heap.attributes(fields["_exec_order_data"])["all_handles"])
        return [heap.attributes(unit)["process_group"] for unit in units]
    if "FSDPModule" in bases:
        meshes = (heap.attributes(heap.attributes(unit)["mesh_info"]) for unit in _fsdp2_units(heap, fields)[0])
        return [mesh["shard_process_group"] for mesh in meshes if "replicate_process_group" not in mesh]
    return []


def _indexes(heap: Heap, tree: ModuleTree, units: Iterable[int]) -> list[int]:
    modules = (_module_of(heap, unit) for unit in units)
    return [tree.index[module] for module in modules if module in tree.index]


def _fsdp_units(heap: Heap, root: dict[str, int]) -> tuple[Sequence[int], Sequence[int]]:
    """All units, and those that have run."""
    order = heap.attributes(root["_exec_order_data"])
    return heap.sequence(order["all_handles"]), heap.sequence(order["handles_pre_forward_order"])


def _fsdp2_units(heap: Heap, root: dict[str, int]) -> tuple[Sequence[int], Sequence[int]]:
    units: list[int] = []
    for state in heap.sequence(heap.attributes(_fsdp2_state(heap, root)["_state_ctx"])["all_states"]):
        fields = heap.attributes(state)
        several = fields.get("_fsdp_param_groups")
        units += heap.sequence(several, 1) if several else [fields["_fsdp_param_group"]]
    units = [unit for unit in units if heap.is_a(unit, "FSDPParamGroup")]
    weights = {unit: heap.sequence(heap.attributes(unit)["fsdp_params"], 1)[0] for unit in units}
    return units, [unit for unit in units if heap.length(heap.attributes(weights[unit])["all_gather_outputs"])]


def _is_true(heap: Heap, address: int) -> bool:
    return heap.is_a(address, "bool") and bool(heap.integer(address))


def _size(heap: Heap, weight: int) -> int:
    found = shape_and_dtype(heap, weight) if heap.is_a(weight, "Tensor") else None
    return math.prod(found[0]) if found else 0


def _fsdp2_state(heap: Heap, module: dict[str, int]) -> dict[str, int]:
    """The module does not hold its state, but one of its hooks is that state's method."""
    for _, hook in heap.pairs(module["_forward_pre_hooks"]):
        if heap.is_a(hook, "method") and heap.is_a(owner := heap.word(hook + _METHOD_SELF), "FSDPState"):
            return heap.attributes(owner)
    raise KeyError("FSDPState")


def _module_of(heap: Heap, unit: int) -> int | None:
    if heap.is_a(unit, "FlatParamHandle"):
        return heap.attributes(unit)["_fully_sharded_module"]
    return heap.sequence(heap.attributes(unit)["modules"])[0] if heap.is_a(unit, "FSDPParamGroup") else None


def _unit_on_the_stack(heap: Heap, tree: ModuleTree, variables: Iterable[int]) -> int | None:
    for variable in variables:
        with suppress(BadRead, KeyError, IndexError):
            if unit := _module_of(heap, heap.without_cell(variable)):
                return tree.index[unit]
    return None
