"""What a syntax tree shows by itself, without its scope or any values."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While
WAYS_OUT = (ast.Return, ast.Continue, ast.Break)

_Node = TypeVar("_Node", bound=ast.AST)


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= last_line(node)


def last_name(node: ast.AST) -> str:
    """The `save` of `torch.save`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def called_name(call: ast.Call) -> str:
    return last_name(call.func)


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    by_position = call.args[position : position + 1] if position is not None else []
    return next((each.value for each in call.keywords if each.arg == name), next(iter(by_position), None))


def spreads(call: ast.Call) -> bool:
    """It has `*args` or `**options`, which may fill any parameter."""
    return any(isinstance(each, ast.Starred) for each in call.args) or any(not each.arg for each in call.keywords)


def walk(*trees: ast.AST) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def find(kind: type[_Node] | tuple[type[_Node], ...], *trees: ast.AST) -> list[_Node]:
    return [node for node in walk(*trees) if isinstance(node, kind)]


def names_in(*trees: ast.AST) -> set[str]:
    return {name.id for name in find(ast.Name, *trees)}


def stored(*trees: ast.AST) -> set[str]:
    return {name.id for name in find(ast.Name, *trees) if isinstance(name.ctx, ast.Store)}


def loaded(*trees: ast.AST) -> set[str]:
    return {name.id for name in find(ast.Name, *trees) if isinstance(name.ctx, ast.Load)}


def parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def replaced(tree: _Node, replacement: Callable[[ast.expr], ast.expr | None]) -> _Node:
    """A copy: the source's own trees are shared."""

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            found = replacement(node) if isinstance(node, ast.expr) else None
            return copy.deepcopy(found) if found else self.generic_visit(node)

    return cast(_Node, Replacer().visit(copy.deepcopy(tree)))


def substituted(tree: _Node, meant: Callable[[str], ast.expr | None]) -> _Node:
    """A copy in which each name that has a meaning gives way to that."""
    return replaced(tree, lambda node: meant(node.id) if isinstance(node, ast.Name) else None)
