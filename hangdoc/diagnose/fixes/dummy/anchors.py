"""A tensor that goes on into the loss on the skipping side, to which the dummy's output can be added."""

from __future__ import annotations

import ast

from hangdoc.diagnose.fixes.dummy.region import CannotWrite, Region
from hangdoc.diagnose.source.guards import names_in
from hangdoc.diagnose.source.index import last_line
from hangdoc.evidence.values import Value


def anchor_before(region: Region) -> str | None:
    """One that exists at the guard: the latest output of a module, or else an argument."""
    used = _used_onward(region)
    assignments = [node for node in region.scope.parents if isinstance(node, ast.Assign)]
    for assignment in sorted(assignments, key=lambda node: -node.lineno):
        target, value = assignment.targets[0], assignment.value
        is_earlier = assignment.lineno < region.statement.lineno
        if is_earlier and isinstance(target, ast.Name) and target.id in used and region.module_calls(value):
            if isinstance(value, ast.List) and region.module_calls(value.elts[0]):
                return f"{target.id}[0]"
            seen = _seen(region, target.id)
            if not isinstance(value, ast.Dict | ast.Tuple | ast.ListComp) and (seen is None or seen.kind == "tensor"):
                return target.id
    for name in region.scope.parameters:
        seen = _seen(region, name)
        is_float = "float" in (seen.dtype or "") if seen else _is_combined_with_an_output(region, name)
        if name in used and is_float and (region.leaves_early or _is_assigned_in_branch(region, name)):
            return name
    return None


def anchor_after(region: Region) -> tuple[ast.stmt, str]:
    """The first output of a module after the branch, with the statement that makes it."""
    for later in [] if region.leaves_early else region.following:
        match later:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() as call) if region.modules(call):
                return later, name
    raise CannotWrite


def _used_onward(region: Region) -> set[str]:
    onward: list[ast.AST] = [*region.other_arm]
    if not region.leaves_early:
        onward += [node for node in region.scope.parents if getattr(node, "lineno", 0) > last_line(region.statement)]
        onward += [region.statement] if isinstance(region.guard, ast.IfExp) else []
    return {name for node in onward for name in names_in(node)} - names_in(region.guard.test)


def _seen(region: Region, name: str) -> Value | None:
    return region.branch.value(ast.Name(name), region.branch.sides.did_not[0])


def _is_combined_with_an_output(region: Region, name: str) -> bool:
    """What is added to or multiplied by a module's output is a tensor, even where its value cannot be read."""
    sums = (node for statement in region.statements for node in ast.walk(statement) if isinstance(node, ast.BinOp))
    return any(getattr(node.left, "id", None) == name and region.module_calls(node.right) for node in sums)


def _is_assigned_in_branch(region: Region, name: str) -> bool:
    statement = region.statement
    return any(statement.lineno <= store.lineno <= last_line(statement) for store in region.scope.stores(name))
