"""Whether a condition asks for the rank, and what it says on each. The user's own names decide nothing."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hangdoc.diagnose.frameworks.names import (
    FIRST_RANK_DECORATORS,
    FIRST_RANK_FLAGS,
    RANK_NUMBERS,
    TRUE_IN_A_JOB,
    Among,
)
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.source.call_path import CallPath, Level, only_value, value_given
from hangdoc.diagnose.source.evaluate import Lookup, evaluate, integer, is_variable, literal, truth
from hangdoc.diagnose.source.guards import Guard
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import called_name, last_name, names_in, substituted
from hangdoc.evidence.values import Value

_STAND_INS: dict[Among, str] = {"job": "<rank>", "host": "<local rank>"}
_MAX_DEPTH = 6
_MAX_WITNESSES = 8


class RankTests:
    def __init__(self, paths: list[CallPath], code: CodeIndex, by_host: dict[str, list[int]]) -> None:
        self._code = code
        numbered = [path for path in paths if path.rank.rank.rank is not None]
        self._paths = {path.rank.id: path for path in paths}
        self._read: dict[str, tuple[ast.expr, Level]] = {}
        self._witnesses = numbered[:_MAX_WITNESSES]
        self._first_on_host = {host: ranks[0] for host, ranks in by_host.items()}

    def asks_for_rank(self, test: ast.expr, level: Level) -> bool:
        """Not in a way that says the same on all, as `local_rank != -1` does."""
        parts = _parts(self._resolved(test, level))
        return any(self._may_differ(part, level) for part in parts if _mentions_rank(part))

    def also_asks_for_the_round(self, test: ast.expr, level: Level) -> bool:
        """As a helper may that tests both the rank and the step."""
        resolved = self._resolved(test, level)
        others = (part for part in _parts(resolved) if not _mentions_rank(part))
        return _mentions_rank(resolved) and any(level.changes(name) for part in others for name in names_in(part))

    def _may_differ(self, part: ast.expr, level: Level) -> bool:
        said = (truth(part, self._with_rank(path.rank, level.steady)) for path in self._paths.values())
        first = next(said, None)
        return first is None or any(other is not first for other in said)

    def outcome(self, test: ast.expr, level: Level, rank: RankState, lookup: Lookup) -> bool | None:
        return truth(self._resolved(test, level), self._with_rank(rank, lookup))

    def number(self, expression: ast.expr, level: Level, rank: RankState) -> int | None:
        plain = integer(evaluate(expression, level.lookup))
        if plain is None:
            return integer(evaluate(self._resolved(expression, level), self._with_rank(rank, level.lookup)))
        return plain

    def _with_rank(self, rank: RankState, lookup: Lookup) -> Lookup:
        number = rank.rank.rank
        if number is None:
            return lookup
        local = number - self._first_on_host.get(rank.rank.host or "", 0)
        own = {_STAND_INS["job"]: literal(number), _STAND_INS["host"]: literal(local)}

        def look_up(name: str) -> Value | None:
            if name in self._read and rank.id in self._paths:
                return self._paths[rank.id].value(*self._read[name])
            return own.get(name) or lookup(name)

        return look_up

    def _resolved(self, node: ast.expr, level: Level, depth: int = 0) -> ast.expr:
        """With a stand-in for the rank, in whichever guise it comes. Data that was picked by rank is not the rank."""

        def inner(part: ast.expr) -> ast.expr:
            return self._resolved(part, level, depth)

        match node:
            case ast.BoolOp(op=op, values=values):
                return ast.BoolOp(op, list(map(inner, values)))
            case ast.UnaryOp(op=op, operand=operand):
                return ast.UnaryOp(op, inner(operand))
            case ast.Compare(left=left, ops=ops, comparators=others):
                return ast.Compare(inner(left), ops, list(map(inner, others)))
            case ast.BinOp(left=left, op=op, right=right) if not depth or isinstance(op, ast.Mod | ast.FloorDiv):
                return ast.BinOp(inner(left), op, inner(right))
            case ast.Call(func=ast.Name(id="int" | "bool"), args=[given]) if _mentions_rank(found := inner(given)):
                return found
            case ast.Call(func=ast.Name(id="str") as to_text, args=[given]):
                return ast.Call(to_text, [inner(given)], [])
        if known := _by_a_librarys_name(node):
            return known
        if is_variable(node) and self._equals_the_rank(node, level):
            return ast.Name(_STAND_INS["job"])
        for meant, where in self._definitions(node, level) if depth < _MAX_DEPTH else ():
            if _mentions_rank(found := self._resolved(meant, where, depth + 1)):
                return self._as_read(node, level) if self._is_belied(node, found, level) else found
        return node

    def _as_read(self, node: ast.expr, level: Level) -> ast.Name:
        """A stand-in for some other number of the rank's."""
        name = f"<{level.scope.name}: {ast.unparse(node)}>"
        self._read[name] = node, level
        return ast.Name(name)

    def _is_belied(self, node: ast.expr, meant: ast.expr, level: Level) -> bool:
        """What was read counts for more than a name: a mesh's get_local_rank() is not the rank on the host."""
        if not (is_variable(node) and isinstance(meant, ast.Name)):
            return False
        read = ((path.rank, integer(path.value(node, level))) for path in self._witnesses)
        expected = ((value, integer(self._with_rank(rank, lambda _: None)(meant.id))) for rank, value in read)
        return any(None not in pair and pair[0] != pair[1] for pair in expected)

    def _equals_the_rank(self, node: ast.expr, level: Level) -> bool:
        """A counter may do so by chance."""
        if any(name != "self" and level.changes(name) and level.scope.stores(name) for name in names_in(node)):
            return False
        read = ((path, path.value(node, level)) for path in self._witnesses)
        agree = [value.kind == "int" and value.scalar == path.rank.rank.rank for path, value in read if value]
        # On two ranks, any count can be 0 and 1.
        computed = level.assigned(node.id) if isinstance(node, ast.Name) else None
        needed = 3 if isinstance(computed, ast.Call) and computed.args else 2
        return len(agree) >= needed and all(agree)

    def _definitions(self, node: ast.expr, level: Level) -> Iterator[tuple[ast.expr, Level]]:
        match node:
            case ast.Name(id=name) if name in level.scope.parameters:
                if level.caller and (given := level.argument(name)):
                    yield given, level.caller
            case ast.Name(id=name):
                scope = level.scope if level.scope.stores(name) else self._code.top_level(level.scope.file)
                if value := only_value(scope, name):
                    yield value, level
            case ast.Attribute(attr=name):
                values = [
                    each for scope in self._code.scopes(level.scope.file) for each in _attribute_values(scope, name)
                ]
                yield from ((value, level) for value in values)
                yield from self._as_constructed(values, level)
                if returned := self._returned(ast.Call(node, [], []), level):
                    yield returned, level
            case ast.Call():
                if returned := self._returned(node, level):
                    yield returned, level

    def _as_constructed(self, values: list[ast.expr], level: Level) -> Iterator[tuple[ast.expr, Level]]:
        """The same, with the arguments that a caller gave where it made the object."""
        method = next((each for each in level.outwards() if not _is_self(each.argument("self"))), level)
        receiver, maker = method.argument("self"), method.caller
        made = maker.assigned(receiver.id) if maker and isinstance(receiver, ast.Name) else None
        if not (maker and isinstance(made, ast.Call)):
            return
        as_a_method = ast.Call(ast.Attribute(made.func, "__init__"), made.args, made.keywords)
        inits = (each for each in self._code.scopes(level.scope.file) if each.name == "__init__")
        earlier = (each for each in inits if getattr(each.node, "lineno", 0) <= level.line)
        given = next((each.arguments(as_a_method) for each in earlier), {})
        for value in values:
            if names_in(value) <= given.keys() - {"self"}:
                yield substituted(value, given.get), maker

    def _returned(self, call: ast.Call, level: Level) -> ast.expr | None:
        """What a helper gives, with its arguments put in. An early return is for a job that is not distributed."""
        helper = self._code.function(called_name(call), level.scope.file)
        returns = [node.value for node in helper.nodes(ast.Return)] if helper else []
        results = [each for each in returns if each and not isinstance(each, ast.Constant)]
        if helper is None or len(results) != 1:
            return None
        value = results[0]
        if isinstance(value, ast.IfExp) and isinstance(value.orelse, ast.Constant):
            value = value.body
        given = helper.arguments(call)
        return substituted(value, lambda name: given.get(name) or only_value(helper, name))


def first_rank_decorators(scope: Scope) -> list[Guard]:
    """Each as a condition whose node is its test."""
    decorators = getattr(scope.node, "decorator_list", [])
    return [Guard("branch", each, each, True) for each in decorators if last_name(each) in FIRST_RANK_DECORATORS]


def _attribute_values(scope: Scope, name: str) -> Iterator[ast.expr]:
    """What a method stores there. After `self.rank = rank`, the parameter can be read as that attribute."""
    given = {node: value_given(scope, node) for node in scope.nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)}
    kept = {value.id: store for store, value in given.items() if isinstance(value, ast.Name)}
    for store, value in given.items():
        if store.attr == name and value and value not in (given[each] for each in kept.values()):
            yield substituted(value, lambda used: kept.get(used) or only_value(scope, used))


def _is_self(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def _parts(test: ast.expr) -> list[ast.expr]:
    match test:
        case ast.BoolOp(values=values):
            return [part for value in values for part in _parts(value)]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _parts(operand)
    return [test]


def _mentions_rank(node: ast.expr) -> bool:
    return any(name.startswith("<") for name in names_in(node))


def _by_a_librarys_name(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            pass
        case ast.Call(func=ast.Attribute(attr="get" | "getenv"), args=[ast.Constant(value=str(name)), *_]):
            pass
        case ast.Call(func=ast.Attribute(attr=name), args=[], keywords=[]) | ast.Attribute(attr=name):
            pass
        case _:
            return None
    if isinstance(node, ast.Call) and TRUE_IN_A_JOB.fullmatch(ast.unparse(node.func)):
        return ast.Constant(True)
    if name in RANK_NUMBERS:
        return ast.Name(_STAND_INS[RANK_NUMBERS[name]])
    if name in FIRST_RANK_FLAGS:
        return ast.Compare(ast.Name(_STAND_INS[FIRST_RANK_FLAGS[name]]), [ast.Eq()], [ast.Constant(0)])
    return None
