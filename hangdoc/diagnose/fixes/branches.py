"""Fixes for ranks that take different branches, whichever framework that hangs."""

from __future__ import annotations

import ast
import re

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.config import patch
from hangdoc.diagnose.fixes.config.settings import has_no_code
from hangdoc.diagnose.fixes.dummy.transformers_vlm import dummy_image_wrapper, image_and_video
from hangdoc.diagnose.fixes.dummy.writer import dummy_edits
from hangdoc.diagnose.frameworks.names import is_packaged
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.tree import ROOT, Tree
from hangdoc.diagnose.source.branch import Branch
from hangdoc.diagnose.source.evaluate import is_lacking, operands
from hangdoc.diagnose.source.guards import Guard, names_in, negated
from hangdoc.diagnose.source.index import Scope
from hangdoc.evidence.values import MASK

_DRAWS_A_NUMBER = re.compile(r"\b(rand\w*|uniform|bernoulli|choice)\(")


SAME_BATCHES = Fix(
    "Give all ranks the same kind of batch in each step.",
    "Group the samples by modality in the sampler, across ranks.",
    "Batches are no longer mixed at random.",
)


_DUMMY_COST = "One forward and backward pass of it on ranks that would only have waited. The loss does not change."


def drops_layers(branch: Branch, in_a_list: bool) -> bool:
    """No input is missing, so the ranks can simply take the same decision."""
    return _is_random(branch) or (in_a_list and _feeds_itself(branch))


def _is_random(branch: Branch) -> bool:
    scope = branch.hop.scope
    sources = [scope.statement_of(store) for name in names_in(branch.guard.test) for store in scope.stores(name)]
    drawn = [branch.guard.test, *(source.value for source in sources if isinstance(source, ast.Assign))]
    return any(_DRAWS_A_NUMBER.search(ast.unparse(node)) for node in drawn) and not lacks_an_input(branch)


def _feeds_itself(branch: Branch) -> bool:
    """Layers in a row, each taking the last one's output, and not experts side by side."""
    hop = branch.route[-1]
    statement = hop.scope.statement_of(hop.call)
    in_loop = any(isinstance(node, ast.For | ast.While) for node in hop.scope.above(hop.call))
    stored = {name for target in getattr(statement, "targets", []) for name in names_in(target)}
    return in_loop and any(isinstance(argument, ast.Name) and argument.id in stored for argument in hop.call.args)


def lacks_an_input(branch: Branch) -> bool:
    values = (
        branch.value(operand, rank) for operand in operands(branch.guard.test) for rank in branch.sides.did_not[:1]
    )
    return any(value and is_lacking(value) and value.kind != "tensor" for value in values)


def dummy(case: Case, tree: Tree, target: int, skipped: list[int], branch: Branch | None) -> Fix:
    name = tree.name(target)
    written = (dummy_image_wrapper(case, branch) or dummy_edits(branch, skipped)) if branch else []
    if written:
        return Fix(_dummy_title(name), "", _DUMMY_COST, edits=written)
    template = dummy_template(name, ast.unparse(branch.hop.call.func) if branch else "module")
    return _as_a_patch(case, template, branch) if branch and is_packaged(branch.hop.scope.file) else template


def _as_a_patch(case: Case, template: Fix, branch: Branch) -> Fix:
    guard, scope = branch.guard, branch.hop.scope
    test = ast.unparse(negated(guard.test) if guard.runs_when else guard.test)
    if guard.runs_when is None or MASK in test:
        test = "<this rank skips it>"
    lines = [f"if {test}:", f"    {template.example[0]}", "    <hidden> = <hidden> + 0 * dummy.sum()"]
    statement = scope.statement_of(guard.node)
    while (case.code.line(scope.file, statement.lineno) or "").lstrip().startswith("elif"):
        statement = scope.statement_of(scope.parents[statement])
    return patch.to_complete(case, template, edits.insert_before(case.code, scope, statement, lines))


def same_batches(case: Case) -> Fix:
    if not has_no_code(case):
        return SAME_BATCHES
    return Fix(
        "Train on one kind of sample in each run.",
        "List only data sets whose samples all have the same inputs, such as an image in each.",
        "The kinds are no longer mixed in one run.",
    )


def _dummy_title(name: str) -> str:
    return f"Run {name} on every rank: with a dummy input where there is none, joined to the loss times zero."


def dummy_template(name: str, callee: str) -> Fix:
    example = [f"dummy = {callee}(<the smallest input that it accepts>)", "hidden = hidden + 0 * dummy.sum()"]
    return Fix(_dummy_title(name), "Where the other ranks call it, add:", _DUMMY_COST, example=example)


def run_all(tree: Tree, target: int) -> Fix:
    return Fix(
        f"Run every module of {tree.name(tree.modules[target].parent or ROOT)} on every rank.",
        "Call one that has no input with an empty tensor, and add its output like the others'.",
        "One gather and one empty call for each idle module.",
    )


def agree(case: Case, branch: Branch, name: str) -> Fix:
    return decide_on_rank_0(case, branch.hop.scope, branch.guard, f"the branch that leads to {name}")


def decide_on_rank_0(case: Case, scope: Scope, guard: Guard, where: str) -> Fix:
    test = ast.unparse(guard.test)
    lines = [
        "from torch.distributed import broadcast_object_list",
        f"decision = [{test if guard.runs_when is None else f'bool({test})'}]",
        "broadcast_object_list(decision, src=0)",
    ]
    statement = scope.statement_of(guard.node)
    changed = edits.replace(case.code, scope.file, guard.test, "decision[0]")
    plain_if = isinstance(guard.node, ast.If) and changed and changed.lines[0].lstrip().startswith("if")
    written = []
    if changed and plain_if and changed.line == statement.lineno and MASK not in test:
        added = edits.insert_before(case.code, scope, statement, lines)
        written = [Edit(scope.file, changed.line, changed.replaces, added.lines + changed.lines)]
    return Fix(
        f"Let rank 0 decide for all ranks at {where}.",
        "" if written else "Then branch on decision[0]:",
        "One tiny broadcast for each decision. Every rank then takes rank 0's path, whatever its own values say.",
        edits=written,
        example=[] if written else lines,
    )


def same_count(name: str) -> Fix:
    return Fix(
        f"Call {name} equally often on every rank.",
        "Stack its inputs into one call, or pad to the largest count with dummy calls that join the loss times zero.",
        "Stacking needs inputs of one size; padding costs the extra calls.",
    )


def padded(case: Case, name: str, branch: Branch | None) -> list[Fix]:
    """`same_count`, written out where the model is of a known family."""
    written = image_and_video(case, branch) if branch else []
    title = f"Run {name} twice on every rank: with a dummy input for a missing image or video, joined times zero."
    cost = "Up to two passes of it over a tiny image in each step. The loss does not change."
    return [Fix(title, "", cost, written)] if written else []


def keep_in_the_loss(name: str) -> Fix:
    return Fix(
        f"Keep the output of {name} in the loss on every rank.",
        "Where it is unused or detached, add it times zero:",
        "One backward pass of it. The loss does not change.",
        example=["loss = loss + 0 * output.sum()"],
    )


def weight_count(weights: int) -> str:
    for unit, size in (("billion", 10**9), ("million", 10**6)):
        if weights >= size:
            return f"{weights / size:.1f} {unit}"
    return f"{weights:,}"
