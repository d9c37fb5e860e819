"""The calls in the user's source that need the other ranks."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from hangdoc.diagnose.frameworks import names
from hangdoc.diagnose.frameworks.checkpoints import saves_or_loads_shards
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.source.bindings import is_the_model
from hangdoc.diagnose.source.call_path import Level, conditions
from hangdoc.diagnose.source.evaluate import evaluate, truth
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import called_name, holds

FORWARD, BACKWARD = "forward", "backward"
_MAX_DEPTH = 3
_ALSO_OF_OTHERS = ("state_dict", "save_pretrained")  # an optimizer, a tokenizer


def parallelism(ranks: list[RankState]) -> set[str]:
    kinds: set[str] = {replica.kind for rank in ranks for replica in rank.rank.replicas}
    return kinds | {"zero3" for rank in ranks if rank.rank.zero3}


class Syncs:
    def __init__(self, code: CodeIndex, kinds: set[str]) -> None:
        self.code, self.kinds = code, kinds
        self._through: dict[tuple[ast.Call, Level], list[str]] = {}

    def direct(self, call: ast.Call, level: Level) -> str | None:
        """The name of what the call does with the other ranks, or FORWARD or BACKWARD."""
        name = called_name(call)
        if is_the_model(evaluate(call.func, level.lookup)):
            return FORWARD if self.kinds & names.SHARDED else None
        if name in names.BACKWARD_CALLS:
            return BACKWARD
        if names.COLLECTIVE_CALL.fullmatch(name) or syncs_a_metric(call) or self.saves_shards(call, level):
            return name
        if not isinstance(call.func, ast.Attribute):
            module = self._whole_name(call, level).rpartition(".")[0]
            return name if name in names.MAYBE_COLLECTIVE and names.COMMUNICATOR.fullmatch(module) else None
        receiver = evaluate(call.func.value, level.lookup)
        on_the_model = is_the_model(receiver)
        if name in names.MAYBE_COLLECTIVE:
            words = (ast.unparse(call.func.value), receiver.type if receiver else "")
            return name if any(map(names.COMMUNICATOR.fullmatch, words)) else None
        if name == "generate" and self.kinds & names.SHARDED and on_the_model:
            return FORWARD
        if name == "save_checkpoint" and receiver and receiver.type == "Trainer":  # Lightning's ends in a barrier
            return name
        if self.kinds & names.COLLECTIVE_UNDER.get(name, frozenset()) and (on_the_model or name not in _ALSO_OF_OTHERS):
            return None if self.code.function(name, level.scope.file) else name
        return None

    def saves_shards(self, call: ast.Call, level: Level) -> bool:
        is_a_candidate = "save" in called_name(call) or "load" in called_name(call)
        return is_a_candidate and saves_or_loads_shards(call, self._whole_name(call, level))

    def _whole_name(self, call: ast.Call, level: Level) -> str:
        first, dot, rest = ast.unparse(call.func).partition(".")
        return imported_names(self.code, level.scope).get(first, first) + dot + rest

    def through(self, call: ast.Call, level: Level) -> list[str]:
        """As `direct`, and also what a helper of the user's does."""
        if (call, level) not in self._through:
            made = (self.direct(inner, at) for inner, at in self.reached([call], level))
            self._through[call, level] = list(filter(None, made))
        return self._through[call, level]

    def of(self, nodes: Iterable[ast.AST], level: Level) -> list[str]:
        return [name for call in level.scope.calls_in(*nodes) for name in self.through(call, level)]

    def any_call(self, nodes: Iterable[ast.AST], level: Level, matches: Callable[[str], object]) -> bool:
        return any(matches(called_name(call)) for call, _ in self.reached(level.scope.calls_in(*nodes), level))

    def reached(self, calls: list[ast.Call], level: Level, depth: int = 0) -> Iterator[tuple[ast.Call, Level]]:
        """The calls, with each of a helper replaced by those that the helper may make."""
        for call in calls:
            helper = level.entering(call, self.code) if depth < _MAX_DEPTH else None
            if helper is None:
                yield call, level
            else:
                made = [each for each in helper.scope.calls if may_run(each, helper)]
                yield from self.reached(made, helper, depth + 1)


@lru_cache(maxsize=256)
def imported_names(code: CodeIndex, scope: Scope) -> dict[str, str]:
    """What each stands for, as far as the imports are in the snapshot."""
    found: dict[str, str] = {}
    around = (each for each in reversed(code.scopes(scope.file)) if each is scope or _encloses(each, scope))
    for node in (node for each in around for node in each.parents):
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {alias.asname or alias.name: source + alias.name for alias in node.names}
    return found


def _encloses(outer: Scope, inner: Scope) -> bool:
    return isinstance(outer.node, ast.Module) or holds(outer.node, getattr(inner.node, "lineno", 0))


def may_run(call: ast.Call | ast.stmt, level: Level) -> bool:
    """Unless the job's settings rule it out."""
    guards = conditions(level.scope, call)
    return all(truth(guard.test, level.steady) in (None, guard.runs_when) for guard in guards)


def is_torchs(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and bool(names.COMMUNICATOR.fullmatch(ast.unparse(call.func.value)))


def names_a_group(call: ast.Call, level: Level) -> bool:
    """It may be one of just the ranks that make the call."""
    given = (evaluate(each, level.lookup) for each in call.args)
    by_name = any(keyword.arg in ("group", "process_group", "pg") for keyword in call.keywords)
    return by_name or any(value and value.type == "ProcessGroup" for value in given)


def syncs_a_metric(call: ast.Call) -> bool:
    """Lightning's `self.log(..., sync_dist=True)`."""
    said = {keyword.arg: truth(keyword.value, lambda _: None) for keyword in call.keywords}
    return bool(said.get("sync_dist")) and said.get("rank_zero_only", False) is False


def may_have_run(call: ast.Call, level: Level) -> bool:
    earlier = call.lineno <= level.line or any(holds(loop, call.lineno) for loop in level.loops)
    return (earlier or level.is_called_in_a_loop) and may_run(call, level)
