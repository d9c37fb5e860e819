"""The user's statements that set the training up: where the model goes to DeepSpeed, and where batches are made."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.frameworks.names import is_packaged, training_tool
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.bindings import is_a_modules, is_the_model
from hangdoc.diagnose.source.evaluate import evaluate
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import Loop, argument, called_name, find
from hangdoc.evidence.values import MASK, Value


@dataclass
class SetUp:
    """A statement before which the model is whole and has not run, and the user's name for it there."""

    scope: Scope
    statement: ast.stmt
    model: str


@dataclass
class Loader:
    """The one call that is given the training set: a Trainer, or a DataLoader."""

    scope: Scope
    call: ast.Call
    dataset: ast.expr
    collate: ast.expr | None

    @property
    def is_a_trainer(self) -> bool:
        return called_name(self.call) != "DataLoader"


def _own_frames(ranks: list[RankState], code: CodeIndex) -> Iterator[tuple[RankState, Scope, int, Variables]]:
    """Not those of the model's methods, which run after the set-up."""
    for rank in ranks[:2]:
        for frame, variables in rank.user_frames:
            scope = code.scope_of(frame)
            if scope and not (is_packaged(frame.file) or training_tool(frame) or is_a_modules(variables)):
                yield rank, scope, frame.line, variables


def before_deepspeed(ranks: list[RankState], code: CodeIndex) -> SetUp | None:
    for rank, scope, line, variables in _own_frames(ranks, code):
        if found := _at_initialize(scope, variables):
            return found
        # A Trainer starts DeepSpeed inside train().
        trains = Role.TRAINER_LOOP in rank.roles and any(called_name(call) == "train" for call in scope.calls_at(line))
        if trains and (names := _roots(variables)):
            return SetUp(scope, scope.statements_around(line)[-1], names[0])
    calls = code.own_calls("initialize")
    starts = [(scope, call) for scope, call in calls if ast.unparse(call.func) == "deepspeed.initialize"]
    if len(starts) == 1 and isinstance(model := argument(starts[0][1], "model", 1), ast.Name):
        return SetUp(starts[0][0], starts[0][0].statement_of(starts[0][1]), model.id)
    return None


def before_the_loop(ranks: list[RankState], code: CodeIndex) -> SetUp | None:
    """Of a loop of the user's own. The model is sharded by then."""
    for _, scope, line, variables in _own_frames(ranks, code):
        loops = [each for each in scope.statements_around(line) if isinstance(each, Loop)]
        if loops and (names := _roots(variables)):
            return SetUp(scope, loops[0], names[0])
    return None


def find_model_call(ranks: list[RankState], code: CodeIndex) -> tuple[Scope, ast.Call, ast.Name] | None:
    """The one `model(**batch)` in a function of the user's that is running, and its batch."""
    for _, scope, _, variables in _own_frames(ranks, code):
        calls = [call for call in scope.calls if is_the_model(evaluate(call.func, variables.get))]
        spread = [each.value for call in calls for each in call.keywords if each.arg is None]
        if len(calls) == len(spread) == 1 and isinstance(spread[0], ast.Name):
            return scope, calls[0], spread[0]
    return None


def _is_root(value: Value | None) -> bool:
    return value is not None and value.kind == "module" and value.path == ""


def _roots(variables: Variables) -> list[str]:
    held = [f"{name}.model" for name, value in variables.items() if value.items and _is_root(value.items.get("model"))]
    return [name for name, value in variables.items() if _is_root(value)] + held


def _at_initialize(scope: Scope, variables: Variables) -> SetUp | None:
    for name, value in variables.items():
        stores = scope.stores(name)
        statement = scope.statement_of(stores[-1]) if value.kind == "engine" and stores else None
        if not isinstance(statement, ast.Assign):
            continue
        given = [node.id for node in find(ast.Name, statement.value)]
        # `model, *_ = deepspeed.initialize(model=model)` gives the engine the model's name.
        if model := next((used for used in given if _is_root(variables.get(used)) or used == name), None):
            return SetUp(scope, statement, model)
    return None


def find_loader(code: CodeIndex) -> Loader | None:
    found = []
    for scope in code.own_scopes():
        for call in scope.calls if not is_packaged(scope.file) else ():
            name = called_name(call)
            if name == "DataLoader" and (dataset := argument(call, "dataset", 0)):
                found.append(Loader(scope, call, dataset, argument(call, "collate_fn")))
            elif (name.endswith("Trainer") or name == "dict") and (dataset := argument(call, "train_dataset", 3)):
                found.append(Loader(scope, call, dataset, argument(call, "data_collator", 2)))
    found = [each for each in found if not any(word in ast.unparse(each.dataset) for word in ("val", "test"))]
    is_readable = len(found) == 1 and MASK not in ast.unparse(found[0].collate or ast.Pass())
    return found[0] if is_readable else None
