"""The fix for an error that one rank catches within a step."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.skips import replicas_of
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.frameworks.names import RUNS_OUT_OF_MEMORY
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.signatures.uneven_steps.causes import Cause, way_out_of
from hangdoc.diagnose.source.call_path import Level
from hangdoc.diagnose.source.evaluate import evaluate, is_variable
from hangdoc.diagnose.source.syncs import BACKWARD, FORWARD
from hangdoc.diagnose.source.syntax import WAYS_OUT, called_name
from hangdoc.evidence.values import MASK

VOTE = "on_any_rank"
_CATCHES_ANYTHING = {"", "Exception", "BaseException", "RuntimeError"}
TOO_LARGE = Fix(
    "Decide before the forward pass: when any rank's batch is over a size that is known to fit, all skip it.",
    "An error in the middle of a step cannot be skipped here: the other ranks are already in its collectives.",
    "One tiny all_reduce in each step, and the other ranks' batches of that round are not trained on.",
)
LET_IT_END = Fix(
    "Or let the error end the job, and resume from the last checkpoint with smaller batches.",
    "Take out the `except`. Sorting or capping the samples by length keeps it from coming back.",
    "The steps since that checkpoint.",
)


def attempt_of(cause: Cause) -> ast.Try:
    attempt = cause.level.scope.statement_of(cause.node)
    assert isinstance(attempt, ast.Try)
    return attempt


def may_come_between_collectives(case: Case, cause: Cause) -> bool:
    """The error may come from the model's passes, while the other ranks exchange weights or gradients."""
    if not isinstance(cause.node, ast.ExceptHandler):
        return False
    body = attempt_of(cause).body
    if {FORWARD, BACKWARD}.isdisjoint(case.syncs.of(body, cause.level)):
        return False
    caught = ast.unparse(cause.node.type) if cause.node.type else ""
    is_general = caught in _CATCHES_ANYTHING and bool(ddp_uses(case, cause) or case.syncs.of(body[:1], cause.level))
    return is_general or bool(RUNS_OUT_OF_MEMORY.search(ast.unparse(cause.node)))


def ddp_uses(case: Case, cause: Cause) -> list[ast.expr]:
    """Where the step calls DDP. Through its `.module`, neither pass has a collective, so an error can come anywhere."""
    level, attempt = cause.level, attempt_of(cause)
    types = {module.type for each in replicas_of(case, ("ddp",)) for module in each.tree.modules}
    if case.syncs.kinds != {"ddp"} or "SyncBatchNorm" in types or case.layout.is_divided:
        return []
    if (backward := _backward(case, level, attempt)) is None:
        return []
    tried = attempt.body[: attempt.body.index(backward) + 1]
    calls = level.scope.calls_in(*level.scope.preceding(attempt), *tried)
    if set(case.syncs.of(tried, level)) != {BACKWARD}:
        return []
    # A helper that takes the whole step would move the weights before the gradients are averaged.
    if case.syncs.any_call([backward], level, lambda name: name == "step" or name.startswith("clip_grad")):
        return []
    given = (each for call in calls if level.entering(call, case.code) for each in call.args)
    uses = (each for each in (*(call.func for call in calls), *given) if is_variable(each))
    found = [
        each for each in uses if (value := evaluate(each, level.lookup)) and value.type == "DistributedDataParallel"
    ]
    reaches_in = any(
        getattr(node, "attr", "") in ("module", "no_sync")
        for _, helper in case.syncs.reached(calls, level)
        if helper is not level
        for node in helper.scope.parents
    )
    is_one = len(set(map(ast.unparse, found))) == 1 and len({each.lineno for each in found}) == len(found)
    return found if is_one and not reaches_in else []


def _backward(case: Case, level: Level, attempt: ast.Try) -> ast.stmt | None:
    return next((each for each in reversed(attempt.body) if BACKWARD in case.syncs.of([each], level)), None)


def votes(case: Case, cause: Cause) -> list[Edit]:
    """The ranks without an error ask just before their first collective."""
    code, level, scope = case.code, cause.level, cause.level.scope
    handler, attempt = cause.node, attempt_of(cause)
    assert isinstance(handler, ast.ExceptHandler)
    last, in_loop = way_out_of(handler), scope.loops_above(attempt)
    way = ast.unparse(last) if isinstance(last, WAYS_OUT) else "continue" if in_loop else None
    if way is None or MASK in way or len(attempt.handlers) > 1 or handler.body[0].lineno == handler.lineno:
        return []
    if not isinstance(last, WAYS_OUT) and case.syncs.of(scope.following(attempt), level):
        return []
    asks, told = f"if {VOTE}(False):  # whether another rank had an error", [f"{VOTE}(True)"]
    if may_come_between_collectives(case, cause):
        return _averaging_afterwards(case, cause, asks, way)
    first = next((each for each in attempt.body if case.syncs.of([each], level)), None)
    if first is attempt.body[0]:
        return []
    lines = [asks, f"    {way}"]
    question = (
        edits.insert_before(code, scope, first, lines)
        if first
        else edits.insert_after(code, scope, attempt.body[-1], lines)
    )
    return [question, edits.insert_before(code, scope, handler.body[0], told)]


def _averaging_afterwards(case: Case, cause: Cause, asks: str, way: str) -> list[Edit]:
    code, level, scope = case.code, cause.level, cause.level.scope
    handler, attempt, uses = cause.node, attempt_of(cause), ddp_uses(case, cause)
    backward = _backward(case, level, attempt)
    if not uses or backward is None:
        return []
    model = ast.unparse(uses[0])
    bypasses = [edits.replace(code, scope.file, each, f"{model}.module", in_place=True) for each in uses]
    clears = any(called_name(call) == "zero_grad" for call in scope.calls_in(handler))
    has_all = not any(each.first.finds_unused for each in replicas_of(case, ("ddp",)))
    missing = [
        "    if weight.requires_grad:",
        "        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad",
    ]
    lines = [
        asks,
        f"    {model}.zero_grad()",
        f"    {way}",
        f"for weight in {model}.parameters():  # what DDP would have done in backward",
        *(["    if weight.grad is not None:"] if has_all else missing),
        "        torch.distributed.all_reduce(weight.grad.div_(torch.distributed.get_world_size()))",
    ]
    if not all(bypasses) or scope.stores("weight"):
        return []
    told = [*[f"{model}.zero_grad()"] * (not clears), f"{VOTE}(True)"]
    assert isinstance(handler, ast.ExceptHandler)
    return [
        *filter(None, bypasses),
        edits.insert_after(code, scope, backward, lines),
        edits.insert_before(code, scope, handler.body[0], told),
    ]
