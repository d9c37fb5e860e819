"""The snapshot's source as syntax trees, with the file's own line numbers."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hangdoc.diagnose.model.result import Location
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame, SourceFile

Function = ast.FunctionDef | ast.AsyncFunctionDef


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= last_line(node)


def called_name(call: ast.Call) -> str:
    """The `save` of `torch.save(...)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


@dataclass(eq=False)
class Scope:
    """A function, or a script's top level."""

    file: str
    node: Function | ast.Module

    @property
    def name(self) -> str:
        return "<module>" if isinstance(self.node, ast.Module) else self.node.name

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """Of every node in the scope itself, and not in a function defined within it."""
        found: dict[ast.AST, ast.AST] = dict.fromkeys(self.node.body, self.node)
        waiting: list[ast.AST] = list(self.node.body)
        for node in waiting:
            if not isinstance(node, Function | ast.ClassDef):
                for child in ast.iter_child_nodes(node):
                    found[child] = node
                    waiting.append(child)
        return found

    @cached_property
    def calls(self) -> list[ast.Call]:
        found = (node for node in self.parents if isinstance(node, ast.Call))
        return sorted(found, key=lambda call: (last_line(call), call.end_col_offset or 0))

    def calls_at(self, line: int) -> list[ast.Call]:
        return [call for call in self.calls if holds(call, line)]

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(found for found in (node, *self.above(node)) if isinstance(found, ast.stmt))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self.parents[statement]
        blocks = (getattr(parent, name, []) for name in ("body", "orelse", "finalbody"))
        return next((block for block in blocks if statement in block), [statement])

    def statements_around(self, line: int) -> list[ast.stmt]:
        """Outermost first."""
        return [node for node in self.parents if isinstance(node, ast.stmt) and holds(node, line)]

    def stores(self, name: str) -> list[ast.Name]:
        return self._stores.get(name, [])

    @cached_property
    def _stores(self) -> dict[str, list[ast.Name]]:
        found: dict[str, list[ast.Name]] = {}
        names = (node for node in self.parents if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load))
        for node in sorted(names, key=lambda node: node.lineno):
            found.setdefault(node.id, []).append(node)
        return found

    @cached_property
    def parameters(self) -> list[str]:
        if isinstance(self.node, ast.Module):
            return []
        given = self.node.args
        return [argument.arg for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs)]

    def location(self, line: int) -> Location:
        return Location(self.name, self.file, line)


class CodeIndex:
    def __init__(self, sources: Mapping[str, SourceFile]) -> None:
        self._sources = sources
        self._lines: dict[str, dict[int, str]] = {}
        self._scopes: dict[str, list[Scope]] = {}
        self._scope_at: dict[tuple[str, int], Scope | None] = {}
        self._functions: dict[tuple[str, str], Scope | None] = {}

    def line(self, file: str, number: int) -> str | None:
        if file not in self._lines:
            source = self._sources.get(file, SourceFile())
            self._lines[file] = dict(source.lines)
            for first, block in source.blocks.items():
                self._lines[file].update(enumerate(block.split("\n"), first))
        return self._lines[file].get(number)

    def excerpt(self, file: str, first: int, last: int) -> list[tuple[int, str]]:
        return [(number, text) for number in range(first, last + 1) if (text := self.line(file, number))]

    def scope(self, file: str, line: int) -> Scope | None:
        """The innermost function that holds the line, or else the top level."""
        if (file, line) not in self._scope_at:
            self._scope_at[file, line] = self._find_scope(file, line)
        return self._scope_at[file, line]

    def _find_scope(self, file: str, line: int) -> Scope | None:
        for scope in self.scopes(file):
            if isinstance(scope.node, ast.Module):
                if scope.statements_around(line):
                    return scope
            elif min(node.lineno for node in [scope.node, *scope.node.decorator_list]) <= line <= last_line(scope.node):
                return scope
        return None

    def scope_of(self, frame: Frame) -> Scope | None:
        """None for a comprehension or lambda, whose variables are not those of the function around it."""
        scope = self.scope(frame.file, frame.line)
        return scope if scope and scope.name == frame.function else None

    def own_scopes(self) -> list[Scope]:
        """Of all files that are not an installed package's."""
        return [scope for file in self._sources if not paths.is_installed(file) for scope in self.scopes(file)]

    def top_level(self, file: str) -> Scope:
        return self.scopes(file)[-1]

    def function(self, name: str, near: str) -> Scope | None:
        """The one function of this name: in the file `near`, or else in the user's other files."""
        if (name, near) not in self._functions:
            named = (
                [each for each in scopes if each.name == name] for scopes in (self.scopes(near), self.own_scopes())
            )
            found = next(filter(None, named), [])
            self._functions[name, near] = found[0] if len(found) == 1 else None
        return self._functions[name, near]

    def scopes(self, file: str) -> list[Scope]:
        if file not in self._scopes:
            top = ast.Module([], [])
            functions: list[Function] = []
            for first, block in sorted(self._sources.get(file, SourceFile()).blocks.items()):
                for statement in parse_block(block, first):
                    functions += [node for node in ast.walk(statement) if isinstance(node, Function)]
                    if not isinstance(statement, Function):
                        top.body.append(statement)
            functions.sort(key=lambda node: -node.lineno)
            self._scopes[file] = [*(Scope(file, node) for node in functions), Scope(file, top)]
        return self._scopes[file]


@lru_cache(maxsize=1024)
def parse_block(block: str, first_line: int) -> list[ast.stmt]:
    """Kept, since a watch asks again at every look. So nothing may change the trees."""
    # Under an `if`, an indented block parses and keeps its columns.
    indented = block[:1].isspace()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(f"if 1:\n{block}" if indented else block)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    ast.increment_lineno(tree, first_line - 1 - indented)
    return tree.body[0].body if indented and tree.body and isinstance(tree.body[0], ast.If) else tree.body
