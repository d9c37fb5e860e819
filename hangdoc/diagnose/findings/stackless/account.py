"""What one way in makes of the job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hangdoc.diagnose.core.graph import WaitGraph
from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts.describe import in_order, sentence, verb
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence.ranges import name_ranks

UNKNOWN, MISMATCH = "unknown", "collective-mismatch"
SAME_ORDER = "Every rank of a group must make the same collective calls, in the same order."
_MAX_TOLD = 4


@dataclass
class Account:
    claim: Claim
    finding: Finding | None = None


def lagging(graph: WaitGraph, name: Callable[[Op], str], evidence: Callable[[str, Op], str]) -> Account | None:
    """A rank may be behind in one group only because it waits in another. Those that wait nowhere are the cause."""
    unmet = {id: wait for id, wait in graph.waits.items() if wait.on - wait.assumed}
    if not unmet:
        return None
    one_of_each = {wait.op.queue: (id, wait.op) for id, wait in reversed(unmet.items())}
    told = [evidence(*pair) for pair in reversed(one_of_each.values())][:_MAX_TOLD]
    behind = {id for wait in unmet.values() for id in wait.on - wait.assumed}
    if not (last := in_order(behind - unmet.keys())):
        summary = f"{sentence(name_ranks(in_order(behind)))} are each ahead in one group and behind in another."
        finding = Finding(MISMATCH, "low", summary, SAME_ORDER, in_order(behind), evidence=told)
        return Account(
            Claim(Ground.UNCLEAR_WAIT, "The ranks seem to wait for each other in different groups."), finding
        )
    first = next(wait for wait in unmet.values() if not wait.on.isdisjoint(last))
    late, ahead = (
        [id for id in last if id in first.on],
        in_order(
            id
            for id, wait in unmet.items()
            if wait.op.queue == first.op.queue and wait.op.sequence == first.op.sequence
        ),
    )
    summary = (
        f"{sentence(name_ranks(late))} {verb(late, 'has', 'have')} not reached {name(first.op)}, "
        f"which {name_ranks(ahead)} {verb(ahead, 'has', 'have')} called."
    )
    explanation = "A rank that is behind may be slow, stuck, or on another path. Only its stack would say which."
    finding = Finding(UNKNOWN, "medium", summary, explanation, last, evidence=told)
    return Account(Claim(Ground.AWAITED, f"The other ranks wait for {name_ranks(last)}, which may yet come."), finding)
