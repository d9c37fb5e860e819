"""The statements that only the running side of a branch runs, and the module calls in them."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable
from dataclasses import replace

from hangdoc.diagnose.source.branch import Branch

# Attributes that say something about a tensor and carry none of its gradient.
DESCRIBES_A_TENSOR = {"shape", "size", "dim", "ndim", "dtype", "device", "numel"}


class CannotWrite(Exception):
    pass


class Region:
    def __init__(self, branch: Branch, skipped: list[int]) -> None:
        guard = branch.guard
        if guard.runs_when is None or not isinstance(guard.node, ast.If | ast.IfExp):
            raise CannotWrite
        self.branch = branch
        self.scope = branch.hop.scope
        self.guard = guard.node
        self.statement = self.scope.statement_of(guard.node)
        block = self.scope.block_of(self.statement)
        self.following = block[block.index(self.statement) + 1 :]
        self.leaves_early = guard.kind == "exit"
        self._skipped = set(skipped)
        arms = [[ast.Expr(arm)] if isinstance(arm, ast.expr) else arm for arm in (guard.node.body, guard.node.orelse)]
        running, self.other_arm = arms if guard.runs_when else arms[::-1]
        self.statements: list[ast.stmt] = [*running, *(self.following if self.leaves_early else [])]

    def modules(self, call: ast.Call) -> list[int]:
        return self.branch.model.runs_through(replace(self.branch.hop, call=call))

    def module_calls(self, tree: ast.AST) -> list[ast.Call]:
        return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and self.modules(node)]

    def is_skipped(self, call: ast.Call) -> bool:
        """All in an `if` without `else` is, also what the running ranks have not reached yet."""
        if not self.leaves_early and not self.other_arm:
            return True
        tree = self.branch.model.tree
        return all(self._skipped & {*tree.lineage(module), *tree.subtree(module)} for module in self.modules(call))

    def is_defined_before(self, name: str) -> bool:
        stored = any(store.lineno < self.statement.lineno for store in self.scope.stores(name))
        return stored or name in self.scope.parameters


def replaced(tree: ast.expr, replacement: Callable[[ast.expr], ast.expr | None]) -> ast.expr:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            found = replacement(node) if isinstance(node, ast.expr) else None
            return copy.deepcopy(found) if found else self.generic_visit(node)

    result = Replacer().visit(copy.deepcopy(tree))
    assert isinstance(result, ast.expr)
    return result
