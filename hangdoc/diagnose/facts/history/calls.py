"""The first collective of a group at which the agents' records differ."""

from __future__ import annotations

from hangdoc.diagnose.core import match
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.source.call_path import Level
from hangdoc.evidence.history import OF_ONE_SIZE, IssuedOp

# On the CPU a call that does not match blocks or fails. If every rank went on for longer, C++ made up the difference,
# as it does under DDP's Join.
_LAST_CALLS = 3


def first_mismatch(case: Case) -> match.Mismatch | None:
    made = [
        (rank.id, _as_op(case, call)) for rank in case.ranks if rank.rank.history for call in rank.rank.history.calls
    ]
    last = {(id, op.queue): op.sequence or 0 for id, op in made}
    for found in match.mismatches(made):
        since = min(last[id, op.queue] - (op.sequence or 0) for op, ids in found.sides for id in ids)
        if since < _LAST_CALLS or case.runs_ahead:
            return found
    return None


def levels_of(case: Case, op: Op) -> list[Level]:
    """Only the innermost of the user's lines is recorded. Its caller is known if the function has no other."""
    if not op.frames or (scope := case.code.scope_of(op.frames[0])) is None:
        return []
    callers = case.code.own_calls(scope.name)
    if len(callers) != 1:
        return [Level(scope, op.frames[0].line, {}, {}, in_a_trainer=not callers)]
    outer = Level(callers[0][0], callers[0][1].lineno, {}, {}, beneath={scope.name})
    return [Level(scope, op.frames[0].line, {}, {}, outer, callers[0][1]), outer]


def _as_op(case: Case, call: IssuedOp) -> Op:
    # NCCL gathers tensors of different sizes.
    is_compared = call.operation in OF_ONE_SIZE and not (case.on_gpus and call.operation == "all_gather")
    site = case.snapshot.sites[call.site : call.site + 1] if call.site is not None else []
    elements, frames = call.elements if is_compared else None, tuple(site)
    return Op(call.operation, elements=elements, queue=call.group, sequence=call.number, frames=frames)
