"""Fixes for ranks that take different branches, whichever framework that hangs."""

from __future__ import annotations

import ast
import os
import re
from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed
from hangdoc.diagnose.facts.skips import Skip
from hangdoc.diagnose.fixes import data, edits
from hangdoc.diagnose.fixes.config.packages import editable
from hangdoc.diagnose.fixes.dummy.rounds import dummy_rounds
from hangdoc.diagnose.fixes.dummy.writer import Dummies, dummies
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.tree import ROOT, Tree
from hangdoc.diagnose.source.branch import Branch, Sides
from hangdoc.diagnose.source.evaluate import is_lacking, operands
from hangdoc.diagnose.source.guards import Guard
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syntax import names_in
from hangdoc.evidence.values import MASK

_DRAWS_A_NUMBER = re.compile(r"\b(rand\w*|uniform|bernoulli|choice)\(")
_IS_EMPTY = re.compile(r"numel\(|len\(|shape\[0\]|size\(0\)|any\(|sum\(|count|num_|n_tok")
_COUNTS = (("billion", 10**9), ("million", 10**6))
_DUMMY_COST = "One forward and backward pass of it on ranks that would only have waited. The loss does not change."


def drops_layers(branch: Branch, in_a_list: bool) -> bool:
    """No input is missing, so the ranks can simply take the same decision."""
    return not lacks_an_input(branch) and (_is_random(branch) or (in_a_list and _feeds_itself(branch)))


def _is_random(branch: Branch) -> bool:
    scope = branch.hop.scope
    sources = [scope.statement_of(store) for name in names_in(branch.guard.test) for store in scope.stores(name)]
    drawn = [branch.guard.test, *(source.value for source in sources if isinstance(source, ast.Assign))]
    return any(_DRAWS_A_NUMBER.search(ast.unparse(node)) for node in drawn)


def _feeds_itself(branch: Branch) -> bool:
    """Layers in a row, each taking the last one's output, and not experts side by side."""
    hop = branch.route[-1]
    statement = hop.scope.statement_of(hop.place)
    targets = names_in(*getattr(statement, "targets", []))
    takes_one = any(isinstance(each, ast.Name) and each.id in targets for each in hop.call.args)
    return takes_one and bool(hop.scope.loops_above(hop.place))


def lacks_an_input(branch: Branch) -> bool:
    values = (
        branch.value(operand, rank) for operand in operands(branch.guard.test) for rank in branch.sides.did_not[:1]
    )
    asks = re.search(r"\bis (not )?None\b", ast.unparse(branch.guard.test))
    return bool(asks) or any(value and is_lacking(value) and value.kind != "tensor" for value in values)


def for_a_skip(case: Case, skip: Skip, by_count: bool = False) -> list[Fix]:
    tree, target, branch = skip.replicas.tree, skip.modules[0], skip.search.branch
    in_a_list = skip.replicas.model.is_in_a_list(target)
    if branch and drops_layers(branch, in_a_list):
        return [agree(case, branch, tree.name(target))]
    if in_a_list and not by_count and not (branch and lacks_an_input(branch)):
        return [run_all(case, tree, target, branch)]
    return for_the_inputs(case, tree.name(target), skip.sides, branch, by_count)


def for_the_inputs(case: Case, name: str, sides: Sides, branch: Branch | None, by_count: bool = False) -> list[Fix]:
    """For batches that differ. In the user's own model a dummy comes first, and in a package's a change of the data."""
    write = dummy_rounds if branch and branch.guard.kind == "loop" else dummies
    found = write(branch) if branch and not branch.route[-1].named else None
    callee = ast.unparse(branch.hop.call.func) if branch else "module"
    in_the_model = same_count(name) if by_count else dummy_template(name, callee)
    if found and branch:
        in_the_model = _written(found, branch.model.tree, name)
        if branch.guard.kind == "loop":
            title = f"Run {name} equally often on every rank, with dummy rounds that join the loss times zero."
            cost = "One tiny all_reduce, and more rounds on ranks that would only wait. The loss does not change."
            in_the_model = replace(in_the_model, title=title, cost=cost)
    is_theirs = branch is None or editable(case, branch.hop.scope.file)
    if found and is_theirs:
        return [in_the_model, data.same_batches(case)]
    if branch and not is_theirs and (collator := data.collator(case, branch) or data.borrowed(case, branch)):
        return [collator, data.same_batches(case)]
    sampler = data.sampler(case, sides)
    return [sampler, in_the_model] if sampler.edits or not is_theirs else [in_the_model, sampler]


def _written(found: Dummies, tree: Tree, name: str) -> Fix:
    weighted = [tree.name(module) for module in tree.outermost(found.modules) if tree.weights(module)]
    needs = [f"It needs modules that give finite values for {'zeros' if found.made_up else 'any batch'}."]
    needs += [f"It needs `{found.not_empty}` never to be empty."] * bool(found.not_empty)
    if found.guessed:
        needs.append(
            f"Check the numbers in {listed([f'dummy_{each}' for each in found.guessed])}: they follow from shapes."
        )
    if places := [f"{os.path.basename(place.file)}:{place.line}" for place in found.left[::-1]]:
        needs.append(f"No dummy could be written for {listed(places)}. If batches differ there too, add one.")
    return Fix(_dummy_title(listed(weighted or [name])), " ".join(needs), _DUMMY_COST, edits=found.edits)


def _dummy_title(name: str) -> str:
    return f"Run {name} on every rank: with a dummy input where there is none, joined to the loss times zero."


def dummy_template(name: str = "the module", callee: str = "self.module") -> Fix:
    example = [f"dummy = {callee}(<the smallest input that it accepts>)", "out = out + 0 * dummy.mean()"]
    where = "On the ranks that skip the call, as in an `else:`, add this. `out` is a tensor that reaches the loss:"
    return Fix(_dummy_title(name), where, _DUMMY_COST, example=example)


def run_all(case: Case, tree: Tree, target: int, branch: Branch | None) -> Fix:
    made = _without_the_test(case, branch) if branch else None
    return Fix(
        f"Run every module of {tree.name(tree.modules[target].parent or ROOT)} on every rank, also on no tokens.",
        "It needs modules that accept an empty tensor, as Linear does. Add each output like the others.",
        "One empty call for each idle module.",
        edits=[made] if made else [],
    )


def _without_the_test(case: Case, branch: Branch) -> Edit | None:
    """Of `if no tokens: continue`, or of `if any tokens:` around the call, in a loop over all of the modules."""
    node, scope = branch.guard.node, branch.hop.scope
    loop = scope.parents.get(node)
    if not (isinstance(node, ast.If) and isinstance(loop, ast.For)) or node.orelse:
        return None
    counts = _IS_EMPTY.search(ast.unparse(node.test)) or names_in(loop.target) & names_in(node.test)
    if not counts or isinstance(node.test, ast.BoolOp) or len(list(ast.walk(node.test))) > 12:
        return None
    if branch.guard.kind == "exit":
        is_plain = [type(each) for each in node.body] == [ast.Continue]
        return edits.replace_statement(case.code, scope, node, []) if is_plain else None
    made = edits.unwrapped(case.code, scope, node)
    return made if made and MASK not in "".join(made.lines) else None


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
    edit = None
    if changed and plain_if and changed.line == statement.lineno and MASK not in test:
        (edit,) = edits.merged([edits.insert_before(case.code, scope, statement, lines), changed])
    needs = "It needs a branch that any rank can take, whatever its own batch holds."
    title, cost = f"Let rank 0 decide for all ranks at {where}.", "One tiny broadcast for each decision."
    return edits.fix(title, needs, cost, edit, lines, "Then branch on decision[0]:")


def same_count(name: str) -> Fix:
    return Fix(
        f"Call {name} equally often on every rank.",
        "Stack its inputs into one call, or pad to the largest count with dummy calls that join the loss times zero.",
        "Stacking needs inputs of one size; padding costs the extra calls.",
    )


def keep_in_the_loss(name: str) -> Fix:
    return Fix(
        f"Keep the output of {name} in the loss on every rank.",
        "Where it is unused or detached, add it times zero:",
        "One backward pass of it. The loss does not change.",
        example=["loss = loss + 0 * output.mean()"],
    )


def size(tree: Tree, module: int) -> str:
    """In brackets. A recorder alone does not know it."""
    weights = tree.weights(module)
    count = next((f"{weights / one:.1f} {unit}" for unit, one in _COUNTS if weights >= one), f"{weights:,}")
    megabytes = weights * (tree.model.bytes_per_weight or 0) / 1e6
    memory = (
        f", {megabytes / 1000:.1f} GB" if megabytes >= 1000 else f", {megabytes:.{1 if megabytes >= 0.1 else 3}f} MB"
    )
    return f" ({count} weights{memory * bool(megabytes)})" if weights else ""
