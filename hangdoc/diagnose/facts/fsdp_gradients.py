"""A module that was skipped inside an FSDP2 unit. All ranks gather alike, but some reduce fewer gradients."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoc.diagnose.facts import skips
from hangdoc.diagnose.facts.calls import op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.rewinding import at_their_calls
from hangdoc.diagnose.facts.skips import Skip
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.branch import Branch, Search, Sides, find_branch
from hangdoc.diagnose.source.evaluate import operands
from hangdoc.diagnose.source.syntax import names_in
from hangdoc.evidence import paths


@dataclass
class ShortReduce:
    skip: Skip  # its modules stand for all of their kind: the sizes do not tell which layer, or which expert
    sizes: tuple[int, int]  # the smallest, and the largest


def short_reduce(case: Case) -> ShortReduce | None:
    then = at_their_calls(case.whole)
    ranks = [then.by_id[rank.id] for rank in case.readable]
    ops = [op_of(rank) for rank in ranks]
    sizes = {rank.id: op.elements for rank, op in zip(ranks, ops, strict=True) if op.elements}
    reduces = all(Role.FSDP_REDUCE in rank.roles for rank in ranks) and len({op.key for op in ops}) == 1
    if not reduces or len(sizes) < len(ranks) or len(set(sizes.values())) < 2:
        return None
    most = max(sizes.values())
    sides = Sides(*([rank for rank in case.readable if (sizes[rank.id] == most) is full] for full in (True, False)))
    for replicas in skips.replicas_of(case, ["fsdp2"]):
        tree, units = replicas.tree, set(replicas.first.units)
        above_a_unit = {module for unit in units for module in tree.lineage(unit)}
        inside = [module for module in tree.weighted() if module not in units]
        guarded = [
            each for each in skips.guarded(replicas, Sides(case.readable, []), inside) if each[0] not in above_a_unit
        ]
        guarded = [each for each in guarded if _may_differ(each[1])]
        # A package's own conditions, such as peft's on its adapters, seldom depend on the batch.
        guarded = [each for each in guarded if not paths.is_installed(each[1].hop.scope.file)] or guarded
        modules = tree.outermost(module for module, _ in guarded)
        searches = {
            module: each for module in modules if (each := find_branch(replicas.model, module, sides)).candidates
        }
        seen = {module: each for module, each in searches.items() if each.branch and each.branch.is_confirmed()}
        if found := seen or searches:
            candidates = {branch.guard.test: branch for each in found.values() for branch in each.candidates}
            search = Search(next(iter(found.values())).call, list(candidates.values()))
            return ShortReduce(Skip(replicas, list(found), sides, search, True), (min(sizes.values()), most))
    return None


def _may_differ(branch: Branch) -> bool:
    """Not where the values show that all ranks decided alike, nor a test of the configuration."""
    outcomes = {branch.lets_through(rank) for rank in branch.sides.ran}
    return outcomes not in ({True}, {False}) and any(
        "self" not in names_in(each) for each in operands(branch.guard.test)
    )
