"""When a hung job may be ended without the user's word. That cannot be undone, so it needs more than a report."""

from __future__ import annotations

import math

from hangdoc.diagnose.facts import timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.pipeline import claims
from hangdoc.diagnose.pipeline.cluster import crowds
from hangdoc.evidence.snapshot import Snapshot

# After a timeout, torchrun gives the ranks 30 s. NCCL's watchdog first waits a minute for its dumps.
_CPU_GRACE_SECONDS, _GPU_GRACE_SECONDS = 35.0, 120.0


def allowed_in(snapshot: Snapshot) -> float:
    """Seconds from now, if nothing moves until then. Infinite for never."""
    if snapshot.stall_seconds is not None:
        return 0.0
    case = Case(crowds.folded(snapshot))
    if case.unseen:
        return math.inf
    if claims.is_proven(case) or all(teardown_of(case, rank) for rank in case.ranks):
        return 0.0
    grace = _GPU_GRACE_SECONDS if case.on_gpus else _CPU_GRACE_SECONDS
    return max(0.0, timeouts.seconds_left(case) + grace)
