"""The fixes for a collective under a condition on each rank's own data."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence

from hangdoc.diagnose.facts import alike
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import branches, edits
from hangdoc.diagnose.fixes.lifting import (
    CannotWriteError,
    as_written,
    imported,
    lines_of,
    name_for,
    text_of,
    with_text,
)
from hangdoc.diagnose.frameworks.names import COMBINES_OBJECTS, COMBINES_VALUES
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.signatures.collective_mismatch import conditions
from hangdoc.diagnose.signatures.collective_mismatch.conditions import Branching
from hangdoc.diagnose.source.call_path import Level, value_given
from hangdoc.diagnose.source.evaluate import is_lacking, is_variable, operands
from hangdoc.diagnose.source.guards import guarded_by
from hangdoc.diagnose.source.syntax import called_name, find, last_line, names_in, stored

# These give one number: the first also of something empty.
_COUNTS = frozenset({"len", "sum", "any", "all", "bool", "numel"})
_SUMS_UP = _COUNTS | {"mean", "median", "std", "var", "max", "min", "norm", "item"}
_NEEDS_ITEMS = frozenset({"stack", "cat", "tensor", "as_tensor", "mean", "median", "std", "max", "min"})
_OF_PRESENCE = _COUNTS | {"size", "hasattr", "isinstance", "get"}
_RUNS_ONCE = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return, ast.Call, ast.keyword, ast.Attribute, ast.BinOp)
_ONE_SHAPE = "What it is given must have one shape on all ranks."
_BY_HAND = "A rank that has nothing gives zeros of the same shape and a count of 0, or an empty list to gather_object."


def fixes(case: Case, branch: Branching) -> list[Fix]:
    """Those that can be written come first."""
    level, guard = branch.level, branch.guard
    tested = _may_be_missing(case, branch)
    all_reach_it = all(alike.is_alike(case, outer.test, level) for outer in conditions.above(branch))
    found = []
    if _combines(case, branch) and not case.syncs.of(guard.other_arm, level):
        callee = ast.unparse(branch.call.func)
        needs = "" if COMBINES_OBJECTS.fullmatch(called_name(branch.call)) else _ONE_SHAPE
        written = _attempt(_hoisted, case, branch, tested) if all_reach_it else []
        cost = "One collective more on the ranks that had nothing to add."
        found.append(Fix(f"Call {callee}() on every rank.", needs if written else _BY_HAND, cost, written))
        if all_reach_it and not written and (written := _attempt(_if_all_have, case, branch, tested)):
            cost = "One tiny collective. Where one rank has nothing, no rank runs those lines."
            found.append(Fix(f"Call {callee}() only when every rank has something for it.", needs, cost, written))
    arms = [*guarded_by(level.scope, guard), *guard.other_arm] if isinstance(guard.node, ast.If) else [guard.node]
    if all_reach_it and not any(_uses(level, arms, tested)):  # a rank without the input cannot take another's path
        found.append(branches.decide_on_rank_0(case, level.scope, guard, f"line {guard.line}"))
    return sorted(found, key=lambda fix: not fix.edits)


def _attempt(
    write: Callable[[Case, Branching, ast.If, set[str]], list[Edit]], case: Case, branch: Branching, tested: set[str]
) -> list[Edit]:
    node = branch.guard.node
    if not isinstance(node, ast.If) or case.code.is_an_elif(branch.level.scope, node):
        return []
    try:
        return write(case, branch, node, tested)
    except CannotWriteError:
        return []


def _combines(case: Case, branch: Branching) -> bool:
    """Every rank brings a value of its own, so that none can decide for the others."""
    made = case.syncs.through(branch.call, branch.level) or [called_name(branch.call)]
    return all(
        COMBINES_VALUES.fullmatch(each) or COMBINES_OBJECTS.fullmatch(each) or each in ("gather", "reduce")
        for each in made
    )


def _parts(test: ast.expr, level: Level) -> list[ast.expr]:
    match test:
        case ast.BoolOp(values=values):
            return [part for value in values for part in _parts(value, level)]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _parts(operand, level)
        case ast.Compare(left=ast.Name() as left):
            return [test, *_parts(left, level)[1:]]
        case ast.Name(id=name) if isinstance(meant := level.assigned(name), ast.Compare | ast.Call):
            return [test, meant] if isinstance(meant, ast.Compare) or called_name(meant) in _OF_PRESENCE else [test]
    return [test]


def _asks_if_it_exists(nodes: Sequence[ast.expr]) -> bool:
    return bool(find((ast.Is, ast.IsNot, ast.In, ast.NotIn), *nodes))


def _counts_something(part: ast.expr) -> bool:
    """As `count > 0` may, of a list that the condition does not name."""
    return is_variable(part) or any(type(node.value) is int for node in find(ast.Constant, part))


def _may_be_missing(case: Case, branch: Branching) -> set[str]:
    """The variables of which the condition asks whether they are there, or hold anything."""
    level, found = branch.level, set[str]()
    for part in _parts(branch.guard.test, level):
        values = (case.call_path(rank).value(each, level) for each in operands(part) for rank in case.readable)
        words = {
            called_name(node) if isinstance(node, ast.Call) else getattr(node, "attr", "") for node in ast.walk(part)
        }
        asks = words & {*_OF_PRESENCE, "shape"} or is_variable(part) or _asks_if_it_exists([part])
        if (asks or any(map(is_lacking, values))) and not alike.is_alike(case, part, level):
            found |= {name for operand in operands(part) for name in names_in(operand)} - {"self"}
    if any(map(_counts_something, _parts(branch.guard.test, level))) and isinstance(branch.guard.node, ast.If):
        calls = level.scope.calls_in(*guarded_by(level.scope, branch.guard))
        for call in (call for call in calls if called_name(call) in _NEEDS_ITEMS and call.lineno <= branch.call.lineno):
            taken = call.args[:1] or [getattr(call.func, "value", call.func)]
            found |= {each.id for each in taken if isinstance(each, ast.Name)}
    # What was picked with one of them may be empty too.
    for store in (store for name in sorted(names_in(level.scope.node)) for store in level.scope.stores(name)):
        picks = find(ast.Subscript, value_given(level.scope, store) or store)
        if store.lineno < branch.guard.line and any(names_in(each.slice) & found for each in picks):
            found.add(store.id)
    return {name for name in found if not _is_a_number(name, branch)}


def _is_a_number(name: str, branch: Branching) -> bool:
    """Which every rank has, whatever it counts."""
    meant, value = branch.level.assigned(name), branch.level.lookup(name)
    orderings = find(ast.Compare, branch.guard.test)
    is_compared = any(
        ast.unparse(each.left) == name and isinstance(each.ops[0], ast.Gt | ast.GtE | ast.Lt | ast.LtE)
        for each in orderings
    )
    is_counted = isinstance(meant, ast.Call) and called_name(meant) in _COUNTS
    steps = (branch.level.scope.parents[store] for store in branch.level.scope.stores(name))
    is_counted |= any(isinstance(each, ast.AugAssign) and isinstance(each.value, ast.Constant) for each in steps)
    may_be_none = _asks_if_it_exists(_parts(branch.guard.test, branch.level))
    return not may_be_none and (is_compared or is_counted or (value is not None and value.kind in ("int", "float")))


def _uses(level: Level, nodes: Sequence[ast.AST], names: set[str]) -> Iterator[list[str]]:
    """For each use of these variables, the calls that it goes into, innermost first."""
    for node in find(ast.Name, *nodes):
        if node.id in names and isinstance(node.ctx, ast.Load):
            above = (each for each in level.scope.above(node) if isinstance(each, ast.Call | ast.Subscript | ast.BinOp))
            yield [*(called_name(each) if isinstance(each, ast.Call) else "" for each in above), ""]


def _up_to_the_last_collective(case: Case, branch: Branching) -> list[ast.stmt]:
    body = guarded_by(branch.level.scope, branch.guard)
    places = [at for at, each in enumerate(body) if case.syncs.of([each], branch.level)]
    if not places or branch.call not in branch.level.scope.calls_in(*body):
        raise CannotWriteError
    return body[: places[-1] + 1]


def _hoisted(case: Case, branch: Branching, node: ast.If, tested: set[str]) -> list[Edit]:
    """Plain assignments lead up to the collectives, and are right for an empty list too. They go before the `if`."""
    level, scope, leaves = branch.level, branch.level.scope, branch.guard.kind == "exit"
    *before, last = _up_to_the_last_collective(case, branch)
    call, *more = (each for each in level.scope.calls_in(last) if case.syncs.through(each, level))
    is_whole = getattr(last, "value", None) is call and (_only_assigns(last) or isinstance(last, ast.Expr))
    taken = [*before, last] if is_whole else before
    is_plain = all(
        _only_assigns(each) or (isinstance(each, ast.Expr) and case.syncs.of([each], level)) for each in before
    )
    around = [each for each in scope.above(call) if each is last or last in scope.above(each)]
    is_plain &= all(isinstance(each, _RUNS_ONCE) for each in around) and not more
    # Outside the branch they would overwrite what the other ranks go on with, or what the condition tests.
    overwrites = any(name in scope.parameters or scope.stores(name)[0].lineno < node.lineno for name in stored(*taken))
    overwrites |= isinstance(last, ast.Expr) and is_whole and bool(names_in(last) & names_in(node.test))
    is_there = not _asks_if_it_exists(_parts(node.test, level))
    is_safe = all(
        is_there and (into[0] in _COUNTS or COMBINES_OBJECTS.fullmatch(into[0]))
        for into in _uses(level, [*before, call], tested)
    )
    divisions = find(ast.BinOp, *before, call)
    is_safe &= not any(
        isinstance(each.op, ast.Div | ast.FloorDiv | ast.Mod) and names_in(each.right) for each in divisions
    )
    if not is_plain or overwrites or not is_safe or branch.guard.runs_when is leaves or (leaves and node.orelse):
        raise CannotWriteError
    lines = [line for each in taken for line in lines_of(case.code, scope, each)]
    rest = []
    if not is_whole:
        lines.append(f"{(name := name_for(scope, call))} = {as_written(case.code, scope, call)}")
        rest = with_text(case.code, scope, last, call, name)
    if leaves:
        lines += [*text_of(node).split("\n"), *rest]
    elif rest or last is not node.body[-1]:
        step = (case.code.line(scope.file, last.lineno) or "")[node.col_offset : last.col_offset]
        lines += [f"if {as_written(case.code, scope, node.test)}:", *(step + line for line in rest)]
    elif node.orelse:
        raise CannotWriteError
    margined = edits.insert_before(case.code, scope, node, lines).lines
    return [Edit(scope.file, node.lineno, last_line(last) - node.lineno + 1, margined)]


def _only_assigns(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and all(
        isinstance(each, ast.Name | ast.Tuple) for each in statement.targets
    )


def _if_all_have(case: Case, branch: Branching, node: ast.If, tested: set[str]) -> list[Edit]:
    """Only where the collective gets a summary of the data, whose size does not depend on how much a rank has."""
    level, scope = branch.level, branch.level.scope
    of_any_size = set(tested)
    for statement in _up_to_the_last_collective(case, branch):
        if any(_SUMS_UP.isdisjoint(into) for into in _uses(level, [statement], of_any_size)):
            if not all(map(COMBINES_OBJECTS.fullmatch, case.syncs.of([statement], level))):
                raise CannotWriteError
            of_any_size |= stored(statement)
    changed = edits.replace(case.code, scope.file, node.test, f"{'all' if branch.guard.runs_when else 'any'}(answers)")
    if changed is None or "answers" in names_in(scope.node) or _asks_if_it_exists(_parts(node.test, level)):
        raise CannotWriteError
    asks = [
        "answers = [None] * torch.distributed.get_world_size()",
        f"torch.distributed.all_gather_object(answers, bool({as_written(case.code, scope, node.test)}))",
    ]
    return edits.merged(
        [*imported(case.code, scope, "import torch"), edits.insert_before(case.code, scope, node, asks), changed]
    )
