"""Makes the ranks agree on every skip and stop."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.alike import is_alike
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.config.settings import trainer_fixes, trainer_options, value_of
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.signatures.uneven_steps.causes import Cause, length_expression, way_out_of
from hangdoc.diagnose.source.call_path import Loop, conditions
from hangdoc.diagnose.source.guards import negated
from hangdoc.diagnose.source.index import Scope

_VOTE = "on_any_rank"
_STOP_EARLY = "Stop every rank after the number of batches that the shortest stream has."
_STOP_EARLY_COST = "The rest of the longer streams is not trained on."
EQUAL_SHARES = Fix(
    "Give all ranks equally many batches.",
    "DistributedSampler does. drop_last=True is enough only if the extra batch is a partial one.",
    "A few samples are dropped or repeated.",
)
JOIN = Fix(
    "Put the loop inside DDP's Join, so that a rank that has finished answers the others.",
    "",
    "One more collective in each step. It does not cover collectives of your own.",
    example=["with model.join():", "    for batch in loader: ..."],
)


def for_own_loop(case: Case, causes: list[Cause]) -> list[Fix]:
    """It covers every way out that the loop has, since any of them can hang the next run."""
    ran_out = any(cause.kind == "ran out" for cause in causes)
    if any(map(_syncs_at_its_own_end, causes)):
        return [EQUAL_SHARES]
    written = _votes(case, causes)
    agree = Fix(
        f"Let the ranks agree: when one {'has no batch left, all stop' if ran_out else 'skips or stops, all do'}.",
        "" if written else "Ask this on every rank in each round, before its first collective:",
        "One tiny all_reduce for each question, and the other ranks' batches of that round are not trained on.",
        edits=written,
        example=[] if written else [*_vote_function(case), f"if {_VOTE}(<this rank has no step>): <skip or stop>"],
    )
    return [agree, *[EQUAL_SHARES] * ran_out, *[JOIN] * (case.syncs.kinds == {"ddp"})]


def _syncs_at_its_own_end(cause: Cause) -> bool:
    """As gradient accumulation does. The short rank would do that while the others ask."""
    if not isinstance(cause.node, ast.For) or (length := length_expression(cause.node)) is None:
        return False
    tests = (node for each in cause.node.body for node in ast.walk(each) if isinstance(node, ast.Compare))
    return ast.unparse(length).startswith("len(") and any(ast.unparse(length) in ast.unparse(test) for test in tests)


def for_frameworks_loop(case: Case, rank: RankState) -> list[Fix]:
    if Role.TRAINER_STEP in rank.roles and trainer_options(case):
        return _by_settings(case)
    setting = (
        "TrainingArguments(..., max_steps=N)"
        if Role.TRAINER_STEP in rank.roles
        else "Trainer(..., limit_train_batches=N)"
    )
    return [Fix(_STOP_EARLY, "", _STOP_EARLY_COST, example=[setting]), EQUAL_SHARES]


def _by_settings(case: Case) -> list[Fix]:
    options, found = trainer_options(case), []
    if value_of(options, "streaming"):
        title = "Load the data set whole, so that the sampler gives all ranks equally many batches."
        whole = Fix(title, "", "It is prepared before training, and kept on disk.")
        found += trainer_fixes(case, whole, {"streaming": False})
    if not case.step:
        found.append(Fix(_STOP_EARLY, "Set max_steps to the last step in the log.", _STOP_EARLY_COST))
    elif not 0 < (value_of(options, "max_steps") or 0) < case.step:
        found += trainer_fixes(case, Fix(_STOP_EARLY, "", _STOP_EARLY_COST), {"max_steps": case.step})
    drops_last = value_of(options, "dataloader_drop_last")
    hint = "" if drops_last else "dataloader_drop_last is enough only if the extra batch is a partial one."
    return [*found, Fix(EQUAL_SHARES.title, hint, EQUAL_SHARES.cost)]


def _vote_function(case: Case) -> list[str]:
    device = ", device=torch.distributed.get_rank() % torch.cuda.device_count()" if case.on_gpus else ""
    return [
        f"def {_VOTE}(happened):",
        "    import torch",
        f"    votes = torch.tensor([1 if happened else 0]{device})",
        "    torch.distributed.all_reduce(votes)",
        "    return votes.item() > 0",
    ]


def _votes(case: Case, causes: list[Cause]) -> list[Edit]:
    found: list[Edit] = []
    starts: dict[Scope, ast.stmt] = {}
    agreed = {cause.node for cause in causes}
    # The loop's own last: its `else` comes after all that is added to its body.
    for cause in sorted(causes, key=lambda cause: isinstance(cause.node, Loop)):
        scope = cause.level.scope
        statement = scope.statement_of(cause.node)
        whole_loop = [loop for loop in cause.level.loops if loop in (statement, *scope.above(statement))][-1:]
        above = (guard for guard in conditions(scope, statement) if not whole_loop or guard.line > whole_loop[0].lineno)
        all_get_there = all(
            guard.kind == "exit" or guard.node in agreed or is_alike(case, guard.test, cause.level) for guard in above
        )
        written = _vote_on(case, cause) if all_get_there else []
        if not written:
            return []
        found += written
        top = next(node for node in (statement, *scope.above(statement)) if node in scope.node.body)
        assert isinstance(top, ast.stmt)
        starts[scope] = min(starts.get(scope, top), top, key=lambda node: node.lineno)
    functions = [edits.insert_before(case.code, scope, start, _vote_function(case)) for scope, start in starts.items()]
    # At the top of a loop, its own question comes first.
    tops = [edit for edit in found if edit.lines[-1].strip() == "break" and edit.lines[0].endswith("rank has ended")]
    return edits.merged([*functions, *tops, *(edit for edit in found if edit not in tops)])


def _vote_on(case: Case, cause: Cause) -> list[Edit]:
    code, scope, node = case.code, cause.level.scope, cause.node
    if isinstance(node, Loop):
        asked = [f"if {_VOTE}(False):  # whether another rank has ended", "    break"]
        told = ["else:", f"    {_VOTE}(True)"]
        fits = not node.orelse and node.body[0].lineno > node.lineno
        return [
            edits.insert_before(code, scope, node.body[0], asked),
            edits.insert_after(code, scope, node, told),
        ] * fits
    if isinstance(node, ast.If):
        assert cause.guard
        asks = (
            f"not {_VOTE}({ast.unparse(negated(node.test))})"
            if cause.guard.runs_when
            else f"{_VOTE}({ast.unparse(node.test)})"
        )
        changed = edits.replace(code, scope.file, node.test, asks)
        return [changed] if changed else []
    return _vote_on_an_error(case, cause, node)


def _vote_on_an_error(case: Case, cause: Cause, handler: ast.ExceptHandler) -> list[Edit]:
    """The ranks without an error ask just before their first collective. An error after that is beyond this."""
    code, level, scope = case.code, cause.level, cause.level.scope
    attempt = scope.statement_of(handler)
    assert isinstance(attempt, ast.Try)
    last = way_out_of(handler)
    in_loop = any(isinstance(node, Loop) for node in scope.above(attempt))
    way = (
        ast.unparse(last)
        if isinstance(last, ast.Continue | ast.Break | ast.Return)
        else "continue"
        if in_loop
        else None
    )
    falls_through = not isinstance(last, ast.Continue | ast.Break | ast.Return)
    block = scope.block_of(attempt)
    if way is None or len(attempt.handlers) > 1 or handler.body[0].lineno == handler.lineno:
        return []
    if falls_through and case.syncs.of(block[block.index(attempt) + 1 :], level):
        return []
    asked = [f"if {_VOTE}(False):  # whether another rank had an error", f"    {way}"]
    first = next((each for each in attempt.body if case.syncs.of([each], level)), None)
    if first is attempt.body[0]:
        return []
    question = (
        edits.insert_before(code, scope, first, asked)
        if first
        else edits.insert_after(code, scope, attempt.body[-1], asked)
    )
    return [question, edits.insert_before(code, scope, handler.body[0], [f"{_VOTE}(True)"])]
