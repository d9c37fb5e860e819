"""The snapshot's source as syntax trees, with the file's own line numbers."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import TypeVar

from hangdoc.diagnose.model.result import Location
from hangdoc.diagnose.source.syntax import Function, Loop, called_name, holds, last_line, names_in, walk
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame, SourceFile

_Node = TypeVar("_Node", bound=ast.AST)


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

    def nodes(self, kind: type[_Node]) -> list[_Node]:
        return [node for node in self.parents if isinstance(node, kind)]

    @cached_property
    def calls(self) -> list[ast.Call]:
        """In the order in which they are made."""
        return sorted(self.nodes(ast.Call), key=lambda call: (last_line(call), call.end_col_offset or 0))

    def calls_at(self, line: int) -> list[ast.Call]:
        return [call for call in self.calls if holds(call, line)]

    def calls_in(self, *trees: ast.AST) -> list[ast.Call]:
        within = set(walk(*trees))
        return [call for call in self.calls if call in within]

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def loops_above(self, node: ast.AST) -> list[Loop]:
        """Innermost first."""
        return [each for each in self.above(node) if isinstance(each, Loop)]

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(found for found in (node, *self.above(node)) if isinstance(found, ast.stmt))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self.parents[statement]
        blocks = (getattr(parent, name, []) for name in ("body", "orelse", "finalbody"))
        return next((block for block in blocks if statement in block), [statement])

    def preceding(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block_of(statement)
        return block[: block.index(statement)]

    def following(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block_of(statement)
        return block[block.index(statement) + 1 :]

    def statements_around(self, line: int) -> list[ast.stmt]:
        """Outermost first."""
        return [node for node in self.nodes(ast.stmt) if holds(node, line)]

    def stores(self, name: str) -> list[ast.Name]:
        return self._stores.get(name, [])

    @cached_property
    def _stores(self) -> dict[str, list[ast.Name]]:
        found: dict[str, list[ast.Name]] = {}
        names = (node for node in self.nodes(ast.Name) if not isinstance(node.ctx, ast.Load))
        for node in sorted(names, key=lambda node: node.lineno):
            found.setdefault(node.id, []).append(node)
        return found

    @cached_property
    def signature(self) -> ast.arguments:
        return ast.arguments([], [], None, [], [], None, []) if isinstance(self.node, ast.Module) else self.node.args

    @cached_property
    def positional(self) -> list[str]:
        return [each.arg for each in (*self.signature.posonlyargs, *self.signature.args)]

    @cached_property
    def parameters(self) -> list[str]:
        return self.positional + [each.arg for each in self.signature.kwonlyargs]

    @cached_property
    def defaults(self) -> dict[str, ast.expr]:
        values = [*self.signature.defaults, *self.signature.kw_defaults]
        return {name: value for name, value in zip(self.parameters[::-1], values[::-1], strict=False) if value}

    def arguments(self, call: ast.Call) -> dict[str, ast.expr]:
        """What a call of this function gives each parameter."""
        given = list(takewhile(lambda each: not isinstance(each, ast.Starred), call.args))
        if self.positional[:1] in (["self"], ["cls"]) and isinstance(call.func, ast.Attribute):
            given.insert(0, call.func.value)
        found = dict(zip(self.positional, given, strict=False))
        return found | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}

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

    def line_of(self, frame: Frame) -> str:
        """Empty where it was not kept."""
        return self.line(frame.file, frame.line) or ""

    def lines(self, file: str, first: int, last: int) -> list[str]:
        """Empty where one was not kept."""
        return [self.line(file, number) or "" for number in range(first, last + 1)]

    def is_an_elif(self, scope: Scope, node: ast.If) -> bool:
        """Its tree is that of an `if` within an `else`."""
        return (self.line(scope.file, node.lineno) or "").lstrip().startswith("elif")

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

    def own_calls(self, *names: str) -> list[tuple[Scope, ast.Call]]:
        return [(scope, call) for scope in self.own_scopes() for call in scope.calls if called_name(call) in names]

    def uses(self, file: str, name: str) -> bool:
        return any(name in names_in(scope.node) for scope in self.scopes(file))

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
