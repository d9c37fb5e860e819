"""The ranks that a cause outside the collectives holds up. Not all of them are in a known collective."""

from __future__ import annotations

import re

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.history.passes import RecordedDivergence, first_divergence
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.facts.local.lock_holders import awaited_lock, holding_rank
from hangdoc.diagnose.frameworks.pytorch import COMMUNICATES_NATIVELY, STORE_TYPES
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import OF_THE_GROUP, Role


def unrecognised_wait(case: Case, rank: RankState) -> str | None:
    if rank.state == "weights" and case.is_settled(rank):
        return "in the weight sync"
    if rank.waits or rank.state != "blocked" or not rank.frames or not case.is_settled(rank):
        return None
    frame = frameworks.innermost(rank.frames)
    known = frameworks.meaning(frame)
    if known and known.role is Role.AUTOGRAD:
        return "in backward"
    if known and known.operation == OF_THE_GROUP:
        return f"in {OF_THE_GROUP}"
    inside = next((name for file, name in COMMUNICATES_NATIVELY if file.match(frame.short_file)), None)
    if inside and rank.last and "futex" in rank.last.kernel_wait:
        return f"inside {inside}"
    words = re.findall(r"\w+", case.code.line_of(frame))
    variables = rank.variables[0]
    return "on the store" if any(variables[word].type in STORE_TYPES for word in words if word in variables) else None


def other_wait(case: Case, rank: RankState, awaited: set[str]) -> str | None:
    lock = awaited_lock(case, rank)
    holder = holding_rank(case, rank, lock)
    return (
        f"on the lock file {lock.path}" if lock and holder and holder.id in awaited else unrecognised_wait(case, rank)
    )


def held_up(case: Case, by: list[str]) -> list[RankState]:
    awaited = set(by)
    others = (rank for rank in case.readable if rank.id not in awaited)
    return [rank for rank in others if (rank.waits and case.is_settled(rank)) or other_wait(case, rank, awaited)]


@once_per_case
def all_held(case: Case) -> bool:
    """Each rank in sight waits for another, or is on its way out. So any cause lies in their collectives."""
    leaving = (rank.id for rank in case.readable if teardown_of(case, rank))
    waiting = held_up(case, [])
    held = {*leaving, *(rank.id for rank in waiting)}
    at_rest = case.settled and not any(rank.busy for rank in case.readable)
    return at_rest and bool(waiting) and len(held) == len(case.readable) > 1 and not case.dead


@once_per_case
def recorded_divergence(case: Case) -> RecordedDivergence | None:
    """Where the recorders say that the ranks parted, once the job has ended or come to rest in its collectives."""
    return first_divergence(case.snapshot, case.ranks) if case.has_ended or all_held(case) else None
