"""Puts the condition, the calls, their dummy inputs and the anchor together."""

from __future__ import annotations

import ast

from hangdoc.diagnose.fixes.dummy.anchors import anchor_after, anchor_before
from hangdoc.diagnose.fixes.dummy.outputs import outputs_of
from hangdoc.diagnose.fixes.dummy.region import DESCRIBES_A_TENSOR, CannotWrite, Region, replaced
from hangdoc.diagnose.fixes.edits import insert_after, insert_before
from hangdoc.diagnose.model.result import Edit
from hangdoc.diagnose.source.branch import Branch
from hangdoc.diagnose.source.evaluate import is_lacking, is_variable, operands
from hangdoc.diagnose.source.guards import names_in, negated
from hangdoc.evidence.values import MASK, Value

# The condition is asked twice, so it must give the same answer twice.
_REPEATABLE = DESCRIBES_A_TENSOR | {
    "len",
    "isinstance",
    "hasattr",
    "getattr",
    "bool",
    "count_nonzero",
    "get",
    "any",
    "all",
    "sum",
    "item",
}


def dummy_edits(branch: Branch, skipped: list[int]) -> list[Edit]:
    try:
        return _edits(Region(branch, skipped)) if branch.sides.did_not else []
    except CannotWrite:
        return []


def _edits(region: Region) -> list[Edit]:
    scope, code, test = region.scope, region.branch.model.code, region.guard.test
    is_elif = (code.line(scope.file, region.statement.lineno) or "").lstrip().startswith("elif")
    called = {ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(test) if isinstance(node, ast.Call)}
    if is_elif or not called <= _REPEATABLE:
        raise CannotWrite
    before = anchor_before(region)
    outputs = (_with_dummies(region, output, before or "next(self.parameters())") for output in outputs_of(region))
    sums = " + ".join(f"{ast.unparse(output)}.sum()" for output in outputs)
    condition = ast.unparse(negated(test) if region.branch.guard.runs_when else test)
    if MASK in condition + sums:
        raise CannotWrite
    name = "dummy"
    while name in names_in(scope.node):
        name += "_"
    if before:
        lines = [f"if {condition}:", f"    {name} = {sums}", f"    {before} = {before} + 0 * {name}"]
        return [insert_before(code, scope, region.statement, lines)]
    later, after = anchor_after(region)
    return [
        insert_before(code, scope, region.statement, [f"{name} = {sums} if {condition} else 0"]),
        insert_after(code, scope, later, [f"{after} = {after} + 0 * {name}"]),
    ]


def _with_dummies(region: Region, output: ast.expr, like: str) -> ast.expr:
    """Zeros in place of each input that the skipping side lacks, shaped as the running side's."""
    branch = region.branch
    tested = {ast.unparse(operand) for operand in operands(region.guard.test)}

    made: dict[str, Value | None] = {}

    def dummy(node: ast.expr) -> ast.expr | None:
        if not is_variable(node) or "self" in names_in(node):
            return None
        here = branch.value(node, branch.sides.did_not[0])
        there = next((found for rank in branch.sides.ran if (found := branch.value(node, rank))), None)
        if (is_lacking(here) or (here is None and ast.unparse(node) in tested)) and not is_lacking(there):
            made[ast.unparse(node)] = there
            return _zeros(there, like)
        if isinstance(node, ast.Name) and region.scope.stores(node.id) and not region.is_defined_before(node.id):
            raise CannotWrite
        return None

    result = replaced(output, dummy)
    if len(made) > 1 and not all(value and "float" in (value.dtype or "") for value in made.values()):
        raise CannotWrite  # sizes, grids and masks must fit the input that they describe
    return result


def _zeros(model: Value | None, like: str) -> ast.expr:
    if model is None or model.shape is None:
        raise CannotWrite
    cast = "" if "float" in (model.dtype or "") else ".bool()" if model.dtype == "bool" else ".long()"
    return ast.parse(f"{like}.new_zeros({', '.join(map(str, model.shape)) or '()'}){cast}", mode="eval").body
