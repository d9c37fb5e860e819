"""A rank's ops, from its groups' status and its Flight Recorder."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose.model.ops import TRANSFERS, WORLD, Count, Op, Record
from hangdoc.evidence.mesh import ProcessGroup
from hangdoc.evidence.operations import operation
from hangdoc.evidence.outside import MAX_PENDING, Call
from hangdoc.evidence.snapshot import Rank

_ON_THE_HOST = "gloo"
# Which of a status's two sizes must be equal on all ranks.
_EQUAL_SIZES = {"all_reduce": 0, "broadcast": 0, "reduce_scatter": 0, "all_gather": 1}


def queue_of(group: ProcessGroup) -> str:
    return f"{group.key}/{group.team.key}"


def name_of(group: ProcessGroup) -> str | None:
    return WORLD if group.name == "0" else group.name


def is_on_a_device(key: str) -> bool:
    """By ProcessGroup.key."""
    return not key.startswith(_ON_THE_HOST)


def as_op(call: Call, queue: str, on_device: bool) -> Op:
    is_transfer = call.operation in TRANSFERS
    op = Op(call.operation, None, None, call.elements, call.dtype, peer=call.peer, is_transfer=is_transfer)
    return as_it_runs(
        replace(
            op,
            on_device=on_device,
            is_recorded=True,
            queue=queue,
            sequence=call.sequence,
            frames=tuple(call.frames),
        )
    )


def as_it_runs(op: Op) -> Op:
    """NCCL's barrier is an all_reduce of one number, and pairs with any other."""
    return (
        replace(op, runs_as="all_reduce", elements=1, dtype=None) if op.on_device and op.operation == "barrier" else op
    )


def record_of(rank: Rank) -> Record:
    """Only what stood through the last two samples."""
    if len(rank.samples) < 2:
        return Record()
    before, now = (sample.calls for sample in rank.samples[-2:])
    groups = [group for group in rank.process_groups if before.get(group.key) == now.get(group.key)]
    found, ordered = Record(), []
    for group in groups:
        queue, on_device = queue_of(group), is_on_a_device(group.key)
        name = name_of(group)
        if group.collectives is not None:
            # A call that was captured in a CUDA graph is recorded and never retired, but not counted.
            pending = (
                group.pending if not on_device or group.has_an_open_call or group.issued != group.completed else []
            )
            ordered += [(call.order or 0, replace(as_op(call, queue, on_device), group=name)) for call in pending]
            found.ended += [replace(as_op(call, queue, on_device), group=name) for call in group.ended]
            numbers = [call.sequence for call in pending if call.operation not in TRANSFERS]
            is_cut_short = not numbers and len(pending) >= MAX_PENDING
            completed = 0 if is_cut_short else min(numbers, default=group.collectives + 1) - 1
            found.counts[queue] = Count(group.collectives, completed)
        elif on_device and _counts_collectives(group):
            found.counts[queue] = Count(group.issued or 0, group.completed or 0)
            _add_status(found, group, Op(group=name, on_device=True, queue=queue))
    found.is_in_order = not found.ops or len({op.queue for op in found.ops}) + bool(ordered) == 1
    found.ops += [op for _, op in sorted(ordered, key=lambda pair: pair[0])]
    on_devices = [group for group in rank.process_groups if is_on_a_device(group.key)]
    found.is_whole = bool(on_devices) and all(queue_of(group) in found.counts for group in on_devices)
    return found


def _counts_collectives(group: ProcessGroup) -> bool:
    """Transfers, alone or in a batch, put their own numbers into the same fields."""
    names = [operation(name) for name in (group.operation, group.completed_operation) if name]
    return group.issued is not None and all(name and name not in TRANSFERS for name in names)


def _add_status(record: Record, group: ProcessGroup, op: Op) -> None:
    """It names the last op that was issued and the last that ended. Of those between, it has only the numbers."""
    issued, completed = group.issued or 0, group.completed or 0
    if group.completed_operation:
        record.ended.append(replace(op, operation=operation(group.completed_operation), sequence=completed))
    if issued > completed + 1:
        record.ops.append(replace(op, sequence=completed + 1))
    if issued > completed:
        kind = operation(group.operation or "")
        elements = group.elements[_EQUAL_SIZES[kind]] if group.elements and kind in _EQUAL_SIZES else None
        record.ops.append(
            replace(op, operation=kind, elements=elements if elements and elements > 0 else None, sequence=issued)
        )
