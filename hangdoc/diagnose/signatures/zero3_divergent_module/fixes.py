"""The remedies, best first for the kind of branch that was found."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import branches, edits
from hangdoc.diagnose.fixes.config import deepspeed
from hangdoc.diagnose.fixes.config.settings import has_no_code
from hangdoc.diagnose.frameworks.names import is_packaged
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.tree import ROOT, Tree
from hangdoc.diagnose.signatures.zero3_divergent_module.blame import Divergence
from hangdoc.diagnose.source.branch import Branch
from hangdoc.diagnose.source.routes import ModelCode


def in_general() -> list[Fix]:
    return [
        branches.dummy_template("the module", "self.module"),
        _leaf(None, None, "the block that chooses", ""),
        _zero2(None),
    ]


def for_divergence(
    case: Case, model: ModelCode, divergence: Divergence, target: int | None, branch: Branch | None
) -> list[Fix]:
    tree, difference = model.tree, divergence.difference
    if target is None:
        return in_general()
    name, zero2 = tree.name(target), deepspeed.as_stage_2(case, _zero2(tree))
    # Advice on how to rewrite a model is of no use to someone who only has a config.
    not_theirs = has_no_code(case) or bool(branch and is_packaged(branch.hop.scope.file))
    whole, same_batches = _whole_block(case, tree, target), branches.same_batches(case)
    small = whole if not_theirs and 2 * tree.weights(_block(tree, target)) <= tree.weights(ROOT) else []
    if difference.no_gradient:
        return [*small, branches.keep_in_the_loss(name), zero2]
    in_a_list = tree.is_container(tree.modules[target].parent or ROOT)
    if branch and branches.drops_layers(branch, in_a_list):
        return [branches.agree(case, branch, name), zero2]
    if difference.runs and (padded := branches.padded(case, name, branch)):
        return [*padded, same_batches, zero2]
    if difference.runs and not_theirs:  # every rank has the module's gradient, so ZeRO-2 is enough
        return [*small, deepspeed.as_stage_2(case, replace(_zero2(tree), detail="")), branches.same_count(name)]
    if difference.runs:
        return [*whole, branches.same_count(name), zero2]
    if in_a_list and not (branch and branches.lacks_an_input(branch)):
        return [*whole, branches.run_all(tree, target), zero2]
    if (difference.skipped and difference.extra) or difference.reordered:
        agree = [branches.agree(case, branch, name)] if branch and difference.reordered else []
        return [*(small if not_theirs else whole), *agree, same_batches, zero2]
    dummy = branches.dummy(case, tree, target, _may_be_skipped(case, tree, divergence), branch)
    return [*([] if dummy.edits else small), dummy, same_batches, zero2]


def _may_be_skipped(case: Case, tree: Tree, divergence: Divergence) -> list[int]:
    """A rank that runs an extra branch may not have reached its end. All that the others never run may be in it."""
    recorded = (
        set(case.zero3_divergence.reference.state.order)
        if case.zero3_divergence and divergence.difference.extra
        else None
    )
    unrecorded = [
        module for module in range(len(tree.modules)) if recorded and recorded.isdisjoint(tree.subtree(module))
    ]
    return divergence.difference.skipped + divergence.difference.extra + unrecorded


def _block(tree: Tree, target: int) -> int:
    return next((module for module in tree.ancestors(target) if not tree.is_container(module)), ROOT)


def _whole_block(case: Case, tree: Tree, target: int) -> list[Fix]:
    """As a leaf, the module that chooses is gathered whole. For the model itself that would undo ZeRO-3."""
    block = _block(tree, target)
    if block == ROOT or any(tree.modules[module].leaf for module in tree.lineage(block)):
        return []
    path, kind = tree.modules[block].path, tree.modules[block].type.partition("#")[0]
    set_up = edits.find_set_up(case.readable, case.code)
    model = set_up.model if set_up else "model"
    lines = [
        "from deepspeed.utils import set_z3_leaf_modules",
        f'set_z3_leaf_modules({model}, [type({model}.get_submodule("{path}"))])',
    ]
    edit = edits.insert_before(case.code, set_up.scope, set_up.statement, lines) if set_up else None
    size = tree.weights(block)  # not known from a recorder alone
    fix = _leaf(edit, lines, kind, f" ({branches.weight_count(size)} weights)" if size else "")
    leaves = [module.type.partition("#")[0] for module in tree.modules if module.leaf]
    return [fix if edit else deepspeed.as_leaf(case, fix, kind, leaves) or fix]


def _leaf(edit: Edit | None, lines: list[str] | None, block: str, size: str) -> Fix:
    return Fix(
        f"Make {block} a ZeRO-3 leaf module, so that it is gathered whole, whichever experts or branches run.",
        "" if edit else "Before DeepSpeed starts, add:",
        f"Each GPU holds one whole block{size} while it runs.",
        edits=[edit] if edit else [],
        example=[] if edit else lines or ["deepspeed.utils.set_z3_leaf_modules(model, [<its class>])"],
    )


def _zero2(tree: Tree | None) -> Fix:
    size = f" ({branches.weight_count(tree.weights(ROOT))})" if tree and tree.weights(ROOT) else ""
    return Fix(
        'Use ZeRO-2 ("stage": 2), which gathers no weights.',
        "It can still hang on gradients if the module is trained.",
        f"Every GPU holds all the weights{size}.",
    )
