"""Gets the other ranks to make the call, and keeps printing and writing where they were."""

from __future__ import annotations

import ast
import copy

from hangdoc.diagnose.facts.alike import is_alike
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.frameworks.names import WRITES_A_FILE
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.signatures.rank_conditional_collective.gates import Gate, guarded_statements
from hangdoc.diagnose.source.bindings import is_the_model
from hangdoc.diagnose.source.evaluate import evaluate, is_lacking
from hangdoc.diagnose.source.guards import names_in, negated
from hangdoc.diagnose.source.index import called_name, holds, last_line
from hangdoc.diagnose.source.syncs import calls_in
from hangdoc.evidence.values import MASK

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class _CannotWriteError(Exception):
    pass


def for_gate(case: Case, gate: Gate) -> list[Fix]:
    callee = ast.unparse(gate.call.func)
    written = _edits(case, gate)
    advice = "Take off the decorator, and test the rank around the printing or writing alone."
    if not gate.is_decorator:
        advice = (
            "Move it out of the branch, and keep only the printing or writing there. "
            "If the condition also depends on a rank's own data, broadcast the decision first."
        )
    every_rank = Fix(
        f"Call {callee}() on every rank.",
        "" if written else advice,
        "None: the other ranks were only waiting.",
        edits=written,
    )
    alone = Fix(
        "Or evaluate on this rank alone through the model's `.module`, which DDP does not sync.",
        "",
        "The other ranks idle, and their timeout runs.",
    )
    only_syncs_buffers = (
        case.syncs.kinds == {"ddp"} and Role.MODULE_CALL in gate.inside[0].roles and not gate.level.in_model
    )
    return [every_rank, alone] if only_syncs_buffers else [every_rank]


def _edits(case: Case, gate: Gate) -> list[Edit]:
    if not isinstance(gate.guard.node, ast.If) or _is_beyond_the_others(case, gate):
        return []
    for way in (_mirrored, _split):
        try:
            return way(case, gate, gate.guard.node, _rest_of_the_condition(case, gate))
        except _CannotWriteError:
            continue
    return []


def _is_beyond_the_others(case: Case, gate: Gate) -> bool:
    """They lack what the call uses, or may not pass the list that the root does."""
    theirs = case.call_path(gate.outside[0]).lookup_for(gate.level)
    used = names_in(gate.call) - _stored_by(guarded_statements(gate))
    lacking = any(is_lacking(theirs(name)) and not is_lacking(gate.level.lookup(name)) for name in used)
    takes_a_list = called_name(gate.call) in ("gather", "scatter", "gather_object")
    return lacking or (takes_a_list and len(gate.call.args) + len(gate.call.keywords) > 1)


def _rest_of_the_condition(case: Case, gate: Gate) -> str | None:
    """When the call is due, whatever the rank."""
    test, runs_when = gate.guard.test, gate.guard.runs_when
    joined = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And if runs_when else ast.Or)
    parts = test.values if joined and isinstance(test, ast.BoolOp) else []
    rest = [part for part in parts if not case.rank_tests.asks_for_rank(part, gate.level)]
    if not all(is_alike(case, part, gate.level) for part in rest):
        raise _CannotWriteError
    rest = [part if runs_when else negated(part) for part in rest]
    return _text(rest[0] if len(rest) == 1 else ast.BoolOp(ast.And(), rest))[0] if rest else None


def _text(node: ast.AST) -> list[str]:
    text = ast.unparse(node)
    if MASK in text:
        raise _CannotWriteError
    return text.split("\n")


def _mirrored(case: Case, gate: Gate, branch: ast.If, due: str | None) -> list[Edit]:
    """The other ranks make the same calls, and nothing else."""
    scope, other_arm = gate.level.scope, gate.guard.other_arm
    answered = case.syncs.of(other_arm, gate.level)
    kept = _needed(case, gate, guarded_statements(gate), set(), answered)
    lines = [line for statement in kept for line in _text(statement)]
    indented = [f"    {line}" for line in lines]
    if not lines or (other_arm and not _starts_an_indented_line(case, gate, other_arm[0], branch)):
        raise _CannotWriteError
    if not other_arm:
        return [edits.insert_after(case.code, scope, branch, [f"elif {due}:" if due else "else:", *indented])]
    return [edits.insert_before(case.code, scope, other_arm[0], [f"if {due}:", *indented] if due else lines)]


def _starts_an_indented_line(case: Case, gate: Gate, statement: ast.stmt, branch: ast.If) -> bool:
    """Not an `elif`, and not what follows a colon."""
    text = case.code.line(gate.level.scope.file, statement.lineno) or ""
    return statement.col_offset > branch.col_offset and text[: statement.col_offset].isspace()


def _needed(case: Case, gate: Gate, block: list[ast.stmt], wanted: set[str], answered: list[str]) -> list[ast.stmt]:
    """The statements with collectives, cut down to those, and what they use. `answered` ones are made already."""
    kept: list[ast.stmt] = []
    for statement in reversed(block):
        if isinstance(statement, ast.If | ast.For | ast.With) and (
            body := _needed(case, gate, statement.body, wanted, answered)
        ):
            if getattr(statement, "orelse", []) or (
                isinstance(statement, ast.If) and not is_alike(case, statement.test, gate.level)
            ):
                raise _CannotWriteError
            shell = copy.copy(statement)
            shell.body = body
            kept.insert(0, shell)
            wanted |= names_in(shell)
            continue
        calls = [call for call in calls_in(gate.level, [statement]) if _needs_all(case, gate, call)]
        if len(calls) == 1 and answered and case.syncs.through(calls[0], gate.level) == answered[-1:]:
            answered.pop()
            continue
        is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return)
        stored = _stored_by([statement])
        if (calls or stored & wanted) and not is_simple:
            raise _CannotWriteError
        if stored & wanted or _switches_mode(gate, statement):
            found = [statement]
        else:
            outermost = [call for call in calls if not any(other in gate.level.scope.above(call) for other in calls)]
            made = dict.fromkeys(each for call in outermost for each in _as_often(case, gate, call))
            found = list(map(ast.Expr, made))
        kept[:0] = found
        wanted.update(*map(names_in, found))
    return kept


def _stored_by(statements: list[ast.stmt]) -> set[str]:
    names = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _needs_all(case: Case, gate: Gate, call: ast.Call) -> bool:
    return call is gate.call or bool(case.syncs.through(call, gate.level))


def _switches_mode(gate: Gate, statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=model, attr="eval" | "train"))):
            return is_the_model(evaluate(model, gate.level.lookup))
    return False


def _as_often(case: Case, gate: Gate, call: ast.Call) -> list[ast.expr]:
    """A call in a comprehension needs its loop."""
    alone = _without_writing(case, gate, call)
    loops = [node for node in gate.level.scope.above(call) if isinstance(node, _COMPREHENSIONS)]
    if not loops:
        return alone
    if alone != [call] or isinstance(loops[-1], ast.GeneratorExp):
        raise _CannotWriteError
    return [loops[-1]]


def _without_writing(case: Case, gate: Gate, call: ast.Call) -> list[ast.expr]:
    """Of a helper that also writes a file, only its collectives: all ranks must not write that file."""
    helper = gate.level.entering(call, case.code)
    if helper is None or not case.syncs.any_call([call], gate.level, WRITES_A_FILE.fullmatch):
        return [call]
    inner = [each for each in helper.scope.calls if case.syncs.through(each, helper)]
    lifted = [helper.in_callers_terms(each) for each in inner]
    unconditional = all(helper.scope.statement_of(each) in helper.scope.node.body for each in inner)
    if not inner or not all(lifted) or not unconditional or any(helper.entering(each, case.code) for each in inner):
        raise _CannotWriteError
    return [each for each in lifted if each]


def _split(case: Case, gate: Gate, branch: ast.If, due: str | None) -> list[Edit]:
    """Ends the branch before the call and resumes it after. That copies no line, and so no string that we lack."""
    scope, level = gate.level.scope, gate.level
    statement = next((each for each in branch.body if holds(each, gate.call.lineno)), None)
    heading = case.code.line(scope.file, branch.lineno) or ""
    if statement is None or branch.orelse or not heading.lstrip().startswith("if") or statement.lineno == branch.lineno:
        raise _CannotWriteError
    at = branch.body.index(statement)
    before, after = branch.body[:at], branch.body[at + 1 :]
    writes = case.syncs.any_call([statement], level, WRITES_A_FILE.fullmatch)
    if _stored_by(before) & names_in(statement) or writes or case.syncs.of([*before, *after], level):
        raise _CannotWriteError
    margin = heading[: branch.col_offset]
    opening = f"{margin}if {due or True}:  # every rank"
    first = statement.lineno if before else branch.lineno
    found = [Edit(scope.file, first, statement.lineno - first, [opening])]
    resumed = [Edit(scope.file, last_line(statement) + 1, 0, [f"{margin}if {_text(branch.test)[0]}:"])] if after else []
    return found + resumed
