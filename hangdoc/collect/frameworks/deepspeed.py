"""DeepSpeed's engine, its model, its ZeRO-3 coordinator and its process groups."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from hangdoc.collect.frameworks.instances import find_instances
from hangdoc.collect.frameworks.pytorch.module_tree import ModelReading, ModuleTree
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.replica import Replica
from hangdoc.evidence.zero3 import Model, Zero3State

WRAPPERS = frozenset({"DeepSpeedEngine"})
# By module: where it keeps the process group of each axis.
AXES = {
    "deepspeed.runtime.pipe.p2p": {
        "pp": "_grid.pp_proc_group",
        "dp": "_grid.dp_proc_group",
        "tp": "_grid.slice_proc_group",
    },
    "deepspeed.utils.groups": {
        "dp": "_DATA_PARALLEL_GROUP",
        "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
        "edp": "_EXPERT_DATA_PARALLEL_GROUP",
        "ep": "_EXPERT_PARALLEL_GROUP",
    },
}
_PRIVATE = "_PartitionedParameterCoordinator__"
_TRACE_MODES: dict[str, Literal["record", "complete", "invalid"]] = {
    "RECORD": "record",
    "COMPLETE": "complete",
    "INVALID": "invalid",
}
_MAX_ENGINES = 4


def find_engines(heap: Heap, variables: Iterable[int]) -> list[int]:
    return find_instances(heap, variables, WRAPPERS)[:_MAX_ENGINES]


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


def read_engine(
    heap: Heap, engine: int, on_stack: set[int], entering: int | None, known: dict[str, Model], deadline: float
) -> tuple[ModelReading, Zero3State] | None:
    """None unless this is a ZeRO-3 engine that could be read whole."""
    try:
        fields = heap.attributes(engine)
        coordinator = _coordinator(heap, fields)
        tree = ModuleTree(heap, _offload(heap, fields)["module"], deadline)
        owners = {weight: module for module, weight in reversed(tree.parameters)}
        trace = heap.text(heap.attributes(coordinator[_PRIVATE + "trace_mode"])["_name_"])
        state = Zero3State(
            model=tree.key,
            trace=_TRACE_MODES[trace],
            order=[tree.index[module] for module in heap.sequence(coordinator[_PRIVATE + "submodule_order"])],
            entered=heap.integer(coordinator[_PRIVATE + "step_id"]),
            entering=tree.index.get(entering or 0),
            running=engine in on_stack or not on_stack.isdisjoint(tree.index),
            steps=heap.integer(fields["global_steps"]),
            micro_steps=heap.integer(fields["micro_steps"]),
            pending=tree.pending,
            gradients=sorted({owners[weight] for weight in _bucket(heap, fields) if weight in owners}),
        )
        return tree.reading(known, _whole_size, _trained(heap, fields["optimizer"])), state
    except (BadRead, KeyError, RecursionError, TimeoutError):
        return None


def read_replica(
    heap: Heap, engine: int, _variables: list[int], known: dict[str, Model], deadline: float
) -> tuple[ModelReading, Replica] | None:
    """Under ZeRO-1 or ZeRO-2."""
    if not heap.is_a(optimizer := heap.follow(engine, "optimizer"), "DeepSpeedZeroOptimizer"):
        return None
    partitions = heap.is_true(heap.follow(optimizer, "partition_gradients"))
    tree = ModuleTree(heap, heap.follow(engine, "module"), deadline, unwraps=True)
    replica = Replica("zero2" if partitions else "zero1", tree.key, gradients=tree.with_gradients())
    return tree.reading(known, trained=_trained(heap, optimizer)), replica


def sharing_groups(heap: Heap, engine: int) -> list[int]:
    return [heap.follow(engine, "seq_data_parallel_group")]


def _whole_size(heap: Heap, weight: int) -> int:
    return heap.count(heap.attributes(weight), "ds_numel")


def _trained(heap: Heap, optimizer: int) -> set[int]:
    with suppress(BadRead, KeyError):
        fields = heap.attributes(optimizer)
        groups = heap.sequence(fields.get("fp16_groups") or fields["bit16_groups"])
        return {weight for group in groups for weight in heap.sequence(group)}
    return set()


def _bucket(heap: Heap, engine: dict[str, int]) -> list[int]:
    with suppress(BadRead, KeyError):
        optimizer = heap.attributes(engine["optimizer"])
        if "params_in_ipg_bucket" in optimizer:  # before 0.17
            return list(heap.sequence(optimizer["params_in_ipg_bucket"]))
        buckets = [heap.attributes(bucket) for _, bucket in heap.pairs(optimizer["ipg_buckets"])]
        return [weight for bucket in buckets for weight in heap.sequence(bucket["params"])]
    return []
