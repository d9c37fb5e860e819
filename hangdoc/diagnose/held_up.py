"""The ranks that a cause outside the collectives holds up. Not all of them are in a known collective."""

from __future__ import annotations

import re

from hangdoc.diagnose import findings, meaning
from hangdoc.diagnose.case import Case, once_per_case
from hangdoc.diagnose.describe import conjugate, named
from hangdoc.diagnose.history.passes import Parted, first_parting
from hangdoc.diagnose.host.lock_holders import awaited_lock, holding_rank
from hangdoc.diagnose.leaving import teardown_of
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.meaning.lifecycle import COMMUNICATES_NATIVELY, OF_THE_GROUP, STORE_TYPES
from hangdoc.diagnose.result import Link
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.ranges import name_ranks


def unrecognised_wait(case: Case, rank: RankState) -> str | None:
    if rank.waits or rank.state != "blocked" or not rank.frames or not case.is_settled(rank):
        return None
    frame = meaning.innermost(rank.frames)
    known = meaning.meaning(frame)
    if known and known.role is Role.AUTOGRAD:
        return "in backward"
    if known and known.operation == OF_THE_GROUP:
        return f"in {OF_THE_GROUP}"
    inside = next((name for file, name in COMMUNICATES_NATIVELY if file.match(frame.short_file)), None)
    if inside and rank.last and "futex" in rank.last.kernel_wait:
        return f"inside {inside}"
    words = re.findall(r"\w+", case.code.line(frame.file, frame.line) or "")
    variables = rank.variables[0]
    return "on the store" if any(variables[word].type in STORE_TYPES for word in words if word in variables) else None


def _other_wait(case: Case, rank: RankState, awaited: set[str]) -> str | None:
    lock = awaited_lock(case, rank)
    holder = holding_rank(case, rank, lock)
    return (
        f"on the lock file {lock.path}" if lock and holder and holder.id in awaited else unrecognised_wait(case, rank)
    )


def held_up(case: Case, by: list[str]) -> list[RankState]:
    awaited = set(by)
    others = (rank for rank in case.readable if rank.id not in awaited)
    return [rank for rank in others if (rank.waits and case.is_settled(rank)) or _other_wait(case, rank, awaited)]


@once_per_case
def all_held(case: Case) -> bool:
    """Each rank in sight waits for another, or is on its way out. So any cause lies in their collectives."""
    leaving = (rank.id for rank in case.readable if teardown_of(case, rank))
    waiting = held_up(case, [])
    held = {*leaving, *findings.ids(waiting)}
    at_rest = case.settled and not any(rank.busy for rank in case.readable)
    return at_rest and bool(waiting) and len(held) == len(case.readable) > 1 and not case.dead


@once_per_case
def recorded_parting(case: Case) -> Parted | None:
    """Where the recorders say that the ranks parted, once the job has ended or come to rest in its collectives."""
    return first_parting(case.snapshot, case.ranks) if case.has_ended or all_held(case) else None


def chain_start(case: Case, by: list[str]) -> list[Link]:
    places: dict[str, list[RankState]] = {}
    awaited = set(by)
    told = case.graph.waits if case.layout.is_divided else {}
    for rank in held_up(case.whole, by):
        if rank.id not in told and (where := _other_wait(case.whole, rank, awaited)):
            places.setdefault(where, []).append(rank)
    return findings.waiters(case, by) + [
        findings.link(ranks, f"{verb(ranks, 'waits', 'wait')} for {name_ranks(by)}, {where}")
        for where, ranks in places.items()
    ]


def while_they_wait(case: Case, by: list[str]) -> str:
    """The end of a summary."""
    others = held_up(case.whole, by)
    return f", while {named(others)} {verb(others, 'waits', 'wait')}." if others else "."


def verb(ranks: list[RankState], singular: str, plural: str) -> str:
    return conjugate(findings.ids(ranks), singular, plural)
