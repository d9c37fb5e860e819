"""The `if` at which the ranks went different ways, with other collectives on each."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.core.match import Mismatch
from hangdoc.diagnose.facts.alike import is_alike
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.history.calls import levels_of
from hangdoc.diagnose.facts.layout import stage_of
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.source.call_path import Level, conditions
from hangdoc.diagnose.source.guards import Guard
from hangdoc.diagnose.source.order import a_round_earlier, lead


@dataclass
class Branching:
    level: Level
    guard: Guard
    call: ast.Call  # that the ranks in `through` make
    through: list[RankState]
    others: list[RankState]


def on_the_stack(case: Case, involved: list[RankState], needs_other_calls: bool = False) -> Iterator[Branching]:
    for rank in (rank for rank in case.one_of_each_group if rank in involved and rank.state == "collective"):
        for level in reversed(case.call_path(rank).levels):
            for guard in level.guards:
                is_enough = not needs_other_calls or (
                    _arms_differ(case, level, guard) and not case.rank_tests.asks_for_rank(guard.test, level)
                )
                if level.call and is_enough and not is_alike(case, guard.test, level):
                    yield from _branch(case, rank, level, guard, level.call, involved)


def in_the_source(case: Case) -> Iterator[Branching]:
    """On a GPU the calls have returned, and only the values in the condition show who made which."""
    for rank in case.one_of_each_group:
        for level in reversed(case.call_path(rank).levels):
            start = level.loops[-1].lineno if level.loops else 0
            for call in level.scope.calls:
                if start < call.lineno <= level.line and case.syncs.through(call, level):
                    for guard in conditions(level.scope, call):
                        if _arms_differ(case, level, guard):
                            yield from _branch(case, rank, level, guard, call, [])


def in_the_records(case: Case, mismatch: Mismatch) -> Iterator[Branching]:
    """Of a job that has ended: one side's call is in a branch, and no other side's is."""
    for op, ids in mismatch.sides:
        elsewhere = [level for other, _ in mismatch.sides if other is not op for level in levels_of(case, other)]
        for level in levels_of(case, op):
            for guard in level.guards:
                is_shared = any(guard in other.guards for other in elsewhere)
                if (
                    level.call
                    and not is_shared
                    and _arms_differ(case, level, guard)
                    and not is_alike(case, guard.test, level)
                ):
                    through = [case.by_id[id] for id in ids]
                    yield Branching(
                        level, guard, level.call, through, [rank for rank in case.ranks if rank not in through]
                    )


def _arms_differ(case: Case, level: Level, guard: Guard) -> bool:
    if not isinstance(guard.node, ast.If) or guard.kind != "branch":
        return False
    return case.syncs.of(guard.node.body, level) != case.syncs.of(guard.node.orelse, level)


def _branch(
    case: Case, rank: RankState, level: Level, guard: Guard, call: ast.Call, involved: list[RankState]
) -> Iterator[Branching]:
    """An involved rank that is not in the arm did not take it. Any other counts only by its values."""
    through, others = [], []
    for each in case.readable:
        went = _went_through(case, each, rank, level, guard)
        if went or (went is None and each not in involved):
            through += [each] if went else []
        else:
            others.append(each)
    if case.layout.is_divided:
        through, others = _peers_among(case, through, others, involved)
    if through and others:
        yield Branching(level, guard, call, through, others)


def _peers_among(
    case: Case, through: list[RankState], others: list[RankState], involved: list[RankState]
) -> tuple[list[RankState], list[RankState]]:
    """Ranks that the calls do not set at odds count only in a stage whose own ranks went both ways."""
    if not involved and case.layout.splits_along_an_axis(through):
        return [], []
    parted = {*map(stage_of, through)} & {*map(stage_of, others)}
    ids = {rank.id for rank in involved}
    ours, theirs = ([rank for rank in side if rank.id in ids or stage_of(rank) in parted] for side in (through, others))
    return ours, theirs


def _went_through(case: Case, rank: RankState, reference: RankState, level: Level, guard: Guard) -> bool | None:
    path = case.call_path(rank)
    if own := path.level_in(level.scope):
        arms = {each.runs_when for each in own.guards if each.node is guard.node}
        if arms:
            return guard.runs_when in arms
    if lead(path, case.call_path(reference)).rounds:
        return None
    outcome = case.rank_tests.outcome(guard.test, level, rank, path.lookup_for(level))
    return None if outcome is None else outcome == guard.runs_when


def newcomers(case: Case, branch: Branching) -> list[RankState] | None:
    """The side that took the other arm one round earlier, where the condition is on the round."""
    changed = []
    for side, now in (
        (branch.through, branch.guard.runs_when),
        (branch.others, not branch.guard.runs_when),
    ):
        earlier = a_round_earlier(branch.level)
        outcomes = {case.rank_tests.outcome(branch.guard.test, branch.level, rank, earlier) for rank in side}
        if outcomes == {not now} and case.rank_tests.asks_for_rank(branch.guard.test, branch.level):
            changed.append(side)
    return changed[0] if len(changed) == 1 else None


def above(branch: Branching) -> list[Guard]:
    scope = branch.level.scope
    return conditions(scope, scope.statement_of(branch.guard.node))
