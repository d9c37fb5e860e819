"""Which of a rank's open ops on the device it waits for. One that its code has only started need not hold it up."""

from __future__ import annotations

import ast
from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.frameworks.names import STARTS_A_REQUEST
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.evaluate import truth
from hangdoc.diagnose.source.index import Scope, called_name
from hangdoc.evidence.snapshot import Frame

_CALLS = (Role.COLLECTIVE, Role.POINT_TO_POINT, Role.WRAPPER)


def awaited(case: Case, rank: RankState) -> list[Op]:
    """The oldest, with the rest of its batch. Where their order is not known, the oldest of each queue."""
    ops = rank.record.on_device
    if not rank.record.is_in_order:
        return list({op.queue: op for op in reversed(ops)}.values())
    for index, op in enumerate(ops):
        batch = [
            each
            for each in ops
            if (each.queue, each.sequence, each.is_transfer) == (op.queue, op.sequence, op.is_transfer)
        ]
        site = _users_call(op)
        if site is None:
            # A framework joins its streams before it returns to the user's code. A pipeline's transfers stay open.
            has_returned = not op.is_transfer and any(map(_users_call, ops[index:]))
            return [replace(each, holds_up_the_rest=has_returned) for each in batch]
        if (scope := case.code.scope(site.file, site.line)) is None:
            return batch
        if not any(map(_starts_a_request, scope.calls_at(site.line))):
            return [replace(each, holds_up_the_rest=True) for each in batch]
        if (waited := _wait_after(scope, site.line)) and _is_past(rank.frames, site, waited):
            following = next((each for each in ops[index:] if each not in batch), None)
            holds_up = following is None or (bool(following.frames) and _is_past(following.frames, site, waited))
            return [replace(each, holds_up_the_rest=holds_up) for each in batch]
    return []


def _users_call(op: Op) -> Frame | None:
    """None for a framework's own op."""
    outside = (
        frame for frame in op.frames if frameworks.role(frame) not in _CALLS and frameworks.origin(frame) != "stdlib"
    )
    return caller if (caller := next(outside, None)) and frameworks.is_user_code(caller) else None


def _starts_a_request(call: ast.Call) -> bool:
    flags = (truth(each.value, lambda _: None) for each in call.keywords if each.arg == "async_op")
    return called_name(call) in STARTS_A_REQUEST or any(flag is not False for flag in flags)


def _wait_after(scope: Scope, line: int) -> int | None:
    return next(
        (call.lineno for call in scope.calls if called_name(call) == "wait" and (call.end_lineno or 0) >= line), None
    )


def _is_past(frames: list[Frame] | tuple[Frame, ...], site: Frame, waited: int) -> bool:
    """A line before the call's own is of a later round."""
    here = next((frame for frame in frames if (frame.file, frame.function) == (site.file, site.function)), None)
    return here is None or not site.line <= here.line < waited
