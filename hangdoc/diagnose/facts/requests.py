"""Which of a rank's open ops on the device it waits for. One that its code has only started need not hold it up."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import dropwhile

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.calls import in_a_transfer, op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.layout import in_a_schedule
from hangdoc.diagnose.facts.records import name_of, queue_of
from hangdoc.diagnose.frameworks.names import DEVICE_WAIT_IN_SOURCE, STARTS_A_REQUEST
from hangdoc.diagnose.model.ops import TRANSFERS, Key, Op
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import CALLS, Role
from hangdoc.diagnose.source.call_path import conditions
from hangdoc.diagnose.source.evaluate import truth
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syntax import called_name, last_line
from hangdoc.evidence.snapshot import Frame

_CALLS = (*CALLS, Role.WRAPPER)


def awaited(case: Case, rank: RankState) -> tuple[list[Op], set[Key] | None]:
    """The oldest, with the rest of its batch, and the later ops that it holds up. None is all of them."""
    ops = rank.record.on_device
    if not rank.record.is_in_order:
        return list({op.queue: op for op in reversed(ops)}.values()), set()
    for index, op in enumerate(ops):
        batch, later = (
            [each for each in ops if each.key == op.key],
            [each for each in ops[index:] if each.key != op.key],
        )
        if (site := _users_call(op.frames)) is None:
            return batch, _after_the_framework(rank, later)
        if (scope := case.code.scope(site.file, site.line)) is None:
            return batch, set()
        if (start := next(filter(_starts_a_request, scope.calls_at(site.line)), None)) is None:
            return batch, None
        if (waited := _wait_for(scope, start)) and _is_past(rank.frames, site, waited):
            is_at_once = not later or (later[0].frames and _is_past(later[0].frames, site, waited))
            return batch, None if is_at_once else set()
    return [], set()


def _after_the_framework(rank: RankState, later: list[Op]) -> set[Key]:
    """It joins its streams before it returns, so the user's next call and all after that wait for its ops."""
    found = {op.key for op in dropwhile(lambda op: not _users_call(op.frames), later)}
    if rank.state == "collective" and _users_call(rank.frames):  # the last that it issued, which may not be listed
        own = (queue_of(group) for group in rank.rank.process_groups if name_of(group) == op_of(rank).group)
        found |= {(queue, rank.record.counts[queue].issued, False) for queue in own if queue in rank.record.counts}
    return found


def _users_call(frames: Sequence[Frame]) -> Frame | None:
    """None for a framework's own op."""
    outside = (
        frame for frame in frames if frameworks.role(frame) not in _CALLS and frameworks.origin(frame) != "stdlib"
    )
    return caller if (caller := next(outside, None)) and frameworks.is_user_code(caller) else None


def _starts_a_request(call: ast.Call) -> bool:
    flags = (truth(each.value, lambda _: None) for each in call.keywords if each.arg == "async_op")
    return called_name(call) in STARTS_A_REQUEST or any(flag is not False for flag in flags)


def _wait_for(scope: Scope, start: ast.Call) -> int | None:
    """The line that is sure to wait for this request: by its name, or in a loop over the list that holds it."""
    statement = scope.statement_of(start)
    match statement:
        case ast.Assign(targets=[holder]) | ast.AugAssign(target=holder):
            names = {ast.unparse(each) for each in getattr(holder, "elts", [holder])}
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=holder, attr="append" | "extend"))):
            names = {ast.unparse(holder)}
        case _:
            names = set()
    for call in scope.calls:
        if isinstance(call.func, ast.Attribute) and call.func.attr == "wait" and last_line(call) >= start.lineno:
            loops = [each for node in scope.above(call) for each in getattr(node, "generators", [node])]
            over = [each.iter for each in loops if isinstance(each, ast.For | ast.comprehension)][:1]
            held = [node for each in (call.func.value, *over) for node in ast.walk(each)]
            is_its = any(node is start or (isinstance(node, ast.expr) and ast.unparse(node) in names) for node in held)
            if is_its and all(guard in conditions(scope, start) for guard in conditions(scope, call)):
                return call.lineno
    return None


def is_surely_awaited(case: Case, rank: RankState, op: Op) -> bool:
    """A framework may start a receive early, and a line that uses the CPU meanwhile looks like a wait for it."""
    if not op.is_transfer or _users_call(op.frames) or any(frame.function in TRANSFERS for frame in op.frames[:4]):
        return True
    frame = frameworks.innermost(rank.frames)
    reads_a_result = DEVICE_WAIT_IN_SOURCE.search(case.code.line_of(frame))
    in_a_wait = rank.state == "collective" or frameworks.role(frame) is Role.DEVICE_WAIT or bool(reads_a_result)
    return in_a_wait and (in_a_transfer(rank) or not in_a_schedule(rank))


def _is_past(frames: Sequence[Frame], site: Frame, waited: int) -> bool:
    """A line before the call's own is of a later round."""
    here = next((frame for frame in frames if (frame.file, frame.function) == (site.file, site.function)), None)
    return here is None or not site.line <= here.line < waited
