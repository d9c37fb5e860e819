"""Models under DDP, FSDP and FSDP2."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from hangdoc.collect.frameworks.pytorch.module_tree import ModelReading, ModuleTree
from hangdoc.collect.memory import layout
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.replica import Replica
from hangdoc.evidence.zero3 import Model

WRAPPERS = frozenset({"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"})


def read_replica(
    heap: Heap, wrapper: int, variables: list[int], known: dict[str, Model], deadline: float
) -> tuple[ModelReading, Replica] | None:
    bases, fields = heap.type_of(wrapper).base_names, heap.attributes(wrapper)
    root, order = wrapper, None
    if "DistributedDataParallel" in bases:
        replica = Replica("ddp", "", finds_unused=heap.is_true(fields["find_unused_parameters"]))
        root = heap.mapping(fields["_modules"])["module"]
    elif "FullyShardedDataParallel" in bases:
        if not heap.is_true(fields["_is_root"]):
            return None
        replica, order = Replica("fsdp", ""), heap.follow(fields["_exec_order_data"], "handles_post_forward_order")
    else:
        state = _fsdp2_state(heap, fields)
        if not heap.is_true(state["_is_root"]):
            return None
        replica, order = Replica("fsdp2", ""), heap.follow(state["_comm_ctx"], "post_forward_order")
    tree = ModuleTree(heap, root, deadline, unwraps=True)
    replica.model, replica.in_unit = tree.key, _unit_on_the_stack(heap, tree, variables)
    if order:
        replica.ran = _indexes(heap, tree, heap.sequence(order))
        with suppress(BadRead, KeyError, IndexError):
            units, ever_ran = _fsdp_units(heap, fields) if replica.kind == "fsdp" else _fsdp2_units(heap, fields)
            replica.units, replica.ever_ran = _indexes(heap, tree, units), _indexes(heap, tree, ever_ran)
    else:
        replica.gradients = tree.with_gradients()
    return tree.reading(known), replica


def sharing_groups(heap: Heap, wrapper: int) -> list[int]:
    """None of hybrid sharding, which has two."""
    bases, fields = heap.type_of(wrapper).base_names, heap.attributes(wrapper)
    if "DistributedDataParallel" in bases:
        return [fields["process_group"]]
    if "FullyShardedDataParallel" in bases:
        is_hybrid = "_inter_node_pg" in fields and heap.is_a(fields["_inter_node_pg"], "ProcessGroup")
        units = () if is_hybrid else heap.sequence(heap.attributes(fields["_exec_order_data"])["all_handles"])
        return [heap.attributes(unit)["process_group"] for unit in units]
    meshes = (heap.attributes(heap.follow(unit, "mesh_info")) for unit in _fsdp2_units(heap, fields)[0])
    return [mesh["shard_process_group"] for mesh in meshes if "replicate_process_group" not in mesh]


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


def _fsdp2_state(heap: Heap, module: dict[str, int]) -> dict[str, int]:
    """The module does not hold its state, but one of its hooks is that state's method."""
    for _, hook in heap.pairs(module["_forward_pre_hooks"]):
        if heap.is_a(hook, "method") and heap.is_a(owner := heap.word(hook + layout.METHOD_SELF), "FSDPState"):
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
