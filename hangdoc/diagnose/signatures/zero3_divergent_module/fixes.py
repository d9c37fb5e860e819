"""The remedies, best first for the kind of branch that was found."""

from __future__ import annotations

import ast
import re

from hangdoc.diagnose import meaning
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.code import edits
from hangdoc.diagnose.code.branch import Branch
from hangdoc.diagnose.code.dummy.writer import dummy_edits
from hangdoc.diagnose.code.evaluate import is_lacking, operands
from hangdoc.diagnose.code.guards import names_in
from hangdoc.diagnose.code.routes import ModelCode
from hangdoc.diagnose.result import Edit, Fix
from hangdoc.diagnose.signatures.zero3_divergent_module.blame import Departure
from hangdoc.diagnose.signatures.zero3_divergent_module.transformers_vlm import dummy_image_wrapper
from hangdoc.diagnose.zero3.path import ROOT, Tree
from hangdoc.evidence.values import MASK

_DRAWS_A_NUMBER = re.compile(r"\b(rand\w*|uniform|bernoulli|choice)\(")
_SAME_BATCHES = Fix(
    "Give all ranks the same kind of batch in each step.",
    "Group the samples by modality in the sampler, across ranks.",
    "Batches are no longer mixed at random.",
)


def in_general() -> list[Fix]:
    return [_dummy_template("the module", "self.module"), _leaf(None, None, "the block that chooses", ""), _zero2(None)]


def for_departure(
    case: Case, model: ModelCode, departure: Departure, target: int | None, branch: Branch | None
) -> list[Fix]:
    tree, difference = model.tree, departure.difference
    if target is None:
        return in_general()
    name = tree.name(target)
    if difference.no_gradient:
        return [_keep_in_the_loss(name), _zero2(tree)]
    in_a_list = tree.is_container(tree.modules[target].parent or ROOT)
    if branch and (_is_random(branch) or (in_a_list and _feeds_itself(branch))):
        return [_agree(case, branch, name), _zero2(tree)]
    whole = _whole_block(case, tree, target)
    if difference.runs:
        return [*whole, _same_count(name), _zero2(tree)]
    if in_a_list and not (branch and _lacks_an_input(branch)):
        return [*whole, _run_all(tree, target), _zero2(tree)]
    if (difference.skipped and difference.extra) or difference.reordered:
        agree = [_agree(case, branch, name)] if branch and difference.reordered else []
        return [*whole, *agree, _SAME_BATCHES, _zero2(tree)]
    return [_dummy(case, tree, target, _may_be_skipped(case, tree, departure), branch), _SAME_BATCHES, _zero2(tree)]


def _may_be_skipped(case: Case, tree: Tree, departure: Departure) -> list[int]:
    """A rank that runs an extra branch may not have reached its end. All that the others never run may be in it."""
    recorded = set(case.parting.reference.state.order) if case.parting and departure.difference.extra else None
    unrecorded = [
        module for module in range(len(tree.modules)) if recorded and recorded.isdisjoint(tree.subtree(module))
    ]
    return departure.difference.skipped + departure.difference.extra + unrecorded


def _is_random(branch: Branch) -> bool:
    scope = branch.hop.scope
    sources = [scope.statement_of(store) for name in names_in(branch.guard.test) for store in scope.stores(name)]
    drawn = [branch.guard.test, *(source.value for source in sources if isinstance(source, ast.Assign))]
    return any(_DRAWS_A_NUMBER.search(ast.unparse(node)) for node in drawn) and not _lacks_an_input(branch)


def _feeds_itself(branch: Branch) -> bool:
    """Layers in a row, each taking the last one's output, and not experts side by side."""
    hop = branch.route[-1]
    statement = hop.scope.statement_of(hop.call)
    in_loop = any(isinstance(node, ast.For | ast.While) for node in hop.scope.above(hop.call))
    stored = {name for target in getattr(statement, "targets", []) for name in names_in(target)}
    return in_loop and any(isinstance(argument, ast.Name) and argument.id in stored for argument in hop.call.args)


def _lacks_an_input(branch: Branch) -> bool:
    values = (
        branch.value(operand, rank) for operand in operands(branch.guard.test) for rank in branch.sides.did_not[:1]
    )
    return any(value and is_lacking(value) and value.kind != "tensor" for value in values)


def _dummy(case: Case, tree: Tree, target: int, skipped: list[int], branch: Branch | None) -> Fix:
    name = tree.name(target)
    written = (dummy_image_wrapper(case, branch) or dummy_edits(branch, skipped)) if branch else []
    if not written:
        return _dummy_template(name, ast.unparse(branch.hop.call.func) if branch else "module")
    is_installed = meaning.is_installed(written[0].file)
    detail = "That file belongs to an installed package, so an upgrade undoes this." if is_installed else ""
    return Fix(_dummy_title(name), detail, _DUMMY_COST, edits=written)


_DUMMY_COST = "One forward and backward pass of it on ranks that would only have waited. The loss does not change."


def _dummy_title(name: str) -> str:
    return f"Run {name} on every rank: with a dummy input where there is none, joined to the loss times zero."


def _dummy_template(name: str, callee: str) -> Fix:
    example = [f"dummy = {callee}(<the smallest input that it accepts>)", "hidden = hidden + 0 * dummy.sum()"]
    return Fix(_dummy_title(name), "Where the other ranks call it, add:", _DUMMY_COST, example=example)


def _whole_block(case: Case, tree: Tree, target: int) -> list[Fix]:
    """As a leaf, the module that chooses is gathered whole. For the model itself that would undo ZeRO-3."""
    block = next(module for module in tree.ancestors(target) if not tree.is_container(module))
    if block == ROOT:
        return []
    path, kind = tree.modules[block].path, tree.modules[block].type.partition("#")[0]
    set_up = edits.find_set_up(case.readable, case.code)
    model = set_up.model if set_up else "model"
    lines = [
        "from deepspeed.utils import set_z3_leaf_modules",
        f'set_z3_leaf_modules({model}, [type({model}.get_submodule("{path}"))])',
    ]
    edit = edits.insert_before(case.code, set_up.scope, set_up.statement, lines) if set_up else None
    return [_leaf(edit, lines, kind, f" ({_count(tree.weights(block))} weights)")]


def _leaf(edit: Edit | None, lines: list[str] | None, block: str, size: str) -> Fix:
    return Fix(
        f"Make {block} a ZeRO-3 leaf module, so that it is gathered whole, whichever experts or branches run.",
        "" if edit else "Before DeepSpeed starts, add:",
        f"Each GPU holds one whole block{size} while it runs.",
        edits=[edit] if edit else [],
        example=[] if edit else lines or ["deepspeed.utils.set_z3_leaf_modules(model, [<its class>])"],
    )


def _run_all(tree: Tree, target: int) -> Fix:
    return Fix(
        f"Run every module of {tree.name(tree.modules[target].parent or ROOT)} on every rank.",
        "Call one that has no input with an empty tensor, and add its output like the others'.",
        "One gather and one empty call for each idle module.",
    )


def _agree(case: Case, branch: Branch, name: str) -> Fix:
    guard, scope = branch.guard, branch.hop.scope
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
        f"Let rank 0 decide for all ranks at the branch that leads to {name}.",
        "" if written else "Then branch on decision[0]:",
        "One tiny broadcast for each decision. Every rank then takes rank 0's path, whatever its own values say.",
        edits=written,
        example=[] if written else lines,
    )


def _same_count(name: str) -> Fix:
    return Fix(
        f"Call {name} equally often on every rank.",
        "Stack its inputs into one call, or pad to the largest count with dummy calls that join the loss times zero.",
        "Stacking needs inputs of one size; padding costs the extra calls.",
    )


def _keep_in_the_loss(name: str) -> Fix:
    return Fix(
        f"Keep the output of {name} in the loss on every rank.",
        "Where it is unused or detached, add it times zero:",
        "One backward pass of it. The loss does not change.",
        example=["loss = loss + 0 * output.sum()"],
    )


def _zero2(tree: Tree | None) -> Fix:
    size = f" ({_count(tree.weights(ROOT))})" if tree else ""
    return Fix(
        'Use ZeRO-2 ("stage": 2), which gathers no weights.',
        "It can still hang on gradients if the module is trained.",
        f"Every GPU holds all the weights{size}.",
    )


def _count(weights: int) -> str:
    for unit, size in (("billion", 10**9), ("million", 10**6)):
        if weights >= size:
            return f"{weights / size:.1f} {unit}"
    return f"{weights:,}"
