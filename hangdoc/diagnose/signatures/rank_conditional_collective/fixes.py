"""Gets the other ranks to make the call, and keeps printing and writing where they were."""

from __future__ import annotations

import ast
import copy

from hangdoc.diagnose.facts.alike import is_alike
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.lifting import CannotWriteError, as_written, text_of
from hangdoc.diagnose.frameworks.names import SAVES_IF_TOLD, WRITES_A_FILE
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.signatures.rank_conditional_collective import moving
from hangdoc.diagnose.signatures.rank_conditional_collective.gates import Gate, guarded_statements
from hangdoc.diagnose.source.call_path import conditions
from hangdoc.diagnose.source.evaluate import is_lacking
from hangdoc.diagnose.source.guards import negated
from hangdoc.diagnose.source.rank_tests import first_rank_decorators
from hangdoc.diagnose.source.syntax import called_name, names_in, stored

_BINDS_LOOSELY = (ast.BoolOp, ast.IfExp, ast.NamedExpr)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def for_gate(case: Case, gate: Gate) -> list[Fix]:
    callee = ast.unparse(gate.call.func)
    written = _edits(case, gate)
    advice = "Take off the decorator, and test the rank around the printing or writing alone."
    if not gate.guard.is_decorator:
        advice = (
            "Move it out of the branch, and keep only the printing or writing there. "
            "If the condition also depends on a rank's own data, broadcast the decision first."
        )
    every_rank = Fix(
        f"Call {callee}() on every rank.",
        _needs(case, gate) if written else advice,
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


def _needs(case: Case, gate: Gate) -> str:
    test = gate.guard.test
    parts = test.values if isinstance(test, ast.BoolOp) else [test]
    if any(case.rank_tests.also_asks_for_the_round(part, gate.level) for part in parts):
        return (
            "The condition also picks the steps, in a way that could not be copied. Put that part above the call again."
        )
    return "Every rank must have its arguments." if gate.call.args or gate.call.keywords else ""


def _edits(case: Case, gate: Gate) -> list[Edit]:
    if _has_another_gate(case, gate):
        return []
    if gate.guard.is_decorator:
        return moving.undecorated(case, gate)
    if not isinstance(gate.guard.node, ast.If) or _is_beyond_the_others(case, gate):
        return []
    for way in (moving.moved, moving.into_the_helper, _mirrored):
        try:
            return way(case, gate, gate.guard.node, _rest_of_the_condition(case, gate))
        except CannotWriteError:
            continue
    return []


def _has_another_gate(case: Case, gate: Gate) -> bool:
    """Which would still keep the other ranks out."""
    for level in gate.level.outwards():
        guards = conditions(level.scope, gate.call) if level is gate.level else level.guards
        others = [guard for guard in (*guards, *first_rank_decorators(level.scope)) if guard != gate.guard]
        if any(guard.is_decorator or case.rank_tests.asks_for_rank(guard.test, level) for guard in others):
            return True
    return False


def _is_beyond_the_others(case: Case, gate: Gate) -> bool:
    """They lack what the call uses, or may not pass the list that the root does."""
    theirs = case.call_path(gate.outside[0]).lookup_for(gate.level)
    used = names_in(gate.call) - stored(*guarded_statements(gate))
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
        raise CannotWriteError
    rest = [part if runs_when else negated(part) for part in rest]
    texts = ((as_written(case.code, gate.level.scope, part), isinstance(part, _BINDS_LOOSELY)) for part in rest)
    return " and ".join(f"({text})" if is_loose and rest[1:] else text for text, is_loose in texts) or None


def _mirrored(case: Case, gate: Gate, branch: ast.If, due: str | None) -> list[Edit]:
    """The other ranks make the same calls, and nothing else."""
    scope, other_arm = gate.level.scope, gate.guard.other_arm
    answered = case.syncs.of(other_arm, gate.level)
    kept = _needed(case, gate, guarded_statements(gate), set(), answered)
    lines = [line for statement in kept for line in text_of(statement).split("\n")]
    indented = [f"    {line}" for line in lines]
    if not lines or (other_arm and not _starts_an_indented_line(case, gate, other_arm[0], branch)):
        raise CannotWriteError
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
                raise CannotWriteError
            shell = copy.copy(statement)
            shell.body = body
            kept.insert(0, shell)
            wanted |= names_in(shell)
            continue
        calls = [call for call in gate.level.scope.calls_in(statement) if moving.needs_all(case, gate, call)]
        if len(calls) == 1 and answered and case.syncs.through(calls[0], gate.level) == answered[-1:]:
            answered.pop()
            continue
        is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return)
        is_wanted = stored(statement) & wanted
        if (calls or is_wanted) and not is_simple:
            raise CannotWriteError
        if is_wanted or moving.switches_mode(gate, statement):
            found = [statement]
        else:
            outermost = moving.outermost_for_all(case, gate, statement)
            made = dict.fromkeys(each for call in outermost for each in _as_often(case, gate, call))
            found = list(map(ast.Expr, made))
        kept[:0] = found
        wanted |= names_in(*found)
    return kept


def _as_often(case: Case, gate: Gate, call: ast.Call) -> list[ast.expr]:
    """A call in a comprehension needs its loop."""
    alone = _without_writing(case, gate, call)
    loops = [node for node in gate.level.scope.above(call) if isinstance(node, _COMPREHENSIONS)]
    if not loops:
        return alone
    if alone != [call] or isinstance(loops[-1], ast.GeneratorExp):
        raise CannotWriteError
    return [loops[-1]]


def _without_writing(case: Case, gate: Gate, call: ast.Call) -> list[ast.expr]:
    """Of a helper that also writes a file, only its collectives: all ranks must not write that file."""
    helper = gate.level.entering(call, case.code)
    if called_name(call) in SAVES_IF_TOLD:
        raise CannotWriteError
    if helper is None or not case.syncs.any_call([call], gate.level, WRITES_A_FILE.fullmatch):
        return [call]
    inner = [each for each in helper.scope.calls if case.syncs.through(each, helper)]
    lifted = [helper.in_callers_terms(each) for each in inner]
    unconditional = all(helper.scope.statement_of(each) in helper.scope.node.body for each in inner)
    if not inner or not all(lifted) or not unconditional or any(helper.entering(each, case.code) for each in inner):
        raise CannotWriteError
    return [each for each in lifted if each]
