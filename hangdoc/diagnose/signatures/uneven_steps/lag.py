"""Who is still in a round of a loop that others have left behind."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.facts.calls import op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.frameworks import meaning
from hangdoc.diagnose.frameworks.names import BACKWARD_CALLS
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Meaning, Role
from hangdoc.diagnose.source.call_path import Level
from hangdoc.diagnose.source.evaluate import evaluate, operands
from hangdoc.diagnose.source.order import lead, round_in
from hangdoc.diagnose.source.syncs import BACKWARD
from hangdoc.diagnose.source.syntax import Loop, called_name, last_line

_FRAMEWORK_STEPS = {Meaning(Role.FRAMEWORK_STEP), Meaning(Role.TRAINER_STEP, "training")}


@dataclass
class Lag:
    stepping: list[RankState]  # the first is the one whose loop this is
    gone: list[RankState]
    level: Level | None = None  # None where the loop is a framework's
    loop: Loop | None = None
    left: bool = True  # out of the loop, and not just further on in it
    same_round: bool = False


def lags(case: Case) -> Iterator[Lag]:
    """The innermost loops of ranks in a training step first."""
    for rank in sorted(case.one_of_each_group, key=lambda rank: rank.phase is None):
        if lag := _in_a_frameworks_loop(case, rank):
            yield lag
        for level in reversed(case.call_path(rank).levels):
            for loop in reversed(level.loops) if not level.in_model else ():
                lag = _in_own_loop(case, rank, level, loop)
                if lag and _needs_the_others(case, rank, level, loop) and _is_of_steps(case, level, loop):
                    yield from () if _left_an_outer_loop(case, lag, level, loop) else [lag]


def _needs_the_others(case: Case, rank: RankState, level: Level, loop: Loop) -> bool:
    in_a_step = rank.state == "collective" or rank.phase == "backward" or _is_in_a_frameworks_step(rank)
    return in_a_step or bool(rank.roles & {Role.ZERO3_FETCH, Role.FSDP_GATHER} or case.syncs.of([loop], level))


def _around(level: Level, loop: Loop) -> list[tuple[Level, Loop]]:
    loops = ((outer, each) for outer in level.outwards() for each in outer.loops)
    return [(outer, each) for outer, each in loops if outer is not level or each.lineno < loop.lineno]


def _left_an_outer_loop(case: Case, lag: Lag, level: Level, loop: Loop) -> bool:
    """Then it never began this round of that, and this loop is not at fault."""
    for outer, each in _around(level, loop):
        own = case.call_path(lag.gone[0]).level_in(outer.scope)
        if own is None or each not in own.loops:
            theirs, ours = round_in(each, own) if own else None, round_in(each, outer)
            if theirs < ours if theirs is not None and ours is not None else round_in(loop, level) == 0:
                return True
    return False


def _is_of_steps(case: Case, level: Level, loop: Loop) -> bool:
    """And not of metrics or parameters."""
    values = [
        evaluate(operand, level.lookup) for operand in operands(loop.iter if isinstance(loop, ast.For) else loop.test)
    ]
    if trains(case, level, loop) or any(value and "Loader" in value.type for value in values):
        return True
    outermost = loop is level.loops[0] and not level.is_called_in_a_loop
    runs_the_model = any(
        inner.in_model
        for rank in case.one_of_each_group
        for inner in case.call_path(rank).levels
        if level in inner.outwards()
    )
    return (outermost or runs_the_model) and not any(value and value.kind == "mapping" for value in values)


def trains(case: Case, level: Level, node: ast.AST) -> bool:
    return BACKWARD in case.syncs.of([node], level)


def _in_own_loop(case: Case, rank: RankState, level: Level, loop: Loop) -> Lag | None:
    path, call = case.call_path(rank), op_of(rank)
    around = [each for _, each in _around(level, loop)]
    gone, in_loop, same_round = [], False, False
    for other in (each for each in case.readable if call.includes(each.rank.rank)):
        own = case.call_path(other).level_in(level.scope)
        by = lead(case.call_path(other), path)
        if own is None or loop not in own.loops or by.loop in around:
            # In an outer loop without a counter, a rank that is elsewhere has been through this one.
            if by.ahead or not by.counted or teardown_of(case, other):
                gone.append(other)
        elif by.rounds > 0 and by.loop is loop:
            gone.append(other)
            in_loop = True
        elif not by.rounds and _has_overtaken(case, other, own, rank, level, loop):
            gone.append(other)
            in_loop = same_round = True
    return Lag(_stepping(case, rank, gone), gone, level, loop, not in_loop, same_round) if gone else None


def _stepping(case: Case, rank: RankState, gone: list[RankState]) -> list[RankState]:
    return [rank, *(other for other in case.readable if other is not rank and other not in gone)]


def _has_overtaken(case: Case, other: RankState, own: Level, rank: RankState, level: Level, loop: Loop) -> bool:
    """It is past the step that `rank` is in. A round's number says nothing of the steps that were skipped."""
    if rank.phase is None or other.phase is not None:
        return False
    calls = level.scope.calls_in(loop)
    steps = [call for call in calls if called_name(call) in {*BACKWARD_CALLS, "step"} or trains(case, level, call)]
    return bool(steps) and own.line > max(map(last_line, steps)) >= level.line


def _is_in_a_frameworks_step(rank: RankState) -> bool:
    return not _FRAMEWORK_STEPS.isdisjoint(map(meaning, rank.frames))


def _in_a_frameworks_loop(case: Case, rank: RankState) -> Lag | None:
    if not _is_in_a_frameworks_step(rank) or (rank.phase is None and rank.state != "collective"):
        return None
    gone = []
    for other in case.readable:
        if other.rank.trainer and rank.rank.trainer and other.rank.trainer.epochs < rank.rank.trainer.epochs:
            continue  # it is behind, in something that ends an epoch
        by = lead(case.call_path(other), case.call_path(rank))
        # Its counter has stopped short and its line is later, or it has left the function that has the counter.
        further = by.lines > 0 and (by.rounds < 0 or Role.TRAINER_STEP not in other.roles)
        if not _is_in_a_frameworks_step(other) and (further or by.rounds > 0 or teardown_of(case, other)):
            gone.append(other)
    return Lag(_stepping(case, rank, gone), gone) if gone else None
