"""The rank raised, and its clean-up waits for ranks that are still training."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import doing, named, sentence, verb
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.leaving import life_of, main_frames, teardown_of
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.frameworks.names import EXIT_CALL
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix, Link
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.signatures.rank_died import errors
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syntax import last_line
from hangdoc.evidence.lifecycle import Error

_FINALLY, _EXCEPT = "a `finally` block", "an `except` block"
# Under their own names, the imports would hide the module's from the rest of the function.
_EXIT_AT_ONCE = ["import os as _os, traceback as _traceback", "_traceback.print_exc()", "_os._exit(1)"]


@dataclass
class Stuck:
    rank: RankState
    error: Error
    where: str
    is_fatal: bool = True  # or else the handler may mean to go on
    scope: Scope | None = None
    block: ast.stmt | None = None  # the first statement of the user's clean-up


def stuck_ranks(case: Case) -> list[Stuck]:
    at_rest = (rank for rank in case.ranks if case.is_settled(rank) and rank.state not in ("prompt", "stopped"))
    found = [stuck for rank in at_rest if (error := life_of(rank).error) and (stuck := _stuck(case, rank, error))]
    # A handler that all ranks are in is the job's ordinary path.
    return [each for each in found if each.is_fatal or len(found) < len(case.readable)]


def _stuck(case: Case, rank: RankState, error: Error) -> Stuck | None:
    teardown, frames = teardown_of(case, rank), main_frames(case, rank) or []
    if error.state == "escaped":
        return Stuck(rank, error, teardown) if teardown else None
    # A traceback ends, for now, in the frame that caught it.
    caught = {(frame.function, frame.file) for frame in error.traceback[-1:]}
    catcher = next((frame for frame in frames if (frame.function, frame.file) in caught), None)
    if catcher is None:
        return None
    scope = case.code.scope_of(catcher) if frameworks.is_user_code(catcher) else None
    if scope is None:
        # Libraries catch their own errors all the time. One that came up through the user's code is ending the run.
        ends_the_run = errors.user_frames(error) and (teardown or rank.operation == "barrier")
        return Stuck(rank, error, teardown or "its clean-up") if ends_the_run else None
    for statement in reversed(scope.statements_around(catcher.line)):
        if isinstance(statement, ast.With) and catcher.line < statement.body[0].lineno < error.traceback[-1].line + 1:
            return Stuck(rank, error, "the exit of a `with` block")
        if not isinstance(statement, ast.Try):
            continue
        if _holds(statement.finalbody, catcher.line):
            return Stuck(rank, error, _FINALLY, True, scope, statement.finalbody[0])
        if body := next((each.body for each in statement.handlers if _holds(each.body, catcher.line)), None):
            is_fatal = bool(teardown) or _gives_up(body[-1])
            goes_on = isinstance(body[-1], ast.Continue) or Role.MODULE_CALL in rank.roles
            cleans_up = rank.operation == "barrier" and catcher in [frame for frame, _ in rank.user_frames[:2]]
            if is_fatal or (cleans_up and not goes_on):
                return Stuck(rank, error, _EXCEPT, is_fatal, scope, body[0])
    return None


def _holds(block: list[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= last_line(block[-1])


def _gives_up(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    exits = isinstance(call, ast.Call) and EXIT_CALL.fullmatch(ast.unparse(call.func))
    return isinstance(statement, ast.Raise) or bool(exits)


def finding(case: Case, stuck: list[Stuck]) -> Finding | None:
    first, ranks = stuck[0], [each.rank for each in stuck]
    ids = draft.ids(ranks)
    if any(rank.busy for rank in ranks) and not held_up(case, ids):
        return None
    alike = [each.rank for each in stuck if each.error.type == first.error.type]
    what = errors.told(first.error) if len(alike) == len(ranks) else "errors"
    found = draft.new_finding(
        errors.ID,
        "high" if first.is_fatal else "medium",
        f"{sentence(named(ranks))} raised {what} and {verb(ranks, 'is', 'are')} stuck in {first.where}"
        f"{while_they_wait(case, ids)}",
        "Python prints an error only after the clean-up, and the launcher learns of it only when the process ends."
        if first.error.state == "handled"
        else "The launcher learns of a failure only when the process ends.",
        case,
        ranks,
    )
    draft.locate(found, case, errors.user_frames(first.error)[:1] + [frame for frame, _ in first.rank.user_frames[:1]])
    in_call = first.rank.waits or not teardown_of(case, first.rank)
    rests = f"in {first.where}, {doing(case.snapshot, first.rank)}" if in_call else f"in {first.where}"
    found.chain = [
        *chain_start(case, ids),
        draft.link(alike, f"{verb(alike, 'is', 'are')} {rests}"),
        Link(named(alike), f"got there through {errors.told(first.error)}", errors.place(first.error)),
    ]
    found.evidence = [f"The error was read from process {first.rank.rank.pid}, less any word that might be secret."]
    found.evidence += [f"{sentence(named([each.rank]))} raised {errors.told(each.error)}." for each in stuck[1:4]]
    errors.add_fault(found, first.error)
    found.fixes = [_fail_at_once(case, first), errors.mend(first.error)]
    return found


def _fail_at_once(case: Case, stuck: Stuck) -> Fix:
    title = "On an error, print it and exit without the clean-up."
    detail = "The launcher then ends the other ranks."
    cost = "The failing rank skips its clean-up and its exit handlers."
    if stuck.scope and stuck.block:
        failed = "is not None" if stuck.error.type == "SystemExit" else "not in (None, SystemExit)"
        lines = ["import sys as _sys", f"if _sys.exc_info()[0] {failed}:", *(f"    {line}" for line in _EXIT_AT_ONCE)]
        edit = edits.insert_before(
            case.code, stuck.scope, stuck.block, lines if stuck.where == _FINALLY else _EXIT_AT_ONCE
        )
        return Fix(title, detail, cost, edits=[edit])
    example = ["try:", "    ...  # the training", "except Exception:", *(f"    {line}" for line in _EXIT_AT_ONCE)]
    return Fix(title, detail, cost, example=example)
