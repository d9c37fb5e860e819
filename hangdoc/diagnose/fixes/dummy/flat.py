"""An arm as the statements that a rank with its input runs, with what is known of each call noted on the copy."""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from hangdoc.diagnose.fixes.dummy.forks import Arm, Fork
from hangdoc.diagnose.fixes.dummy.site import CannotWrite, Site
from hangdoc.diagnose.fixes.dummy.tensors import is_a_tensor
from hangdoc.diagnose.frameworks.batches import TOKEN_IDS
from hangdoc.diagnose.source.syntax import loaded, stored, substituted

_Node = TypeVar("_Node", bound=ast.AST)
# The arms that every rank runs once the fix is in, by the statement of their fork.
Mended = Mapping[ast.stmt, tuple[Fork, list[Arm]]]


@dataclass(frozen=True)
class Note:
    modules: tuple[int, ...] = ()  # that the call runs
    embeds_text: bool = False
    in_a_loop: bool = False
    is_a_parameter: bool = False
    is_a_tensor: bool = False
    parameters: tuple[str, ...] = ()  # that the helper uses


def note(node: ast.AST) -> Note:
    return getattr(node, "note", Note())


def with_note(node: _Node, made: Note) -> _Node:
    """It stays on the node's copies."""
    node.__dict__["note"] = made
    return node


def runs_in(*trees: ast.AST) -> list[ast.Call]:
    """As Python makes them: a call's arguments first."""
    found: list[ast.Call] = []
    for tree in trees:
        found += runs_in(*ast.iter_child_nodes(tree))
        found += [tree] if isinstance(tree, ast.Call) and note(tree).modules else []
    return found


def noted(site: Site, tree: _Node) -> _Node:
    made = copy.deepcopy(tree)
    for node, twin in zip(ast.walk(tree), ast.walk(made), strict=True):
        if isinstance(node, ast.Call | ast.Name | ast.Attribute | ast.Subscript) and node in site.scope.parents:
            modules = tuple(site.modules(node)) if isinstance(node, ast.Call) else ()
            around = site.scope.above(node)
            known = Note(
                modules,
                isinstance(node, ast.Call) and bool(modules) and site.embeds_text(node),
                any(isinstance(each, ast.For | ast.ListComp | ast.GeneratorExp) for each in around),
                isinstance(node, ast.Attribute) and site.is_a_parameter(node),
                is_a_tensor(site, node, node.lineno),
                tuple(map(ast.unparse, site.parameters_in(node))) if isinstance(node, ast.Call) else (),
            )
            with_note(twin, known)
    return made


def flattened(fork: Fork, arm: Arm, mended: Mended) -> list[ast.stmt]:
    takes_it = [set(outcomes) for outcomes in zip(*(fork.site.outcomes(t, fork.line) for t in arm.terms), strict=True)]
    return _Flattening(mended, [False not in each for each in takes_it]).block(fork.site, arm.statements)


@dataclass
class _Flattening:
    mended: Mended
    has_the_input: list[bool]  # for each rank

    def block(self, site: Site, statements: list[ast.stmt]) -> list[ast.stmt]:
        flat: list[ast.stmt] = []
        for statement in statements:
            if statement in self.mended and isinstance(statement, ast.If):
                fork, arms = self.mended[statement]
                flat += [each for arm in arms for each in self.block(site, arm.statements)]
                if fork.leaves_early:
                    break
            elif isinstance(statement, ast.If) and (taken := self._taken(site, statement)) is not None:
                flat += self.block(site, taken)
                if taken and isinstance(taken[-1], ast.Return):
                    break
            elif isinstance(statement, ast.If | ast.For | ast.With):
                made = noted(site, statement)
                made.body = self.block(site, statement.body)
                if not isinstance(made, ast.With):
                    made.orelse = self.block(site, getattr(statement, "orelse", []))
                flat.append(made)
            else:
                flat += self._opened(site, statement) or [noted(site, statement)]
        return flat

    def _taken(self, site: Site, statement: ast.If) -> list[ast.stmt] | None:
        """The dummy is shaped as these ranks' input, so it goes their way."""
        outcomes = site.outcomes(statement.test, statement.lineno)
        seen = {outcome for outcome, has in zip(outcomes, self.has_the_input, strict=True) if has} - {None}
        if len(seen) != 1 or not loaded(statement.test) - {"self"}:
            return None
        return statement.body if True in seen else statement.orelse

    def _opened(self, site: Site, statement: ast.stmt) -> list[ast.stmt]:
        """A helper that is given the tokens puts features in their placeholders, and text alone has none."""
        call = statement.value if isinstance(statement, ast.Assign | ast.Return | ast.Expr) else None
        if not isinstance(call, ast.Call) or not site.model.helper(call, site.owner) or not site.modules(call):
            return []
        inner = site.inside(call)
        takes_tokens = any(TOKEN_IDS.fullmatch(name) for name in inner.scope.parameters) if inner else False
        if inner is None or not takes_tokens or inner.scope.name == "forward":
            return []
        given = {name: noted(site, value) for name, value in inner.arguments(call).items()}
        body = self.block(inner, inner.scope.node.body)
        first: list[ast.stmt] = [
            ast.Assign([ast.Name(name, ast.Store())], value, lineno=statement.lineno)
            for name, value in given.items()
            if (name in stored(*body) or runs_in(value)) and ast.unparse(value) != name
        ]
        direct = {name: value for name, value in given.items() if name not in stored(*first, *body)}
        body = [substituted(each, direct.get) for each in body]
        if not (body and isinstance(last := body[-1], ast.Return) and last.value):
            raise CannotWrite
        targets = copy.deepcopy(getattr(statement, "targets", []))
        return [*first, *body[:-1], ast.Assign(targets, last.value) if targets else ast.Expr(last.value)]
