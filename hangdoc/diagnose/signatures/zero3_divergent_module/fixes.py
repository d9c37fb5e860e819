"""The remedies, best first for the kind of branch that was found. One that the evidence rules out is left out."""

from __future__ import annotations

import ast
from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed
from hangdoc.diagnose.facts.zero3.difference import Difference
from hangdoc.diagnose.fixes import branches, edits
from hangdoc.diagnose.fixes.config import deepspeed
from hangdoc.diagnose.fixes.config.packages import editable
from hangdoc.diagnose.fixes.set_up import before_deepspeed
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.tree import ROOT, Tree
from hangdoc.diagnose.source.branch import Branch, Sides
from hangdoc.diagnose.source.routes import Hop, ModelCode
from hangdoc.diagnose.source.syntax import find

# The most of a model that a leaf may be. One larger than this undoes ZeRO-3.
_LARGEST_LEAF = 2 / 3
_ZERO2 = Fix(
    'Use ZeRO-2 ("stage": 2), which gathers no weights.',
    "It needs the skipped modules to be frozen. Otherwise it hangs too, on their gradients.",
    "Every GPU holds all the weights.",
)


def in_general() -> list[Fix]:
    leaf = _leaf(None, ["deepspeed.utils.set_z3_leaf_modules(model, [<its class>])"], "the block that chooses", "")
    return [branches.dummy_template(), leaf, _ZERO2]


def for_divergence(
    case: Case, model: ModelCode, difference: Difference, target: int | None, sides: Sides, branch: Branch | None
) -> list[Fix]:
    if target is None:
        return in_general()
    tree, name = model.tree, model.tree.name(target)
    leaf, zero2 = _whole_block(case, model, target), _zero2(case, model, difference, branch)
    in_a_list = model.is_in_a_list(target)
    lacks_an_input = bool(branch and branches.lacks_an_input(branch))
    if difference.no_gradient:
        return sorted([branches.keep_in_the_loss(name), *leaf], key=lambda fix: not fix.edits)
    if branch and branches.drops_layers(branch, in_a_list):
        return [branches.agree(case, branch, name), *zero2]
    if difference.reordered and not lacks_an_input:
        return [*leaf, branches.agree(case, branch, name)] if branch else leaf or in_general()[1:2]
    if in_a_list and not lacks_an_input and not difference.runs:
        return [*leaf, branches.run_all(case, tree, target, branch), *zero2]
    if difference.skipped and difference.extra:  # each side lacks a module
        name = listed([tree.name(module) for module in (*difference.skipped, *difference.extra)])
    by_inputs = branches.for_the_inputs(case, name, sides, branch, by_count=bool(difference.runs))
    fixes = [*leaf, *by_inputs, *zero2] if difference.runs and not lacks_an_input else [*by_inputs, *leaf, *zero2]
    is_theirs = branch is None or editable(case, branch.hop.scope.file)
    return sorted(fixes, key=lambda fix: not fix.edits or (bool(is_theirs) and fix in zero2))


def _whole_block(case: Case, model: ModelCode, target: int) -> list[Fix]:
    """As a leaf, the module that chooses is gathered whole when its `forward` begins."""
    tree, block = model.tree, model.block_around(target)
    routes = model.routes(target)
    is_called_from_outside = any(block not in tree.lineage(route[-1].owner or ROOT) for route in routes)
    if block == ROOT or is_called_from_outside or any(tree.modules[each].leaf for each in tree.lineage(block)):
        return []
    if _share(tree, block) > _LARGEST_LEAF:
        return []
    path, kind = tree.modules[block].path, tree.modules[block].type.partition("#")[0]
    set_up = before_deepspeed(case.readable, case.code)
    root = set_up.model if set_up else "model"
    lines = [
        "from deepspeed.utils import set_z3_leaf_modules",
        f'set_z3_leaf_modules({root}, [type({root}.get_submodule("{path}"))])',
    ]
    edit = edits.insert_before(case.code, set_up.scope, set_up.statement, lines) if set_up else None
    fix = _leaf(edit, lines, kind, branches.size(tree, block))
    leaves = [module.type.partition("#")[0] for module in tree.modules if module.leaf]
    return [fix if edit else deepspeed.as_leaf(case, fix, kind, leaves) or fix]


def _share(tree: Tree, block: int) -> float:
    """Of the model's weights, or of its modules where only a recorder saw it."""
    whole = tree.weights(ROOT)
    return tree.weights(block) / whole if whole else len(tree.subtree(block)) / len(tree.modules)


def _leaf(edit: Edit | None, lines: list[str], block: str, size: str) -> Fix:
    title = f"Make {block} a ZeRO-3 leaf module, so that it is gathered whole, whichever experts or branches run."
    needs, cost = (
        "It needs every rank to call that block itself.",
        f"Each GPU holds one whole block{size} while it runs.",
    )
    return edits.fix(title, needs, cost, edit, lines, "Before DeepSpeed starts, add:")


def _zero2(case: Case, model: ModelCode, difference: Difference, branch: Branch | None) -> list[Fix]:
    """It exchanges gradients, so it helps only where every rank makes the same ones."""
    tree = model.tree
    one_sided = {*difference.skipped, *difference.extra, *difference.one_of}
    if branch and branch.guard.runs_when is not None and not difference.runs:
        one_sided |= _in_one_arm(model, branch)
    if difference.no_gradient or difference.reordered or any(map(tree.trains, one_sided)):
        return []
    if one_sided and not tree.weights(ROOT):  # a recorder does not see what is frozen
        return [_ZERO2]
    why = "The modules that differ are frozen" if one_sided else "Every rank runs that module at least once"
    detail = f"{why}, so all ranks make the same gradients. It needs that to hold for every batch."
    cost = f"Every GPU holds the whole model{branches.size(tree, ROOT)}."
    return [deepspeed.as_stage_2(case, replace(_ZERO2, detail=detail, cost=cost))]


def _in_one_arm(model: ModelCode, branch: Branch) -> set[int]:
    """The counters show only the modules that a rank has got to."""
    node, scope = branch.guard.node, branch.hop.scope

    def modules(*trees: ast.AST) -> set[int]:
        calls = find(ast.Call, *trees)
        return {module for call in calls for module in model.runs_through(Hop(scope, call, branch.hop.owner))}

    if branch.hop.owner is None or not isinstance(node, ast.If):
        return set() if branch.hop.owner is None else modules(node)
    following = scope.following(node) * (branch.guard.kind == "exit")
    return modules(*node.body) ^ modules(*node.orelse, *following)
