"""Makes the ranks agree on every skip and stop."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace

from hangdoc.diagnose.facts.alike import is_alike
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.config.settings import trainer_fixes, trainer_options, value_of
from hangdoc.diagnose.fixes.lifting import CannotWriteError, as_written, imported
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.signatures.uneven_steps import errors
from hangdoc.diagnose.signatures.uneven_steps.causes import Cause, length_expression
from hangdoc.diagnose.signatures.uneven_steps.errors import VOTE
from hangdoc.diagnose.source.call_path import Level, conditions
from hangdoc.diagnose.source.guards import negated
from hangdoc.diagnose.source.syntax import Loop, find
from hangdoc.evidence.values import Value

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
    amid = [cause for cause in causes if errors.may_come_between_collectives(case, cause)]
    asked = _vote_function(case, causes[0].level)
    if not all(errors.ddp_uses(case, cause) for cause in amid):
        example = [*asked, f"if {VOTE}(<this rank's batch is too large>):", "    continue"]
        return [replace(errors.TOO_LARGE, example=example), errors.LET_IT_END]
    written = _votes(case, causes)
    cost = "One tiny all_reduce for each question, and the other ranks' batches of that round are not trained on."
    needs = "An error must come before the new question." * any(
        isinstance(each.node, ast.ExceptHandler) for each in causes
    )
    if amid:
        needs = (
            "The error may come in backward, where DDP is already averaging gradients. So the step goes around DDP, "
            "and the gradients are averaged once every rank has them. An error after that must not be caught."
        )
        cost += " The averaging no longer overlaps backward, and buffers are not copied from rank 0."
    skips = any(cause.kind != "ran out" for cause in causes)
    agree = Fix(
        f"Let the ranks agree: when one {'skips or stops, all do' if skips else 'has no batch left, all stop'}.",
        needs if written else "Ask this on every rank in each round, before its first collective:",
        cost,
        edits=written,
        example=[] if written else [*asked, f"if {VOTE}(<this rank has no step>): <skip or stop>"],
    )
    return [agree, *[EQUAL_SHARES] * ran_out, *[JOIN] * (case.syncs.kinds == {"ddp"} and not amid)]


def _syncs_at_its_own_end(cause: Cause) -> bool:
    """As gradient accumulation does. The short rank would do that while the others ask."""
    if not isinstance(cause.node, ast.For) or (length := length_expression(cause.node)) is None:
        return False
    tests = find(ast.Compare, *cause.node.body)
    return ast.unparse(length).startswith("len(") and any(ast.unparse(length) in ast.unparse(test) for test in tests)


def for_frameworks_loop(case: Case, rank: RankState) -> list[Fix]:
    in_a_trainer = Role.TRAINER_STEP in rank.roles
    if in_a_trainer and trainer_options(case):
        return _by_settings(case)
    setting = "TrainingArguments(..., max_steps=N)" if in_a_trainer else "Trainer(..., limit_train_batches=N)"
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


def _vote_function(case: Case, level: Level) -> list[str]:
    if accelerator := _named(case, level, lambda value: value.type == "Accelerator"):
        vote = f"torch.tensor([bool(happened)], dtype=torch.int32, device={accelerator}.device)"
        return [f"def {VOTE}(happened):", f"    vote = {vote}", f"    return {accelerator}.gather(vote).any().item()"]
    # These know their device also in a job that has not set the current one.
    model = _named(case, level, lambda value: value.kind == "engine" or value.type == "DistributedDataParallel")
    device = f", device={model}.device" if model else ", device=torch.cuda.current_device()" * case.on_gpus
    return [
        f"def {VOTE}(happened):",
        f"    votes = torch.tensor([1 if happened else 0]{device})",
        "    torch.distributed.all_reduce(votes)",
        "    return votes.item() > 0",
    ]


def _named(case: Case, level: Level, fits: Callable[[Value], bool]) -> str | None:
    """The user's name for it: a variable that keeps its value, or an attribute of one."""
    if case.layout.is_divided:  # then not every rank need have it
        return None
    steady = {name: value for name in (*level.variables, *level.globals) if (value := level.steady(name))}
    steady |= {name: level.variables[name] for name in level.scope.parameters if name in level.variables}
    held = {
        f"{name}.{key}": item
        for name, value in steady.items()
        if value.kind == "object"
        for key, item in (value.items or {}).items()
    }
    return next((name for name, value in (steady | held).items() if fits(value)), None)


def _votes(case: Case, causes: list[Cause]) -> list[Edit]:
    found: list[Edit] = []
    starts: dict[Level, ast.stmt] = {}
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
        starts[cause.level] = min(starts.get(cause.level, top), top, key=lambda node: node.lineno)
    functions = [
        edit
        for level, start in starts.items()
        for edit in (
            *imported(case.code, level.scope, "import torch"),
            edits.insert_before(case.code, level.scope, start, [*_vote_function(case, level), ""]),
        )
    ]
    functions = list({(edit.file, edit.line, *edit.lines): edit for edit in functions}.values())
    # At the top of a loop, its own question comes first.
    tops = [edit for edit in found if edit.lines[-1].strip() == "break" and edit.lines[0].endswith("rank has ended")]
    return edits.merged([*functions, *tops, *(edit for edit in found if edit not in tops)])


def _vote_on(case: Case, cause: Cause) -> list[Edit]:
    code, scope, node = case.code, cause.level.scope, cause.node
    if isinstance(node, Loop):
        asked = [f"if {VOTE}(False):  # whether another rank has ended", "    break"]
        told = ["else:", f"    {VOTE}(True)"]
        if node.orelse or node.body[0].lineno == node.lineno:
            return []
        return [edits.insert_before(code, scope, node.body[0], asked), edits.insert_after(code, scope, node, told)]
    if isinstance(node, ast.If):
        assert cause.guard
        try:
            test = as_written(code, scope, negated(node.test) if cause.guard.runs_when else node.test)
        except CannotWriteError:
            return []
        asks = f"{'not ' * bool(cause.guard.runs_when)}{VOTE}({test})"
        changed = edits.replace(code, scope.file, node.test, asks)
        return [changed] if changed else []
    return errors.votes(case, cause)
