"""Each rank's ops, from the files that `analyze` was given: watchdog lines, desync reports, NCCL's log and dumps."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from hangdoc.diagnose.facts.dumps import records_of_dumps
from hangdoc.diagnose.facts.logs import Logs
from hangdoc.diagnose.facts.records import as_it_runs
from hangdoc.diagnose.model.ops import TRANSFERS, WORLD, Count, Op, Record
from hangdoc.evidence.files import LoggedOp, LoggedStatus
from hangdoc.evidence.outside import Outside

# These number the calls in ways of their own.
FINGERPRINTS, LAUNCHES = "fingerprint", "launch"
_OF_A_PART = "?"
_MAX_CALLS_OF_A_GROUP = 512  # ranks that are in more different calls than this are not of one group


def records_of(logs: Logs, outside: Outside) -> dict[str, Record]:
    """A dump says more than a log."""
    found: dict[str, Record] = {}
    mixed = _names_of_several_groups(logs)
    tried = [(each, _queue(each, mixed)) for each in logs.ops if each.id]
    variety = Counter(queue for queue, *_ in {(at, each.sequence, each.operation, each.elements) for each, at in tried})
    tried.sort(key=lambda pair: (pair[0].source != "timeout", -pair[0].ran_seconds, pair[0].sequence or 0))
    for each, queue in tried:
        own = queue if variety[queue] <= _MAX_CALLS_OF_A_GROUP else f"of {each.id}"
        _add_op(found.setdefault(each.id or "", Record()), each, own, not logs.settings.gloo)
    statuses = [(each, _queue(each, mixed)) for file in logs.files for each in file.statuses]
    variety += Counter(queue for queue, _ in {(queue, each.completed) for each, queue in statuses})
    for status, queue in statuses:
        own = queue if variety[queue] <= 2 * _MAX_CALLS_OF_A_GROUP else f"of {status.id}"
        _add_status(found.setdefault(status.id, Record()), status, own)
    dumped = records_of_dumps(outside)
    return found | {id: record for id, record in dumped.items() if record.ops or id not in found}


def not_started(logs: Logs, records: dict[str, Record]) -> set[str]:
    """The ranks that have issued an op which their device has not started, while another's has."""
    statuses = (each for file in logs.files for each in file.statuses if each.started is not None)
    idle = (each for each in statuses if each.started == each.completed)
    ids = {each.id for each in idle if any((op.sequence or 0) > (each.started or 0) for op in records[each.id].ops)}
    return ids if any(record.ops for id, record in records.items() if id not in ids) else set()


def _names_of_several_groups(logs: Logs) -> set[str]:
    """Older versions give each process's own number for a group, so two ranks can be the same member of "one"."""
    members: dict[tuple[str, int], set[str | None]] = {}
    for each in logs.timeouts:
        if each.member is not None and each.group:
            members.setdefault((each.group.lstrip(_OF_A_PART), each.member), set()).add(each.id)
    # One rank cannot make two calls under one number in one group.
    calls = {(each.id, each.sequence, each.operation, each.elements) for each in logs.timeouts if each.operation}
    has_twins = len({call[:2] for call in calls if call[0]}) < sum(bool(call[0]) for call in calls)
    is_unnamed = not any(each.group or each.is_world for each in logs.timeouts)
    return {"", *[WORLD] * (has_twins and is_unnamed), *(name for (name, _), ids in members.items() if len(ids) > 1)}


def _queue(each: LoggedOp | LoggedStatus, mixed: set[str]) -> str:
    if isinstance(each, LoggedOp) and each.source != "timeout":
        return FINGERPRINTS if each.source == "fingerprint" else LAUNCHES
    name = each.group.lstrip(_OF_A_PART) if each.group else WORLD
    queue = f"of {each.id}" if name in mixed else name if name == WORLD else f"group {name}"
    queue += f" call {each.operation} {each.elements}" if name == WORLD != queue and isinstance(each, LoggedOp) else ""
    return f"batches in {queue}" if isinstance(each, LoggedOp) and each.is_batch else queue


def is_named(queue: str | None) -> bool:
    """It is one group's, so that the ranks in it can be counted."""
    return queue == WORLD or (queue or "").startswith("group ")


def _add_op(record: Record, each: LoggedOp, queue: str, on_device: bool) -> None:
    is_transfer = each.operation in TRANSFERS
    op = Op(each.operation, elements=each.elements, is_transfer=is_transfer, queue=queue, sequence=each.sequence)
    op = replace(op, on_device=on_device and each.sequence is not None)
    record.ops.append(as_it_runs(op) if each.source == "timeout" else op)
    if each.source == "timeout" and each.sequence is not None and not (is_transfer or each.is_batch):
        # The watchdog gives up the oldest first.
        first = record.counts.get(queue, Count(each.sequence, each.sequence - 1))
        record.counts[queue] = Count(max(each.sequence, first.issued), min(each.sequence - 1, first.completed))


def _add_status(record: Record, status: LoggedStatus, queue: str) -> None:
    own = [op for op in record.ops if op.queue == queue]
    if status.completed is None or any(op.is_transfer for op in own):  # transfers put their own numbers there
        return
    known = record.counts.get(queue, Count(0, status.completed))
    issued = max(known.issued, status.issued or 0, status.started or 0, status.completed)
    record.counts[queue] = Count(issued, known.completed)
    if issued > status.completed and not own:
        operation = status.operation if status.started == status.completed + 1 else None
        record.ops.append(as_it_runs(Op(operation, on_device=True, queue=queue, sequence=status.completed + 1)))
