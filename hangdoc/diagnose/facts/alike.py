"""Whether a condition says the same on every rank, and the values that show that it did not."""

from __future__ import annotations

import ast

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.frameworks.names import ALIKE_ON_ALL_RANKS
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import DecidingValue
from hangdoc.diagnose.source.call_path import Level, conditions, value_given
from hangdoc.diagnose.source.evaluate import evaluate, operands, show
from hangdoc.diagnose.source.guards import Guard
from hangdoc.diagnose.source.order import counter_of, lead, tallies_of
from hangdoc.diagnose.source.syntax import Loop, called_name, find, names_in

_MAX_DEPTH = 4
_PURE = {"len", "int", "bool", "min", "max", "range", "get", "getattr", "hasattr", "isinstance", *ALIKE_ON_ALL_RANKS}


def is_alike(case: Case, test: ast.expr, level: Level, depth: int = 0) -> bool:
    """It is made of counters and settings: not of the rank, its data, its clock or its luck."""
    calls = map(called_name, find(ast.Call, test))
    if depth > _MAX_DEPTH or not _PURE.issuperset(calls) or case.rank_tests.asks_for_rank(test, level):
        return False
    return all(_is_alike_variable(case, operand, level, depth) for operand in operands(test))


def _is_alike_variable(case: Case, operand: ast.expr, level: Level, depth: int) -> bool:
    name, scope = _root(operand), level.scope
    loops = [node for node in scope.parents if isinstance(node, Loop)]
    if name in map(counter_of, loops):
        return True
    if any(name in tallies_of(loop) for loop in loops):
        guards = (guard for store in scope.stores(name) for guard in conditions(scope, scope.statement_of(store)))
        own = (guard.test for guard in guards if guard.kind == "branch" and name not in names_in(guard.test))
        return all(is_alike(case, test, level, depth + 1) for test in own)
    if level.caller and not scope.stores(name) and (given := level.argument(name)) and isinstance(operand, ast.Name):
        return is_alike(case, given, level.caller, depth + 1)
    here = evaluate(operand, level.lookup)
    if getattr(operand, "attr", "") in ALIKE_ON_ALL_RANKS:
        return True
    if len(values_of(case, operand, level, case.readable)) > 1 or (here and here.kind == "tensor"):
        return False
    repeated = level.changes(name) or level.is_called_in_a_loop
    if repeated and scope.stores(name):
        values = (value_given(scope, store) for store in scope.stores(name))
        return all(value and is_alike(case, value, level, depth + 1) for value in values)
    return not level.changes(name) or (here is not None and here.kind in ("int", "str"))


def _root(operand: ast.expr) -> str:
    while isinstance(operand, ast.Attribute | ast.Subscript | ast.Call):
        operand = operand.func if isinstance(operand, ast.Call) else operand.value
    return operand.id if isinstance(operand, ast.Name) else ""


def values_of(case: Case, expression: ast.expr, level: Level, ranks: list[RankState]) -> dict[str, list[str]]:
    read = ((case.call_path(rank).value(expression, level), rank.id) for rank in ranks)
    return by_key((show(each), id) for each, id in read if each and (each.kind != "object" or each.length is not None))


def differing(case: Case, test: ast.expr, level: Level, ranks: list[RankState]) -> list[DecidingValue]:
    """The variables of a condition that differ among the ranks in the first one's round."""
    ranks = [rank for rank in ranks if not lead(case.call_path(rank), case.call_path(ranks[0])).rounds]
    found = {ast.unparse(operand): values_of(case, operand, level, ranks) for operand in operands(test)}
    return [
        DecidingValue(text, [(ids, value) for value, ids in shown.items()])
        for text, shown in found.items()
        if len(shown) > 1
    ]


def deciding_values(
    case: Case, guard: Guard, level: Level, through: list[RankState], others: list[RankState]
) -> list[DecidingValue]:
    """The variables that differ between those whom it let through and the others, or else just its outcomes."""
    if values := differing(case, guard.test, level, [*through, *others]):
        return values
    true_on, false_on = (through, others) if guard.runs_when else (others, through)
    sides = [([rank.id for rank in ranks], word) for ranks, word in ((true_on, "true"), (false_on, "false")) if ranks]
    return [DecidingValue(ast.unparse(guard.test), sides)]
