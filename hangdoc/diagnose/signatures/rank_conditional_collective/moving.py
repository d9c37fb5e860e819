"""Takes the calls that need every rank out of the branch, and leaves the printing and writing in it."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from itertools import groupby

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.lifting import CannotWriteError, as_written, lines_of, name_for, with_text
from hangdoc.diagnose.frameworks.names import REPORTS, SAVES_IF_TOLD, WRITES_A_FILE
from hangdoc.diagnose.model.result import Edit
from hangdoc.diagnose.signatures.rank_conditional_collective.gates import Gate, guarded_statements
from hangdoc.diagnose.source.bindings import is_the_model
from hangdoc.diagnose.source.evaluate import evaluate
from hangdoc.diagnose.source.guards import negated
from hangdoc.diagnose.source.syncs import imported_names
from hangdoc.diagnose.source.syntax import WAYS_OUT, called_name, find, last_line, names_in, stored


@dataclass
class _Part:
    is_shared: bool
    lines: list[str]  # without the statement's own margin


def moved(case: Case, gate: Gate, branch: ast.If, due: str | None) -> list[Edit]:
    """`due` is the rest of the condition, which all ranks still have to meet."""
    scope, leaves = gate.level.scope, gate.guard.kind == "exit"
    is_plain = not (case.code.is_an_elif(scope, branch) or branch.orelse) and gate.guard.runs_when is not leaves
    body = guarded_statements(gate)
    shared = _shared(case, gate, body)
    if not is_plain or gate.call not in scope.calls_in(*body) or (leaves and len(branch.body) > 1):
        raise CannotWriteError
    last = max(map(body.index, shared))
    body, rest = body[: last + 1], body[last + 1 :]
    if stored(*body) & names_in(branch.test):
        raise CannotWriteError
    own = f"if {as_written(case.code, scope, negated(branch.test) if leaves else branch.test)}:"
    margin = (case.code.line(scope.file, branch.lineno) or "")[: branch.col_offset]
    step = (case.code.line(scope.file, branch.body[0].lineno) or "")[branch.col_offset : branch.body[0].col_offset]
    step = step if step.isspace() else "    "
    parts, above = list[_Part](), last_line(branch if leaves else branch.test)
    for statement in body:
        is_shared = statement in shared
        made = _parts(case, gate, statement) if is_shared else [_Part(False, lines_of(case.code, scope, statement))]
        made[0].lines[:0] = [""] * (statement.lineno - above - 1)  # blank, or comments
        parts, above = [*parts, *made], last_line(statement)
    lines = []
    for is_shared, run in groupby(parts, lambda part: part.is_shared):
        opening = (due and f"if {due}:") if is_shared else own
        lines += [opening] if opening else []
        lines += [step * bool(opening and line) + line for part in run for line in part.lines]
    if rest and leaves:
        lines += lines_of(case.code, scope, branch)
    elif rest and parts[-1].is_shared:
        lines.append(own)
    return [Edit(scope.file, branch.lineno, above - branch.lineno + 1, [margin * bool(line) + line for line in lines])]


def into_the_helper(case: Case, gate: Gate, branch: ast.If, due: str | None) -> list[Edit]:
    """A helper that gathers and then writes is called by all, and tests the rank itself between the two."""
    code, scope, helper = case.code, gate.level.scope, gate.level.entering(gate.call, case.code)
    is_alone = [getattr(each, "value", None) for each in branch.body if isinstance(each, ast.Expr)] == [gate.call]
    is_plain = is_alone and not (branch.body[1:] or branch.orelse or due) and gate.guard.runs_when
    if not (helper and is_plain) or code.is_an_elif(scope, branch):
        raise CannotWriteError
    inner, body = helper.scope, helper.scope.node.body
    known = {*imported_names(code, inner), *["self"] * ast.unparse(gate.call.func).startswith("self.")}
    callers = [call for _, call in code.own_calls(inner.name)]
    last = max((at for at, each in enumerate(body) if case.syncs.of([each], helper)), default=len(body))
    made = case.syncs.reached(inner.calls_in(*body[: last + 1]), helper)
    writes_early = any(
        (WRITES_A_FILE.fullmatch(called_name(call)) or called_name(call) in SAVES_IF_TOLD)
        and not case.syncs.direct(call, level)
        for call, level in made
    )
    rest = {called_name(call) for call in inner.calls_in(*body[last + 1 :])}
    only_writes = rest and rest.isdisjoint(("train", "eval"))
    if callers != [gate.call] or not names_in(branch.test) <= known or writes_early or not only_writes:
        raise CannotWriteError
    leaves = [f"if {as_written(code, scope, negated(branch.test))}:", "    return"]
    freed = edits.replace_statement(code, scope, branch, lines_of(code, scope, branch.body[0]))
    return edits.merged([freed, edits.insert_after(code, inner, body[last], leaves)])


def outermost_for_all(case: Case, gate: Gate, statement: ast.stmt) -> list[ast.Call]:
    """The outermost of its calls that do."""
    calls = [call for call in gate.level.scope.calls_in(statement) if needs_all(case, gate, call)]
    return [call for call in calls if not any(other in gate.level.scope.above(call) for other in calls)]


def needs_all(case: Case, gate: Gate, call: ast.Call) -> bool:
    return call is gate.call or bool(case.syncs.through(call, gate.level))


def switches_mode(gate: Gate, statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=model, attr="eval" | "train"))):
            return is_the_model(evaluate(model, gate.level.lookup))
    return False


def _shared(case: Case, gate: Gate, body: list[ast.stmt]) -> list[ast.stmt]:
    """The statements with collectives, and those that make what they use."""
    found: list[ast.stmt] = []
    wanted: set[str] = set()
    for statement in reversed(body):
        calls = outermost_for_all(case, gate, statement)
        if calls or stored(statement) & wanted or switches_mode(gate, statement):
            found.append(statement)
            wanted |= names_in(*calls) if calls and _has_output(case, gate, statement) else names_in(statement)
        elif found and (_fills(statement, wanted) or find(WAYS_OUT, statement)):
            raise CannotWriteError
    return found


def _fills(statement: ast.stmt, wanted: set[str]) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=holder, attr=name))) if not REPORTS.fullmatch(name):
            return getattr(holder, "id", "") in wanted and name in ("append", "extend", "update", "add")
    targets = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
    return any(names_in(target) & wanted - {"self"} for target in targets)


def _has_output(case: Case, gate: Gate, statement: ast.stmt) -> bool:
    """Of its own, which every rank would then repeat. A helper's printing is the lesser evil."""
    match statement:
        case ast.Expr(value=ast.Call() as outer) if outermost_for_all(case, gate, statement) not in ([], [outer]):
            return True  # whatever takes the result
    for call, level in case.syncs.reached(gate.level.scope.calls_in(statement), gate.level):
        name, is_another = called_name(call), call is not gate.call
        prints = REPORTS.fullmatch(name) and level is gate.level and is_another
        writes = WRITES_A_FILE.fullmatch(name) or (name in SAVES_IF_TOLD and is_another)
        if (prints or writes) and not case.syncs.direct(call, level):
            return True
        if name in SAVES_IF_TOLD and level is not gate.level:
            return True
    return False


def _parts(case: Case, gate: Gate, statement: ast.stmt) -> list[_Part]:
    scope, calls = gate.level.scope, outermost_for_all(case, gate, statement)
    if told := [call for call in calls if called_name(call) in SAVES_IF_TOLD]:
        # It writes on every rank that is not told otherwise.
        test = gate.guard.test if gate.guard.runs_when else negated(gate.guard.test)
        keyword, value = SAVES_IF_TOLD[called_name(told[0])], as_written(case.code, scope, test)
        edit = edits.with_keyword(case.code, scope.file, told[0], keyword, value, in_place=True)
        if told[1:] or edit is None:
            raise CannotWriteError
        return [_Part(True, lines_of(case.code, scope, statement, edit))]
    if not _has_output(case, gate, statement):
        return [_Part(True, lines_of(case.code, scope, statement))]
    # As in `print(gather(loss))`: the call gets a line of its own.
    around = [node for call in calls for node in scope.above(call) if isinstance(node, ast.expr)]
    is_simple = isinstance(statement, ast.Expr) and all(
        isinstance(node, ast.Call | ast.Attribute | ast.Dict | ast.BinOp) for node in around
    )
    if len(calls) != 1 or not is_simple or not around or _has_output(case, gate, ast.Expr(calls[0])):
        raise CannotWriteError
    name = name_for(scope, calls[0])
    return [
        _Part(True, [f"{name} = {as_written(case.code, scope, calls[0])}"]),
        _Part(False, with_text(case.code, scope, statement, calls[0], name)),
    ]


def undecorated(case: Case, gate: Gate) -> list[Edit]:
    scope = gate.level.scope
    if any(_has_output(case, gate, statement) for statement in scope.node.body):
        return []
    return [Edit(scope.file, gate.guard.line, 1, [])]
