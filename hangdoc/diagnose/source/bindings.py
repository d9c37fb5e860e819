"""The value that a variable had when a rank passed a line, even where that function has since returned.

A variable is read from its frame if the frame is alive and nothing can have overwritten it. Otherwise it is
followed to its one assignment, or through the call's arguments to the caller, until a live frame is reached.
"""

from __future__ import annotations

import ast

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.frameworks.names import WRAPPERS
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.tree import ROOT, Tree
from hangdoc.diagnose.source.evaluate import ABSENT, Lookup, evaluate, item, literal
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.routes import Hop, Route
from hangdoc.diagnose.source.syntax import called_name, last_line
from hangdoc.evidence.values import Value


def is_the_model(value: Value | None) -> bool:
    if value is None:
        return False
    return value.kind == "engine" or value.type in WRAPPERS or (value.kind == "module" and value.path == "")


def is_a_modules(variables: Variables) -> bool:
    """They are those of a method of the model, or of a part of it."""
    return "self" in variables and variables["self"].kind == "module"


def way_into_model(ranks: list[RankState], code: CodeIndex) -> Route:
    """The user's calls that lead to the model's own, outermost first, from any rank that shows them."""
    for rank in ranks:
        hops: Route = []
        for frame, variables in rank.user_frames:
            scope = code.scope_of(frame)
            if scope is None or is_a_modules(variables):
                continue
            here = scope.calls_at(frame.line)
            if not hops and any(ast.unparse(call.func) == f"super().{scope.name}" for call in here):
                continue  # the base class calls the model, and a call further up is in an arm that was not taken
            if not hops:
                calls = [call for call in scope.calls if is_the_model(evaluate(call.func, variables.get))]
                calls = [call for call in calls if call.lineno <= frame.line][-1:]
            else:
                calls = [call for call in here if called_name(call) == hops[0].scope.name]
            if calls:
                hops.insert(0, Hop(scope, calls[0], None))
            elif hops:
                break
        if hops:
            return hops
    return []


class Bindings:
    def __init__(self, rank: RankState, route: Route, tree: Tree, code: CodeIndex, target: int) -> None:
        self._rank, self._route, self._tree, self._code = rank, route, tree, code
        entering = [state.entering for state in rank.rank.zero3 if state.entering is not None]
        fits = entering and entering[0] < len(tree.modules)
        self._inside_target = bool(fits) and rank.phase == "forward" and target in tree.lineage(entering[0])

    def at(self, level: int, line: int) -> Lookup:
        """The variables of the route's function at this level, as they were just before the line."""
        return lambda name: self._variable(level, line, name)

    def _variable(self, level: int, line: int, name: str) -> Value | None:
        scope = self._route[level].scope
        line = min([line, *(around.lineno for around in scope.statements_around(line)[-1:])])
        if live := self._live_frame(self._route[level]):
            now, variables = live
            if name in variables and self._unchanged(self._route[level], name, line, now):
                return variables[name]
        stores = [store for store in scope.stores(name) if store.lineno < line]
        if any(_share_a_loop(scope, store, line) for store in scope.stores(name) if store not in stores):
            return None
        if stores:
            return self._assigned(level, line, stores[-1])
        if name in scope.parameters:
            return self._argument(level, name)
        if scope.signature.kwarg and scope.signature.kwarg.arg == name:
            return self._keywords(level)
        return None

    def _live_frame(self, hop: Hop) -> tuple[int, Variables] | None:
        # Not just the user's frames: a model's code may be in any package.
        for frame, variables in zip(self._rank.frames, self._rank.variables, strict=True):
            if self._code.scope_of(frame) is hop.scope:
                own = variables.get("self")
                if hop.owner is None or (own and own.path == self._tree.modules[hop.owner].path):
                    return frame.line, variables
        return None

    def _unchanged(self, hop: Hop, name: str, line: int, now: int) -> bool:
        """Whether the variable, in a frame that now stands at `now`, still is what it was at `line`."""
        # In the model a rank may be rounds further in a loop. The training loop has not gone round: steps are equal.
        same_round = now >= line and (hop.owner is None or self._inside_target)
        for store in hop.scope.stores(name):
            statement = hop.scope.statement_of(store)
            # A statement that the rank still stands in has not stored its result yet.
            stored_since = line <= store.lineno and (isinstance(statement, ast.For) or last_line(statement) < now)
            if (stored_since and store.lineno <= now) or (not same_round and _share_a_loop(hop.scope, store, line)):
                return False
        return True

    def _assigned(self, level: int, line: int, store: ast.Name) -> Value | None:
        scope = self._route[level].scope
        statement = scope.statement_of(store)
        certain = any(around in scope.block_of(statement) for around in scope.statements_around(line))
        if not isinstance(statement, ast.Assign) or not certain:
            return None
        before = self.at(level, statement.lineno)
        if store in statement.targets:
            return evaluate(statement.value, before)
        unpacked = scope.parents[store]
        if isinstance(unpacked, ast.Tuple) and unpacked in statement.targets:
            position = unpacked.elts.index(store)
            if isinstance(statement.value, ast.Tuple) and len(statement.value.elts) == len(unpacked.elts):
                return evaluate(statement.value.elts[position], before)
            return item(evaluate(statement.value, before), literal(position))
        return None

    def _argument(self, level: int, name: str) -> Value | None:
        scope = self._route[level].scope
        if name == "self":
            same = level > 0 and self._route[level - 1].owner == self._route[level].owner
            return self._variable(level - 1, self._route[level - 1].call.lineno, name) if same else None
        given = self._positional(level)
        if given is None:
            return None
        by_position = dict(zip((each for each in scope.positional if each != "self"), given, strict=False))
        if name in by_position:
            return by_position[name]
        found = item(self._keywords(level), literal(name))
        if found != ABSENT:
            return None if found == Value("object") else found
        return evaluate(scope.defaults[name], lambda _: None) if name in scope.defaults else None

    def _positional(self, level: int) -> list[Value | None] | None:
        if level == 0:
            return [] if self._trainer_batch() else None
        call = self._route[level - 1].call
        lookup = self.at(level - 1, call.lineno)
        given: list[Value | None] = []
        # `checkpoint(layer, x)` hands on all but its first argument.
        for each in call.args[1:] if "checkpoint" in ast.unparse(call.func) else call.args:
            if not isinstance(each, ast.Starred):
                given.append(evaluate(each, lookup))
            elif (spread := evaluate(each.value, lookup)) and spread.length is not None:
                given += [item(spread, literal(position)) for position in range(min(spread.length, 64))]
            else:
                return None
        return given

    def _keywords(self, level: int) -> Value | None:
        """All keyword arguments of the call, as a mapping."""
        if level == 0:
            return self._trainer_batch()
        call = self._route[level - 1].call
        lookup = self.at(level - 1, call.lineno)
        items: dict[str, Value] = {}
        for keyword in call.keywords:
            value = evaluate(keyword.value, lookup)
            if keyword.arg:
                items[keyword.arg] = value or Value("object")
            elif value is None or value.kind != "mapping" or value.items is None:
                return None
            else:
                items = value.items | items
        return Value("mapping", "dict", length=len(items), items=items)

    def _trainer_batch(self) -> Value | None:
        """transformers' Trainer calls the model with its batch as keywords, and the recorder names all arguments."""
        if self._route[0].owner != ROOT:
            return None
        if self._rank.batch:
            return self._rank.batch
        for frame, variables in zip(self._rank.frames, self._rank.variables, strict=True):
            if frameworks.role(frame) is Role.TRAINER_STEP and (batch := variables.get("inputs")) and batch.items:
                return batch
        return None


def _share_a_loop(scope: Scope, store: ast.Name, line: int) -> bool:
    return any(loop.lineno < line <= last_line(loop) for loop in scope.loops_above(store))
