"""The first collective of a group at which the agents' records differ."""

from __future__ import annotations

from hangdoc.diagnose.core import match
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.ops import Op
from hangdoc.evidence.history import OF_ONE_SIZE, IssuedOp
from hangdoc.evidence.snapshot import as_frames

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


def _as_op(case: Case, call: IssuedOp) -> Op:
    # NCCL gathers tensors of different sizes.
    is_compared = call.operation in OF_ONE_SIZE and not (case.on_gpus and call.operation == "all_gather")
    site = case.snapshot.sites[call.site : call.site + 1] if call.site is not None else []
    elements, frames = call.elements if is_compared else None, tuple(as_frames(site))
    return Op(call.operation, elements=elements, queue=call.group, sequence=call.number, frames=frames)
