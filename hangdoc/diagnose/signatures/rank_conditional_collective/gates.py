"""Conditions on the rank that keep some ranks from a call which needs them."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.facts.calls import in_a_transfer, op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.held_up import recorded_divergence
from hangdoc.diagnose.facts.history.calls import first_mismatch, levels_of
from hangdoc.diagnose.facts.hooks import asks_for_rank, hooks_of, lone_metric
from hangdoc.diagnose.facts.place_tests import asks_for_place, at_the_place_of
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.frameworks.names import COLLECTIVE_UNDER, COMBINES_VALUES
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.call_path import Level, conditions
from hangdoc.diagnose.source.evaluate import Lookup, evaluate, operands, truth
from hangdoc.diagnose.source.guards import Guard, guarded_by
from hangdoc.diagnose.source.rank_tests import first_rank_decorators
from hangdoc.diagnose.source.syncs import BACKWARD, FORWARD, is_torchs, may_have_run, may_run, names_a_group
from hangdoc.diagnose.source.syntax import called_name, names_in
from hangdoc.evidence.values import Value

_GATHERS = {Role.ZERO3_FETCH, Role.ZERO3_NEW_PASS, Role.FSDP_GATHER}


@dataclass
class Gate:
    level: Level
    guard: Guard
    call: ast.Call  # at that level
    inside: list[RankState]
    outside: list[RankState]
    passed: bool = False  # the ranks inside are no longer in the call
    certain: bool = True  # the condition was worked out for the ranks outside


def on_the_stack(case: Case) -> Iterator[Gate]:
    for rank in case.one_of_each_group:
        if in_a_transfer(rank) or not (rank.waits or rank.phase):
            continue
        gathers = bool(rank.roles & _GATHERS)
        for level in reversed(case.call_path(rank).levels):
            if level.call is None or (gathers and (level.in_model or _runs_a_part_of_the_model(level))):
                continue  # the ranks take different paths through the model, which has its own signatures
            guards = [guard for guard in level.guards if _asks_for_rank_or_place(case, guard, level)]
            guards += first_rank_decorators(level.scope)
            if guards and rank.state != "collective" and not gathers and not case.syncs.through(level.call, level):
                continue  # such as `print(loss.item())`, which waits for an earlier collective
            for guard in guards:
                if gate := _holding(case, rank, level, guard):
                    yield gate


def in_the_source(case: Case) -> Iterator[Gate]:
    """A call that has returned: on a GPU at once, and on the CPU if it was paired with another."""
    for rank in case.one_of_each_group:
        for own in (level for level in reversed(case.call_path(rank).levels) if not level.in_model):
            unreturned = own.call if rank.state == "collective" else None
            made = [call for call in own.scope.calls if call is not unreturned and may_have_run(call, own)]
            yield from _behind(case, made, own)
    for rank in case.one_of_each_group:
        for hook in hooks_of(case, rank):
            if not any(case.call_path(each).level_in(hook.scope) for each in case.one_of_each_group):
                yield from _behind(case, [call for call in hook.scope.calls if may_run(call, hook)], hook)


def _behind(case: Case, made: list[ast.Call], own: Level) -> Iterator[Gate]:
    for call, level in case.syncs.reached(made, own):
        made_with = case.syncs.direct(call, level)
        if made_with and not names_a_group(call, level) and _may_need_everyone(case, call, made_with):
            yield from _passed(case, call, level, own)


def of_a_metric(case: Case) -> Gate | None:
    """Lightning averages it later, where no frame of the user's is."""
    found = lone_metric(case)
    if not (found and isinstance(call := found.deed.node, ast.Call) and asks_for_rank(case, found.deed, found.guard)):
        return None
    inside, outside = (
        [case.by_id[rank.id] for rank in side if rank.id in case.by_id] for side in (found.logged_on, found.others)
    )
    gate = Gate(found.deed.level, found.guard, call, inside, outside, passed=not found.is_sure)
    return gate if inside and outside else None


def in_the_records(case: Case) -> Iterator[Gate]:
    """Of a job that has ended: the first call that differs came from a line that only those ranks get to."""
    mismatch = first_mismatch(case) if case.snapshot.exit_status else None
    for op, ids in mismatch.sides if mismatch else ():
        inside = [case.by_id[id] for id in ids]
        outside = [rank for rank in case.ranks if rank not in inside]
        for level in levels_of(case, op):
            if level.call is None or (recorded_divergence(case) and not case.syncs.through(level.call, level)):
                continue  # the ranks take different paths through the model, which has its own signatures
            for guard in (*level.guards, *first_rank_decorators(level.scope)):
                gate = Gate(level, guard, level.call, inside, outside)
                if guard.is_decorator or case.rank_tests.asks_for_rank(guard.test, level):
                    through = {_lets_through(case, rank, level, guard) for rank in outside}
                    gate.certain = guard.is_decorator or through == {False}
                    if True not in through and not _skips_a_step(case, gate) and not _is_answered(case, gate, op):
                        yield gate


def _asks_for_rank_or_place(case: Case, guard: Guard, level: Level) -> bool:
    if case.rank_tests.asks_for_rank(guard.test, level):
        return True
    if not case.layout.is_known:
        return False
    if asks_for_place(guard.test, level):
        return True
    # A setting that follows one coordinate, whatever it is called.
    for operand in (each for each in operands(guard.test) if not any(map(level.changes, names_in(each)))):
        read = split(case.readable, lambda rank: repr(case.call_path(rank).value(operand, level)))  # noqa: B023
        if case.layout.splits_along_an_axis(read[0]) and all(
            case.call_path(each[0]).value(operand, level) for each in read
        ):
            return True
    return False


def _may_need_everyone(case: Case, call: ast.Call, made_with: str) -> bool:
    """A model's passes and its state need only the ranks that share it. A library's own reduction knows its group."""
    if case.layout.is_known and COMBINES_VALUES.fullmatch(made_with):
        return is_torchs(call)
    return len(case.sharing_a_model) == 1 or made_with not in (FORWARD, BACKWARD, *COLLECTIVE_UNDER)


def _needed(case: Case, rank: RankState) -> list[RankState]:
    """By the call that it is in. In a job of groups, only those that are known to be."""
    if not case.layout.is_divided or (case.runs_ahead and not case.layout.is_known):
        return [each for each in case.readable if op_of(rank).includes(each.rank.rank)]
    wait = wait_graph(case).waits.get(rank.id)
    group = wait.among.in_sight if wait and wait.among else None
    is_met = wait and wait.may_end and not case.runs_ahead and not rank.ran_on_to
    if group is None:
        peers = next(part for part in case.sharing_a_model if any(each is rank for each in part.readable))
        return [] if is_met or not (rank.rank.replicas or rank.rank.zero3) else peers.readable
    return [] if is_met else [each for each in case.readable if each.id in group]


def _holding(case: Case, rank: RankState, level: Level, guard: Guard) -> Gate | None:
    assert level.call
    call = op_of(rank)
    inside = [each for each in case.readable if _is_inside(case, each, level, guard)]
    others = [each for each in _needed(case, rank) if each not in inside]
    through = {each.id: None if guard.is_decorator else _lets_through(case, each, level, guard) for each in others}
    outside = [each for each in others if not through[each.id]]
    gate = Gate(level, guard, level.call, inside, outside, certain=guard.is_decorator or False in through.values())
    skips_a_step = _skips_a_step(case, gate) or (rank.phase == "backward" and _in_a_loop(level, guard))
    return gate if outside and not skips_a_step and not _is_answered(case, gate, call) else None


def _passed(case: Case, call: ast.Call, level: Level, on_stack: Level) -> Iterator[Gate]:
    while True:
        for guard in conditions(level.scope, call):
            if not _asks_for_rank_or_place(case, guard, level):
                continue
            said = {rank.id: _outcome(case, rank, level, guard, level.steady) for rank in case.readable}
            outside = [rank for rank in case.readable if said[rank.id] is (not guard.runs_when)]
            gate = Gate(level, guard, call, [rank for rank in case.readable if rank not in outside], outside, True)
            if gate.inside and outside and not _skips_a_step(case, gate) and not _is_answered(case, gate, Op()):
                yield gate
        for guard in first_rank_decorators(level.scope):
            inside = [rank for rank in case.readable if rank.rank.rank == 0]
            if inside and (outside := [rank for rank in case.readable if rank not in inside]):
                yield Gate(level, guard, call, inside, outside, True)
        if level is on_stack or level.caller is None or level.entered_by is None:
            return
        call, level = level.entered_by, level.caller


def _runs_a_part_of_the_model(level: Level) -> bool:
    callee = evaluate(level.call.func, level.lookup) if level.call else None
    return callee is not None and bool(callee.path) and BACKWARD in map(called_name, level.scope.calls)


def _is_inside(case: Case, rank: RankState, level: Level, guard: Guard) -> bool:
    own = case.call_path(rank).level_in(level.scope)
    return own is not None and (guard.is_decorator or guard in own.guards)


def _lets_through(case: Case, rank: RankState, level: Level, guard: Guard) -> bool | None:
    # With the settings of a rank that is inside: this one may have left the function, or gone on to another step.
    outcome = _outcome(case, rank, level, guard, level.lookup)
    return None if outcome is None else outcome == guard.runs_when


def _outcome(case: Case, rank: RankState, level: Level, guard: Guard, lookup: Lookup) -> bool | None:
    """A place in the mesh does not follow from the rank's number, so there its own variables have to tell."""
    if not case.layout.is_known:
        return case.rank_tests.outcome(guard.test, level, rank, lookup)
    own = case.call_path(rank).lookup_for(level)

    def as_on_that_rank(name: str) -> Value | None:
        return lookup(name) if level.changes(name) else own(name)

    said = truth(at_the_place_of(rank, guard.test), as_on_that_rank)
    if said is None and not asks_for_place(guard.test, level):
        return case.rank_tests.outcome(guard.test, level, rank, as_on_that_rank)
    return said


def _in_a_loop(level: Level, guard: Guard) -> bool:
    return bool(level.scope.loops_above(guard.node)) or level.is_called_in_a_loop


def guarded_statements(gate: Gate) -> list[ast.stmt]:
    guard, scope = gate.guard, gate.level.scope
    if guard.is_decorator:
        return scope.node.body
    if not isinstance(guard.node, ast.If):
        return [scope.statement_of(gate.call)]
    return guarded_by(scope, guard)


def _skips_a_step(case: Case, gate: Gate) -> bool:
    """Then the ranks that it keeps out are at fault, for running fewer steps."""
    level, guard = gate.level, gate.guard
    if guard.is_decorator or not _in_a_loop(level, guard):
        return False
    guarded = case.syncs.of(guarded_statements(gate), level)
    loops = level.scope.loops_above(guard.node)
    if guard.kind != "exit" or not loops:
        return BACKWARD in guarded
    leaves = not isinstance(guard.other_arm[-1], ast.Continue)
    return leaves or BACKWARD in guarded or len(guarded) == len(case.syncs.of(loops[0].body, level))


def _is_answered(case: Case, gate: Gate, call: Op) -> bool:
    """The ranks outside have collectives of their own: in the other arm, or under the opposite condition."""
    level, scope = gate.level, gate.level.scope
    ours = Counter(case.syncs.of(guarded_statements(gate), level))
    if not case.syncs.through(gate.call, level):
        ours[call.operation or ""] += 1
    theirs = Counter(case.syncs.of(gate.guard.other_arm, level))
    if theirs and (theirs - ours or not ours - theirs):
        return True
    for other in scope.calls:
        if other is not gate.call and called_name(other) == called_name(gate.call) and not theirs:
            guards = [each for each in conditions(scope, other) if case.rank_tests.asks_for_rank(each.test, level)]
            if guards and all(_lets_through(case, gate.outside[0], level, each) for each in guards):
                return True
    return False
