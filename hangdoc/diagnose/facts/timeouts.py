"""The collectives' timeout that is in force, and the stall time, which has to come first."""

from __future__ import annotations

import math

from hangdoc.diagnose.facts import engines
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.rank import RankState
from hangdoc.evidence.snapshot import Snapshot

MINIMUM_STALL_SECONDS = 600.0
_PAUSE_FACTOR = 3
_SECONDS_TO_REPORT = 20.0  # to notice a rest, and to look at it


def _of(rank: RankState) -> float:
    """Each group has its own. A wait that no group's status shows, as gloo's recv, gets the longest."""
    known = [(group.timeout_seconds, group) for group in rank.rank.process_groups if group.timeout_seconds]
    longest = max((seconds for seconds, _ in known if rank.state == "collective"), default=math.inf)
    return min((seconds for seconds, group in known if group.has_an_open_call), default=longest)


def in_force(case: Case) -> float:
    """Infinite where none is, or none is known."""
    return min((_of(rank) for rank in case.ranks if case.is_settled(rank)), default=math.inf)


def seconds_left(case: Case) -> float:
    """At most: a wait begins before hangdoc sees it."""
    limits = ((rank, min(_of(rank), engines.limit_of(rank, only_of_a_step=True))) for rank in case.ranks)
    return min((limit - rank.still_seconds for rank, limit in limits if case.is_settled(rank)), default=math.inf)


def of_the_engine(case: Case, only_of_a_step: bool = False) -> float:
    return min((engines.limit_of(rank, only_of_a_step) for rank in case.ranks), default=math.inf)


def stall_seconds(case: Case) -> float:
    return stall_seconds_before(min(in_force(case.whole), of_the_engine(case.whole)), case.snapshot)


def has_stalled(case: Case) -> bool:
    return case.quiet_seconds >= stall_seconds(case)


def stall_seconds_before(timeout: float, snapshot: Snapshot) -> float:
    """A timeout that fires first takes the evidence with it."""
    if snapshot.stall_seconds is not None:
        return snapshot.stall_seconds
    in_time = max(timeout / 2, min(timeout - _SECONDS_TO_REPORT, 0.9 * timeout))
    return min(max(MINIMUM_STALL_SECONDS, _PAUSE_FACTOR * snapshot.longest_pause_seconds), in_time)
