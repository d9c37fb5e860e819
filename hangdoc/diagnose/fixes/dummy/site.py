"""One function of the forward pass: which of its calls run modules, and what its variables held on each rank."""

from __future__ import annotations

import ast
import copy
from dataclasses import dataclass, replace

from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Edit
from hangdoc.diagnose.source.bindings import Bindings
from hangdoc.diagnose.source.evaluate import Lookup, evaluate, is_lacking, truth
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.routes import Hop, ModelCode, Route
from hangdoc.diagnose.source.syntax import loaded, spreads, stored
from hangdoc.evidence.values import Value


class CannotWrite(Exception):
    pass


@dataclass
class Site:
    model: ModelCode
    route: Route  # down to this function, whose own call plays no part
    ranks: list[RankState]
    target: int

    @property
    def scope(self) -> Scope:
        return self.route[-1].scope

    @property
    def owner(self) -> int:
        assert self.route[-1].owner is not None
        return self.route[-1].owner

    def lookup(self, rank: RankState, line: int) -> Lookup:
        return Bindings(rank, self.route, self.model.tree, self.model.code, self.target).at(len(self.route) - 1, line)

    def values(self, node: ast.expr, line: int) -> list[Value]:
        found = (evaluate(node, self.lookup(rank, line)) for rank in self.ranks)
        return [value for value in found if value and value != Value("object")]

    def example(self, node: ast.expr, line: int) -> Value | None:
        present = [value for value in self.values(node, line) if not is_lacking(value) and value.length != 0]
        return max(present, key=lambda value: bool(value.items), default=None)

    def outcomes(self, test: ast.expr, line: int) -> list[bool | None]:
        return [truth(test, self.lookup(rank, line)) for rank in self.ranks]

    def modules(self, call: ast.Call) -> list[int]:
        return self.model.runs_through(replace(self.route[-1], call=call))

    def runs(self, *trees: ast.AST) -> list[ast.Call]:
        """The calls of modules, also through a helper, in the order in which Python makes them."""
        return list(filter(self.modules, self.scope.calls_in(*trees)))

    def modules_in(self, *trees: ast.AST) -> list[int]:
        return [module for call in self.scope.calls_in(*trees) for module in self.modules(call)]

    def embeds_text(self, call: ast.Call) -> bool:
        return (
            not self.model.helper(call, self.owner)
            and len(found := self.modules(call)) == 1
            and self.model.token_table(found[0]) == found[0]
        )

    def is_a_parameter(self, node: ast.Attribute) -> bool:
        holder = self.model.pattern(node.value, self.scope, self.owner)
        holders = [] if holder is None else self.model.matching(self.owner, holder)
        return any(node.attr in self.model.tree.modules[each].parameters for each in holders)

    def parameters_in(self, call: ast.Call) -> list[ast.Attribute]:
        """That a helper uses which runs no module, so that a dummy leaves it out."""
        inner = None if self.modules(call) else self.inside(call)
        nodes = inner.scope.nodes(ast.Attribute) if inner else []
        return [node for node in nodes if inner and loaded(node) == {"self"} and inner.is_a_parameter(node)]

    def inside(self, call: ast.Call) -> Site | None:
        """The helper method or the `forward` that this calls."""
        scope, owner = self.model.helper(call, self.owner), self.owner
        if scope is None and (called := self.modules(call)):
            owner = called[0]
            is_a_method = isinstance(call.func, ast.Attribute) and self.model.method(owner, call.func.attr)
            scope = is_a_method or self.model.method(owner, "forward")
        if scope is None or any(hop.scope is scope for hop in self.route):
            return None
        return replace(self, route=[*self.route[:-1], replace(self.route[-1], call=call), Hop(scope, call, owner)])

    def caller(self) -> tuple[Site, ast.Call] | None:
        """Of a helper method."""
        if len(self.route) < 2 or self.route[-2].owner != self.owner:
            return None
        return replace(self, route=self.route[:-1]), self.route[-2].call

    def arguments(self, call: ast.Call) -> dict[str, ast.expr]:
        """What each parameter of this method is after such a call."""
        if spreads(call):
            raise CannotWrite
        given = self.scope.defaults | self.scope.arguments(call)
        return {name: value for name, value in given.items() if name != "self"}

    def before(self, statement: ast.stmt, lines: list[str]) -> Edit:
        return edits.insert_before(self.model.code, self.scope, statement, lines)

    def after(self, statement: ast.stmt, lines: list[str]) -> Edit:
        return edits.insert_after(self.model.code, self.scope, statement, lines)

    def onward(self, statement: ast.stmt) -> list[ast.stmt]:
        """What may run after it. In a loop that is the loop's earlier statements too."""
        around = [statement, *(node for node in self.scope.above(statement) if isinstance(node, ast.stmt))]
        later = [each for one in around if one in self.scope.parents for each in self.scope.following(one)]
        return [*later, *self.scope.loops_above(statement)]

    def is_defined_before(self, name: str, line: int, behind: ast.stmt | None = None) -> bool:
        """On every way there, as far as blocks show it. The line may be the one `behind` a statement."""
        around = {self.scope.node, *(self.scope.above(behind) if behind else self.scope.statements_around(line))}
        holders = (self.scope.parents[self.scope.statement_of(each)] for each in self.scope.stores(name))
        stores = zip(self.scope.stores(name), holders, strict=True)
        return name in self.scope.parameters or any(
            store.lineno < line and (holder in around or _in_both_arms(holder, name) or isinstance(holder, ast.With))
            for store, holder in stores
        )


def _in_both_arms(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.If) and all(name in stored(*arm) for arm in (node.body, node.orelse))


def written(*trees: ast.AST) -> list[str]:
    """No string that a snapshot keeps holds a quote."""
    return [line for tree in trees for line in _text(tree).replace("'", '"').split("\n")]


def _text(tree: ast.AST) -> str:
    """Without the brackets that `unparse` adds and a person would not."""
    match tree:
        case ast.BoolOp(op=op, values=terms):
            texts = (f"({_text(each)})" if isinstance(each, ast.BoolOp | ast.IfExp) else _text(each) for each in terms)
            return (" and " if isinstance(op, ast.And) else " or ").join(texts)
        case ast.Return(value=ast.Tuple(elts=[_, _, *_] as parts)):
            return f"return {', '.join(map(_text, parts))}"
    return ast.unparse(ast.fix_missing_locations(copy.deepcopy(tree)))


def under(head: str, lines: list[str]) -> list[str]:
    return [head, *(f"    {line}" for line in lines)]
