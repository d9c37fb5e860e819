"""A branch's module calls as self-contained expressions, with its temporary variables written out."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hangdoc.diagnose.fixes.dummy.region import DESCRIBES_A_TENSOR, CannotWrite, Region, replaced
from hangdoc.diagnose.source.guards import names_in


def outputs_of(region: Region) -> list[ast.expr]:
    return _Slice(region).outputs()


class _Slice:
    def __init__(self, region: Region) -> None:
        self._region = region
        calls = (call for statement in region.statements for call in region.module_calls(statement))
        self._wanted = [call for call in calls if region.is_skipped(call)]
        self._written: dict[str, ast.expr] = {}  # the branch's variables, as expressions
        self._unused: dict[str, ast.expr] = {}  # those that hold a module's output which nothing has taken yet

    def outputs(self) -> list[ast.expr]:
        outputs: list[ast.expr] = []
        remaining = set(self._wanted)
        for statement in self._region.statements:
            calls = set(self._region.module_calls(statement))
            is_block = hasattr(statement, "body")
            if remaining and calls and (is_block or not calls & remaining):
                raise CannotWrite
            remaining -= calls
            outputs += [] if is_block else self._take(statement)
        if any(self._is_taken_apart(name) for name in self._unused):
            raise CannotWrite
        outputs += self._unused.values()
        callees = {ast.unparse(call.func) for call in self._wanted}
        made = [node for output in outputs for node in ast.walk(output) if isinstance(node, ast.Call)]
        if not outputs or sum(ast.unparse(call.func) in callees for call in made) != len(self._wanted):
            raise CannotWrite
        return outputs

    def _is_taken_apart(self, name: str) -> bool:
        """Code after the branch picks a field from it, so it may be a tuple or an output object."""
        parents = self._region.scope.parents
        picks = (node for node in parents if isinstance(node, ast.Attribute | ast.Subscript))
        return any(
            getattr(pick.value, "id", None) == name
            and getattr(parents[pick], "func", None) is not pick
            and getattr(pick, "attr", "") not in DESCRIBES_A_TENSOR
            and not isinstance(getattr(pick, "slice", None), ast.Tuple)
            for pick in picks
        )

    def _take(self, statement: ast.stmt) -> list[ast.expr]:
        """Gives the outputs that end in this statement, and remembers those that it only names."""
        results = list(self._results(statement))
        for result in results:
            self._unused = {name: held for name, held in self._unused.items() if name not in names_in(result)}
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if results in ([value], []):
                self._written[name] = self._inlined(value)
                if results:
                    self._unused[name] = self._written[name]
                return []
            case ast.Assign(value=value) | ast.Return(value=value) if results == [value]:
                raise CannotWrite  # unpacked, stored or returned whole: nothing shows that it is a tensor
        return list(map(self._inlined, results))

    def _inlined(self, expression: ast.expr) -> ast.expr:
        return replaced(expression, lambda node: self._written.get(node.id) if isinstance(node, ast.Name) else None)

    def _results(self, node: ast.AST) -> Iterator[ast.expr]:
        """The largest expressions in `node` that are a skipped module's output, or a part of one."""
        if isinstance(node, ast.expr) and self._is_result(node):
            yield node
        elif not (isinstance(node, ast.Attribute) and node.attr in DESCRIBES_A_TENSOR):
            for child in ast.iter_child_nodes(node):
                yield from self._results(child)

    def _is_result(self, node: ast.expr) -> bool:
        match node:
            case ast.Call() if node in self._wanted:
                return True
            case ast.Name(id=name, ctx=ast.Load()):
                return name in self._unused
            case ast.Attribute(attr=name) if name in DESCRIBES_A_TENSOR:
                return False
            case ast.Attribute(value=base) | ast.Subscript(value=base) | ast.Call(func=ast.Attribute() as base):
                return self._is_result(base)
        return False
