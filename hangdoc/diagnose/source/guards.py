"""The conditions in a function that decide whether, or how often, one of its calls is made."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syntax import WAYS_OUT, Loop, names_in


@dataclass(frozen=True)
class Guard:
    # "branch": the call is in one arm. "exit": an earlier `if` leaves before it. "choice": an index picks the callee.
    kind: Literal["branch", "exit", "loop", "choice"]
    node: ast.stmt | ast.expr
    test: ast.expr
    runs_when: bool | None = None  # the value of `test` at which the call is made

    @property
    def line(self) -> int:
        return self.node.lineno if isinstance(self.node, ast.stmt) else self.test.lineno

    @property
    def is_decorator(self) -> bool:
        return self.node is self.test

    @property
    def other_arm(self) -> list[ast.stmt]:
        """What an `if` runs in place of the call."""
        if not isinstance(self.node, ast.If):
            return []
        return self.node.orelse if self.runs_when else self.node.body


def guards_of(scope: Scope, call: ast.expr | ast.stmt) -> Iterator[Guard]:
    """Innermost first."""
    if isinstance(call, ast.Call) and (chooser := _chooser(scope, call)):
        yield Guard("choice", call, chooser)
    child: ast.AST = call
    for parent in scope.above(call):
        if isinstance(child, ast.stmt):
            for earlier in reversed(scope.preceding(child)):
                yield from exits(earlier)
        if isinstance(parent, ast.If) and child is not parent.test:
            yield Guard("branch", parent, parent.test, child in parent.body)
        elif isinstance(parent, ast.IfExp) and child is not parent.test:
            yield Guard("branch", parent, parent.test, child is parent.body)
        elif isinstance(parent, ast.Match) and child is not parent.subject:
            yield Guard("choice", parent, parent.subject)
        elif isinstance(parent, Loop) and child in parent.body:
            yield Guard("loop", parent, parent.iter if isinstance(parent, ast.For) else parent.test)
            # A `break` after the call decides whether there is a next round.
            for later in scope.following(child):
                yield from exits(later, (ast.Break, ast.Return))
        elif isinstance(parent, ast.ListComp | ast.GeneratorExp | ast.DictComp):
            for generator in parent.generators:
                yield from (Guard("branch", parent, test, True) for test in generator.ifs)
                yield Guard("loop", parent, generator.iter)
        child = parent


def exits(statement: ast.stmt, ways: tuple[type, ...] = WAYS_OUT) -> Iterator[Guard]:
    """A `raise` is not among the ways: a rank that took it would not be waiting."""
    if isinstance(statement, ast.If):
        for arm, taken_when in ((statement.body, True), (statement.orelse, False)):
            if arm and isinstance(arm[-1], ways):
                yield Guard("exit", statement, statement.test, not taken_when)
            else:
                for inner in arm:
                    yield from exits(inner, ways)


def _chooser(scope: Scope, call: ast.Call) -> ast.expr | None:
    """The `kind` in `self.adapters[kind](x)`. A loop's own variable is not one: the loop is the guard then."""
    callee = call.func
    if isinstance(callee, ast.Name) and len(stores := scope.stores(callee.id)) == 1:
        assignment = scope.parents[stores[0]]
        callee = assignment.value if isinstance(assignment, ast.Assign) else callee
    if not isinstance(callee, ast.Subscript) or isinstance(callee.slice, ast.Constant):
        return None
    looped = names_in(*(loop.target for loop in scope.loops_above(call) if isinstance(loop, ast.For)))
    return None if looped & names_in(callee.slice) else callee.slice


def negated(test: ast.expr) -> ast.expr:
    opposites: dict[type, type[ast.cmpop]] = {ast.Is: ast.IsNot, ast.In: ast.NotIn, ast.Eq: ast.NotEq}
    opposites |= {ast.IsNot: ast.Is, ast.NotIn: ast.In, ast.NotEq: ast.Eq}
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in opposites:
        return ast.Compare(test.left, [opposites[type(test.ops[0])]()], test.comparators)
    if isinstance(test, ast.BoolOp):
        return ast.BoolOp(ast.Or() if isinstance(test.op, ast.And) else ast.And(), list(map(negated, test.values)))
    return ast.UnaryOp(ast.Not(), test)


def guarded_by(scope: Scope, guard: Guard) -> list[ast.stmt]:
    """What an `if` lets run: its arm, and after a way out the rest of its block."""
    assert isinstance(guard.node, ast.If)
    arm = guard.node.body if guard.runs_when else guard.node.orelse
    return [*arm, *scope.following(guard.node)] if guard.kind == "exit" else arm
