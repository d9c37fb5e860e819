"""A rank's way through the user's code: its frames with their source, and what an expression there comes to."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.evaluate import Lookup, evaluate
from hangdoc.diagnose.source.guards import Guard, guards_of
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import Loop, called_name, names_in, spreads, substituted
from hangdoc.evidence.values import Value

_MAX_DEPTH = 6


@dataclass(eq=False)
class Level:
    """One of the user's functions, as it runs or as it would be entered."""

    scope: Scope
    line: int
    variables: Variables
    globals: Variables
    caller: Level | None = None
    entered_by: ast.Call | None = None  # in the caller; None where a library made the call
    in_model: bool = False
    in_a_trainer: bool = False  # whose loop is in no source that was kept
    beneath: set[str] = field(default_factory=set)  # the functions on the stack up to the user's next

    def lookup(self, name: str) -> Value | None:
        if name in self.variables:
            return self.variables[name]
        if name == "self" and self.caller and (receiver := self.argument(name)):  # of a call that has returned
            return evaluate(receiver, self.caller.lookup)
        return None if name in self.scope.parameters or self.scope.stores(name) else self.globals.get(name)

    def steady(self, name: str) -> Value | None:
        """Only what had the same value in every round of a loop."""
        return None if self.changes(name) else self.lookup(name)

    def changes(self, name: str) -> bool:
        stores = self.scope.stores(name)
        if name in self.scope.parameters and not stores:
            given = self.argument(name)
            if given is None or self.caller is None:
                return name != "self" and self.entered_by is None
            return any(map(self.caller.changes, names_in(given)))
        return any(map(self.scope.loops_above, stores))

    @cached_property
    def call(self) -> ast.Call | None:
        """The one on this line that has not returned."""
        here = self.scope.calls_at(self.line)
        named = (call for call in here if called_name(call) in self.beneath)
        values = ((call, evaluate(call.func, self.lookup)) for call in here)
        return next(named, None) or next((call for call, value in values if value), here[0] if here else None)

    @cached_property
    def guards(self) -> list[Guard]:
        """The `if`s that have let the rank get here, innermost first."""
        place = self.call or next(iter(self.scope.statements_around(self.line)[-1:]), None)
        return conditions(self.scope, place) if place else []

    @cached_property
    def loops(self) -> list[Loop]:
        """Outermost first."""
        around = (node for node in self.scope.statements_around(self.line) if isinstance(node, Loop))
        return [loop for loop in around if not loop.orelse or self.line < loop.orelse[0].lineno]

    @property
    def is_called_in_a_loop(self) -> bool:
        return any(outer.in_a_trainer or (outer.loops and outer is not self) for outer in self.outwards())

    def argument(self, name: str) -> ast.expr | None:
        """What the caller gave for this parameter."""
        return self.scope.arguments(self.entered_by).get(name) if self.entered_by else None

    def assigned(self, name: str) -> ast.expr | None:
        """The one expression that this local variable is ever given."""
        return only_value(self.scope, name)

    def in_callers_terms(self, expression: ast.expr, depth: int = 0) -> ast.expr | None:
        meant = {}
        for name in names_in(expression):
            if self.scope.stores(name):
                value = self.assigned(name)
                meant[name] = self.in_callers_terms(value, depth + 1) if value and depth < _MAX_DEPTH else None
            elif name in self.scope.parameters:
                meant[name] = self.argument(name)
        return substituted(expression, meant.get) if all(meant.values()) else None

    def entering(self, call: ast.Call, code: CodeIndex) -> Level | None:
        """The user's function that this call runs."""
        receiver = evaluate(call.func.value, self.lookup) if isinstance(call.func, ast.Attribute) else None
        is_foreign = receiver and receiver.type != "module" and not ast.unparse(call.func).startswith("self.")
        scope = code.function(called_name(call), self.scope.file)
        if scope is None or isinstance(scope.node, ast.Module) or any(at.scope is scope for at in self.outwards()):
            return None
        # `self.log()` may be inherited, and is no call of a plain function that shares its name.
        is_a_method = ast.unparse(call.func) == f"self.{scope.name}" and not scope.node.decorator_list
        if (is_foreign or is_a_method) and scope.parameters[:1] != ["self"]:
            return None
        defaults = {} if spreads(call) else scope.defaults
        usual = {name: value for name, value in defaults.items() if isinstance(value, ast.Constant)}
        given = ((name, evaluate(value, self.lookup)) for name, value in (usual | scope.arguments(call)).items())
        shared = self.globals if scope.file == self.scope.file else {}
        return Level(scope, scope.node.lineno, {name: v for name, v in given if v}, shared, self, call, self.in_model)

    def outwards(self) -> Iterator[Level]:
        level: Level | None = self
        while level:
            yield level
            level = level.caller


class CallPath:
    def __init__(self, rank: RankState, code: CodeIndex) -> None:
        self.rank = rank
        self.levels: list[Level] = []  # outermost first
        self.by_depth: dict[int, Level] = {}  # counted from the outermost frame, libraries' too
        scripts = {frame.file: variables for frame, variables in rank.user_frames if frame.function == "<module>"}
        in_model = in_a_trainer = False
        for depth, (frame, variables) in enumerate(zip(rank.frames[::-1], rank.variables[::-1], strict=True)):
            in_model |= frameworks.role(frame) is Role.MODULE_CALL
            in_a_trainer |= frameworks.runs_a_trainer(frame)
            caller = self.levels[-1] if self.levels else None
            if caller:
                caller.beneath.add(frame.function)
            if frameworks.is_user_code(frame) and (scope := code.scope_of(frame)):
                level = Level(
                    scope, frame.line, variables, scripts.get(frame.file, {}), caller, None, in_model, in_a_trainer
                )
                if caller and caller.call and called_name(caller.call) == scope.name:
                    level.entered_by = caller.call
                self.levels.append(level)
                self.by_depth[depth] = level

    def level_in(self, scope: Scope) -> Level | None:
        return next((level for level in self.levels if level.scope is scope), None)

    def value(self, expression: ast.expr, level: Level) -> Value | None:
        """Of another rank's expression, as it reads in a function that this rank is still in."""
        for outer in level.outwards():
            if own := self.level_in(outer.scope):
                return evaluate(expression, own.lookup)
            if (lifted := outer.in_callers_terms(expression)) is None:
                break
            expression = lifted
        return None

    def lookup_for(self, level: Level) -> Lookup:
        return lambda name: self.value(ast.Name(name), level)


@lru_cache(maxsize=1024)
def conditions(scope: Scope, place: ast.Call | ast.stmt) -> list[Guard]:
    """Without loops, and without a later `break`, which decides only about the next round."""
    found = (guard for guard in guards_of(scope, place) if guard.runs_when is not None)
    return [guard for guard in found if guard.kind == "branch" or guard.line < place.lineno]


def only_value(scope: Scope, name: str) -> ast.expr | None:
    stores = scope.stores(name)
    if len(stores) != 1 or name in scope.parameters:
        return None
    return value_given(scope, stores[0])


def value_given(scope: Scope, target: ast.expr) -> ast.expr | None:
    match scope.parents[target]:
        case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value):
            return value
        case ast.Tuple(elts=targets) as unpacked:
            whole = value_given(scope, unpacked)
            if isinstance(whole, ast.Tuple) and len(whole.elts) == len(targets):
                return whole.elts[targets.index(target)]
    return None
