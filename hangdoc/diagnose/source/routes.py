"""The calls that lead from a model's `forward` down to one of its modules."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from hangdoc.diagnose.model.tree import ROOT, Tree
from hangdoc.diagnose.source.guards import guards_of
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import called_name
from hangdoc.evidence.values import MASK
from hangdoc.evidence.zero3 import INHERITED_FORWARD

ANY = "*"
_MAX_DEPTH = 12
_MAX_ROUTES = 8
_TOKEN_TABLES = {"embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in"}

# Attribute names from a module down to another, such as ("experts", ANY).
Pattern = tuple[str, ...]


@dataclass(frozen=True)
class Hop:
    scope: Scope
    call: ast.Call
    owner: int | None  # the module that is `self` here; None outside the model
    # Where the module is only named, and called later through a variable. `call` is then in no source.
    named: ast.expr | None = None

    @property
    def place(self) -> ast.expr:
        return self.named or self.call


Route = list[Hop]


class ModelCode:
    def __init__(self, tree: Tree, code: CodeIndex) -> None:
        self.tree = tree
        self.code = code

    def method(self, owner: int, name: str) -> Scope | None:
        found = self.tree.model.methods.get(self.tree.modules[owner].type, {}).get(name)
        return self.code.scope(found.file, found.line) if found else None

    def block_around(self, module: int) -> int:
        """The nearest above it that is more than a list."""
        return next((each for each in self.tree.ancestors(module) if not self.tree.is_container(each)), ROOT)

    def is_in_a_list(self, module: int) -> bool:
        return self.tree.is_container(self.tree.modules[module].parent or ROOT)

    def routes(self, target: int) -> list[Route]:
        """From the outermost module whose source leads there. The last hop is as near to `target` as source goes."""
        for owner in reversed(list(self.tree.ancestors(target))):
            scope = self.method(owner, "forward")
            if scope and (found := list(islice(self._routes(scope, owner, target, frozenset()), _MAX_ROUTES))):
                return found
        return []

    def choices(self, target: int) -> list[Route]:
        """To where it is picked, as in `tower = self.clip if clips else self.still`, or in a helper's `return`."""
        owner = self.block_around(target)
        if target == ROOT or (forward := self.method(owner, "forward")) is None:
            return []
        routes = (route for route in self._choices(forward, owner, 0) if target in self.called(route[-1]))
        return [route for route in routes if any(guards_of(route[-1].scope, route[-1].place))]

    def _choices(self, scope: Scope, owner: int, depth: int) -> Iterator[Route]:
        by_variable: dict[str, list[Hop]] = {}
        for statement in scope.parents:
            if isinstance(statement, ast.Assign | ast.Return) and statement.value:
                variable = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else ""
                for position, named in _alternatives(statement.value):
                    hop = Hop(scope, ast.copy_location(ast.Call(named, [], []), named), owner, named)
                    by_variable.setdefault(f"{variable}:{position}", []).extend([hop] * bool(self.called(hop)))
        for hops in by_variable.values():
            if len({tuple(self.called(hop)) for hop in hops}) > 1:
                yield from ([hop] for hop in hops)
        for call in scope.calls if depth < 2 else ():
            if helper := self.helper(call, owner):
                yield from ([Hop(scope, call, owner), *rest] for rest in self._choices(helper, owner, depth + 1))

    def _routes(self, scope: Scope, owner: int, target: int, visited: frozenset[tuple[Scope, int]]) -> Iterator[Route]:
        if (scope, owner) in visited or len(visited) > _MAX_DEPTH:
            return
        visited |= {(scope, owner)}
        below = [module for module in reversed(self.tree.lineage(target)) if owner in self.tree.ancestors(module)]
        for call in scope.calls:
            hop = Hop(scope, call, owner)
            if helper := self.helper(call, owner):
                yield from ([hop, *rest] for rest in self._routes(helper, owner, target, visited))
            elif reached := [each for each in self.called(hop) if each in below or target in self.tree.ancestors(each)]:
                inner = [module for module in below[:-1] if reached[0] in self.tree.lineage(module)]
                nearest = next(((found, module) for module in inner if (found := self.method(module, "forward"))), None)
                rests = list(self._routes(*nearest, target, visited)) if nearest else []
                yield from ([hop, *rest] for rest in rests or [[]])

    def helper(self, call: ast.Call, owner: int) -> Scope | None:
        """The method of the same module that this calls."""
        if not isinstance(call.func, ast.Attribute):
            return None
        if ast.unparse(call.func) == INHERITED_FORWARD:
            return self.method(owner, INHERITED_FORWARD)
        return self.method(owner, call.func.attr) if ast.unparse(call.func.value) == "self" else None

    def called(self, hop: Hop) -> list[int]:
        """The modules that this call may run: `self.vision(x)`, `self.vision.encode(x)`, `checkpoint(layer, x)`."""
        assert hop.owner is not None
        callee = hop.call.func
        candidates = [callee]
        is_a_getter = called_name(hop.call).startswith("get_") and not (hop.call.args or hop.call.keywords)
        if isinstance(callee, ast.Attribute) and callee.attr not in _NOT_A_RUN and not is_a_getter:
            candidates.append(callee.value)
        if hop.call.args and "checkpoint" in ast.unparse(callee):
            first = hop.call.args[0]
            candidates.append(first.value if isinstance(first, ast.Attribute) and first.attr == "__call__" else first)
        for candidate in candidates:
            pattern = self.pattern(candidate, hop.scope, hop.owner)
            found = self.matching(hop.owner, pattern) if pattern else []
            if found := [module for module in found if not self.tree.is_container(module)]:
                return found
        return []

    def runs_through(self, hop: Hop, depth: int = 0) -> list[int]:
        """As `called`, and also what a helper method calls."""
        assert hop.owner is not None
        helper = self.helper(hop.call, hop.owner)
        if helper is None:
            return self.called(hop)
        inner = (Hop(helper, call, hop.owner) for call in helper.calls if depth < 3)
        return [module for call in inner for module in self.runs_through(call, depth + 1)]

    def matching(self, owner: int, pattern: Pattern) -> list[int]:
        found = [owner]
        for name in pattern:
            children = (child for module in found for child in self.tree.children[module])
            found = [child for child in children if name in (ANY, self.tree.modules[child].path.rpartition(".")[2])]
        return found

    def pattern(self, node: ast.expr, scope: Scope, owner: int, depth: int = 0) -> Pattern | None:
        """What an expression names, if it is something beneath `self`."""
        if depth > _MAX_DEPTH:
            return None

        def beneath(base: ast.expr, *names: str) -> Pattern | None:
            found = self.pattern(base, scope, owner, depth + 1)
            return None if found is None else (*found, *names)

        match node:
            case ast.Name(id="self"):
                return ()
            case ast.Name(id=name):
                source = _source_of(name, scope, node.lineno)
                return source and beneath(source[0], *[ANY] * source[1])
            case ast.Attribute(value=base, attr=name):
                return beneath(base, name)
            case ast.Subscript(value=base, slice=ast.Slice()):
                return beneath(base)
            case ast.Subscript(value=base, slice=key) | ast.Call(func=ast.Name(id="getattr"), args=[base, key, *_]):
                return beneath(base, str(key.value) if isinstance(key, ast.Constant) and key.value != MASK else ANY)
            case ast.Call(func=ast.Attribute(value=base, attr=name), args=[]):
                return self._returned(beneath(base), name, owner, depth)
        return None

    def token_table(self, holder: int) -> int | None:
        """The embedding that a language model of transformers' kind runs itself, unless it is given `inputs_embeds`."""
        names = ((module, self.tree.modules[module].path.rpartition(".")[2]) for module in self.tree.subtree(holder))
        return next((module for module, name in names if name in _TOKEN_TABLES), None)

    def _returned(self, base: Pattern | None, name: str, owner: int, depth: int) -> Pattern | None:
        """What a getter returns. One whose source is not here is taken by its name: get_vision_tower, vision_tower."""
        holders = self.matching(owner, base) if base is not None else []
        if base is None or len(holders) != 1:
            return None
        if name == "get_input_embeddings" and (table := self.token_table(holders[0])):
            inside = self.tree.modules[table].path.removeprefix(self.tree.modules[holders[0]].path)
            return (*base, *inside.strip(".").split("."))
        getter = self.method(holders[0], name)
        returns = [node.value for node in getter.nodes(ast.Return)] if getter else []
        result = returns[0] if len(returns) == 1 else None
        if getter and result and (found := self.pattern(result, getter, holders[0], depth + 1)):
            return (*base, *found)
        return (*base, name.removeprefix("get_")) if name.startswith("get_") else None


# Methods of a module that do not run it.
_NOT_A_RUN = {"parameters", "named_parameters", "modules", "children", "to", "train", "eval", "requires_grad_"}


def _alternatives(value: ast.expr, position: int = 0) -> Iterator[tuple[int, ast.expr]]:
    """The attributes of `self` that an expression may give, each with its place in a tuple."""
    match value:
        case ast.IfExp(body=one, orelse=other):
            yield from (*_alternatives(one, position), *_alternatives(other, position))
        case ast.Tuple(elts=parts):
            yield from (found for at, part in enumerate(parts) for found in _alternatives(part, at))
        case ast.Attribute(value=ast.Name(id="self")):
            yield position, value


def _source_of(name: str, scope: Scope, line: int) -> tuple[ast.expr, int] | None:
    """The expression that a variable stands for, and 1 if it is an element of that."""
    for store in reversed(scope.stores(name)):
        binder = next(node for node in scope.above(store) if not isinstance(node, ast.Tuple | ast.Starred))
        if isinstance(binder, ast.comprehension) or (isinstance(binder, ast.For) and store.lineno <= line):
            iterated = _iterated(binder.target, binder.iter, store)
            return (iterated, 1) if iterated else None
        if isinstance(binder, ast.Assign) and store.lineno < line:
            return (binder.value, 0) if store in binder.targets else None
    return None


def _iterated(target: ast.expr, source: ast.expr, variable: ast.Name) -> ast.expr | None:
    """The container whose elements `variable` takes in `for target in source`."""
    parts = target.elts if isinstance(target, ast.Tuple) else []
    position = next((at for at, part in enumerate(parts) if variable in ast.walk(part)), None)
    match source:
        case ast.Call(func=ast.Name(id="enumerate"), args=[inner, *_]):
            return _iterated(parts[1], inner, variable) if position == 1 else None
        case ast.Call(func=ast.Name(id="zip"), args=inners) if position is not None and position < len(inners):
            return _iterated(parts[position], inners[position], variable)
        case ast.Call(func=ast.Name(id="reversed" | "list"), args=[inner]):
            return _iterated(target, inner, variable)
        case ast.Call(func=ast.Attribute(value=inner, attr="values" | "children")):
            return inner
        case ast.Call(func=ast.Attribute(value=inner, attr="items" | "named_children")):
            return inner if position == 1 else None
    return source if target is variable else None
