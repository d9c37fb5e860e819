"""Writes the lines that make a rank run a skipped module on a dummy input, in the names of the user's own function.

It gives nothing where it cannot be sure that they would run the same modules, in the same order, as the real branch.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator

from hangdoc.diagnose.code.branch import Branch
from hangdoc.diagnose.code.edits import insert_after, insert_before
from hangdoc.diagnose.code.evaluate import ABSENT, is_variable, operands
from hangdoc.diagnose.code.guards import names_in, negated
from hangdoc.diagnose.code.index import last_line
from hangdoc.diagnose.code.routes import Hop
from hangdoc.diagnose.result import Edit
from hangdoc.evidence.values import MASK, Value

_DESCRIBES_A_TENSOR = {"shape", "size", "dim", "ndim", "dtype", "device", "numel"}
_REPEATABLE_CALLS = {
    "len",
    "isinstance",
    "hasattr",
    "getattr",
    "bool",
    "get",
    "any",
    "all",
    "sum",
    "item",
    "count_nonzero",
}


class _CannotWrite(Exception):
    pass


def dummy_edits(branch: Branch, skipped: list[int]) -> list[Edit]:
    try:
        return _Writer(branch, skipped).edits()
    except _CannotWrite:
        return []


def is_lacking(value: Value | None) -> bool:
    return value is not None and (value.kind == "none" or value == ABSENT or 0 in (value.shape or []))


class _Writer:
    def __init__(self, branch: Branch, skipped: list[int]) -> None:
        self.branch = branch
        self.scope = branch.hop.scope
        self.skipped = set(skipped)
        self.statement = self.scope.statement_of(branch.guard.node)
        self.block = self.scope.block_of(self.statement)
        self.taken = {node.id for node in self.scope.parents if isinstance(node, ast.Name)}

    def edits(self) -> list[Edit]:
        guard, code = self.branch.guard, self.branch.model.code
        is_elif = (code.line(self.scope.file, self.statement.lineno) or "").lstrip().startswith("elif")
        calls = [
            ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(guard.test) if isinstance(node, ast.Call)
        ]
        if guard.runs_when is None or is_elif or not set(calls) <= _REPEATABLE_CALLS | _DESCRIBES_A_TENSOR:
            raise _CannotWrite
        before = self._anchor_before()
        like = before or "next(self.parameters())"
        outputs = [self._with_dummies(output, like) for output in self._outputs()]
        name = next(name for name in ("dummy", "dummy_output", "dummy_output_2") if name not in self.taken)
        condition = ast.unparse(negated(guard.test) if guard.runs_when else guard.test)
        sums = " + ".join(f"{ast.unparse(output)}.sum()" for output in outputs)
        if MASK in condition + sums:
            raise _CannotWrite
        if before:
            lines = [f"if {condition}:", f"    {name} = {sums}", f"    {before} = {before} + 0 * {name}"]
            return [insert_before(code, self.scope, self.statement, lines)]
        later, after = self._anchor_after()
        return [
            insert_before(code, self.scope, self.statement, [f"{name} = {sums} if {condition} else 0"]),
            insert_after(code, self.scope, later, [f"{after} = {after} + 0 * {name}"]),
        ]

    def _modules(self, node: ast.AST) -> list[int]:
        is_call = isinstance(node, ast.Call) and node in self.scope.parents
        return self.branch.model.runs_through(Hop(self.scope, node, self.branch.hop.owner)) if is_call else []  # type: ignore[arg-type]

    def _module_calls(self, tree: ast.AST) -> list[ast.AST]:
        return [node for node in ast.walk(tree) if self._modules(node)]

    def _is_skipped(self, call: ast.AST) -> bool:
        tree, guard = self.branch.model.tree, self.branch.guard
        if guard.kind == "branch" and isinstance(guard.node, ast.If) and not guard.node.orelse:
            return True
        return all(self.skipped & {*tree.lineage(module), *tree.subtree(module)} for module in self._modules(call))

    def _region(self) -> list[ast.stmt]:
        """The statements that only the running side runs."""
        guard = self.branch.guard
        if isinstance(guard.node, ast.IfExp):
            return [ast.Expr(guard.node.body if guard.runs_when else guard.node.orelse)]
        if not isinstance(guard.node, ast.If):
            raise _CannotWrite
        arm = guard.node.body if guard.runs_when else guard.node.orelse
        return arm if guard.kind == "branch" else [*arm, *self.block[self.block.index(self.statement) + 1 :]]

    def _outputs(self) -> list[ast.expr]:
        """The branch's module calls as self-contained expressions, with its temporary variables written out."""
        region = self._region()
        wanted = [call for statement in region for call in self._module_calls(statement) if self._is_skipped(call)]
        written: dict[str, ast.expr] = {}
        unused: dict[str, ast.expr] = {}
        outputs: list[ast.expr] = []
        remaining = len(wanted)
        for statement in region:
            own = self._module_calls(statement)
            if remaining and (hasattr(statement, "body") and own or not any(map(self._is_skipped, own)) and own):
                raise _CannotWrite
            remaining -= sum(call in wanted for call in own)
            results = [] if hasattr(statement, "body") else list(self._results(statement, wanted, unused))
            consumed = {name for result in results for name in names_in(result)}
            inlined = [_replaced(result, lambda node: written.get(getattr(node, "id", ""))) for result in results]
            unused = {name: held for name, held in unused.items() if name not in consumed}
            target = statement.targets[0] if isinstance(statement, ast.Assign) else None
            if (
                isinstance(statement, ast.Assign)
                and isinstance(target, ast.Name)
                and results in ([statement.value], [])
            ):
                written[target.id] = _replaced(statement.value, lambda node: written.get(getattr(node, "id", "")))
                if results:
                    unused[target.id] = written[target.id]
            else:
                outputs += inlined
        outputs += unused.values()
        made = sum(
            ast.unparse(output).count(f"{callee}(")
            for callee in {ast.unparse(c.func) for c in wanted}
            for output in outputs
        )  # type: ignore[attr-defined]
        if not wanted or made != len(wanted):
            raise _CannotWrite
        return outputs

    def _results(self, node: ast.AST, wanted: list[ast.AST], unused: dict[str, ast.expr]) -> Iterator[ast.expr]:
        """The largest expressions in `node` that are a skipped module's output, or a part of one."""
        if isinstance(node, ast.expr) and self._is_result(node, wanted, unused):
            yield node
        elif not (isinstance(node, ast.Attribute) and node.attr in _DESCRIBES_A_TENSOR):
            for child in ast.iter_child_nodes(node):
                yield from self._results(child, wanted, unused)

    def _is_result(self, node: ast.expr, wanted: list[ast.AST], unused: dict[str, ast.expr]) -> bool:
        match node:
            case _ if node in wanted:
                return True
            case ast.Name(id=name, ctx=ast.Load()):
                return name in unused
            case ast.Attribute(attr=name) if name in _DESCRIBES_A_TENSOR:
                return False
            case ast.Attribute(value=base) | ast.Subscript(value=base) | ast.Call(func=ast.Attribute() as base):
                return self._is_result(base, wanted, unused)
        return False

    def _with_dummies(self, output: ast.expr, like: str) -> ast.expr:
        sides, tested = self.branch.sides, {ast.unparse(operand) for operand in operands(self.branch.guard.test)}
        if not sides.did_not:
            raise _CannotWrite
        made_in_branch = {
            node.id
            for s in self._region()
            for node in ast.walk(s)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }

        def dummy(node: ast.expr) -> ast.expr | None:
            if not is_variable(node) or "self" in names_in(node):
                return None
            here = self.branch.value(node, sides.did_not[0])
            there = next((found for rank in sides.ran if (found := self.branch.value(node, rank))), None)
            if (is_lacking(here) or (here is None and ast.unparse(node) in tested)) and not is_lacking(there):
                if there is None or there.shape is None:
                    raise _CannotWrite
                cast = "" if "float" in (there.dtype or "") else ".bool()" if there.dtype == "bool" else ".long()"
                return ast.parse(
                    f"{like}.new_zeros({', '.join(map(str, there.shape)) or '()'}){cast}", mode="eval"
                ).body
            if isinstance(node, ast.Name) and node.id in made_in_branch and not self._defined_before(node.id):
                raise _CannotWrite
            return None

        return _replaced(output, dummy)

    def _defined_before(self, name: str) -> bool:
        return name in self.scope.parameters or any(
            store.lineno < self.statement.lineno for store in self.scope.stores(name)
        )

    def _anchor_before(self) -> str | None:
        """A tensor that exists at the guard and goes on into the loss on the skipping side."""
        guard = self.branch.guard
        if guard.kind == "exit" and isinstance(guard.node, ast.If):
            onward: list[ast.AST] = list(guard.node.orelse if guard.runs_when else guard.node.body)
        else:
            onward = [node for node in self.scope.parents if getattr(node, "lineno", 0) > last_line(self.statement)]
            onward += [self.statement] if isinstance(guard.node, ast.IfExp) else []
        used = {name for node in onward for name in names_in(node)} - names_in(guard.test)
        earlier = [
            node for node in self.scope.parents if isinstance(node, ast.Assign) and node.lineno < self.statement.lineno
        ]
        for assignment in sorted(earlier, key=lambda node: -node.lineno):
            target, value = assignment.targets[0], assignment.value
            if isinstance(target, ast.Name) and target.id in used and self._module_calls(value):
                if isinstance(value, ast.List) and self._module_calls(value.elts[0]):
                    return f"{target.id}[0]"
                seen = self.branch.value(target, self.branch.sides.did_not[0]) if self.branch.sides.did_not else None
                if not isinstance(value, ast.Dict | ast.Tuple | ast.ListComp) and (
                    seen is None or seen.kind == "tensor"
                ):
                    return target.id
        for name in self.scope.parameters:
            seen = next((self.branch.value(ast.Name(name), rank) for rank in self.branch.sides.did_not), None)
            is_float = "float" in (seen.dtype or "") if seen else self._is_combined_with_output(name)
            if name in used and is_float and self._is_merged_into(name):
                return name
        return None

    def _is_combined_with_output(self, name: str) -> bool:
        """What is added to or multiplied by a module's output is a tensor, even where its value cannot be read."""
        sums = (node for statement in self._region() for node in ast.walk(statement) if isinstance(node, ast.BinOp))
        return any(getattr(node.left, "id", None) == name and self._module_calls(node.right) for node in sums)

    def _is_merged_into(self, name: str) -> bool:
        return self.branch.guard.kind == "exit" or any(
            self.statement.lineno <= store.lineno <= last_line(self.statement) for store in self.scope.stores(name)
        )

    def _anchor_after(self) -> tuple[ast.stmt, str]:
        if self.branch.guard.kind != "exit":
            for later in self.block[self.block.index(self.statement) + 1 :]:
                if (
                    isinstance(later, ast.Assign)
                    and isinstance(later.targets[0], ast.Name)
                    and self._modules(later.value)
                ):
                    return later, later.targets[0].id
        raise _CannotWrite


def _replaced(tree: ast.expr, replacement: Callable[[ast.expr], ast.expr | None]) -> ast.expr:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            found = replacement(node) if isinstance(node, ast.expr) else None
            return copy.deepcopy(found) if found else self.generic_visit(node)

    replaced = Replacer().visit(copy.deepcopy(tree))
    assert isinstance(replaced, ast.expr)
    return replaced
