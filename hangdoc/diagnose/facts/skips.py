"""Modules that some ranks ran and others did not, under DDP, FSDP, ZeRO-1 and ZeRO-2."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.tree import ROOT, Tree
from hangdoc.diagnose.source.branch import Branch, Search, Sides, find_branch
from hangdoc.diagnose.source.order import lead
from hangdoc.diagnose.source.routes import Hop, ModelCode
from hangdoc.evidence.replica import Replica

REPLICATED, FSDP = ("ddp", "zero1", "zero2"), ("fsdp", "fsdp2")
# Each costs a search of the source.
_MAX_SEARCHED = 64


@dataclass
class Replicas:
    """One model, on every rank in sight."""

    model: ModelCode
    by_rank: dict[str, Replica]

    @property
    def tree(self) -> Tree:
        return self.model.tree

    @property
    def first(self) -> Replica:
        return next(iter(self.by_rank.values()))

    def of(self, rank: RankState) -> Replica:
        return self.by_rank[rank.id]


@dataclass
class Skip:
    replicas: Replicas
    modules: list[int]
    sides: Sides
    search: Search
    in_state: bool  # the framework's own state shows it, and not just the values in a condition

    @property
    def names(self) -> list[str]:
        return [self.replicas.tree.name(module) for module in self.modules]


def replicas_of(case: Case, kinds: Collection[str]) -> list[Replicas]:
    found: dict[str, dict[str, Replica]] = {}
    for rank in case.readable:
        for replica in rank.rank.replicas:
            if replica.kind in kinds and replica.model in case.snapshot.models:
                found.setdefault(replica.model, {})[rank.id] = replica
    everywhere = (key for key, by_rank in found.items() if len(by_rank) == len(case.readable))
    return [Replicas(ModelCode(Tree(case.snapshot.models[key]), case.code), found[key]) for key in everywhere]


def in_one_round(case: Case) -> bool:
    paths = [case.call_path(rank) for rank in case.readable]
    return not any(lead(path, paths[0]).rounds for path in paths)


def from_state(replicas: Replicas, modules: Iterable[int], sides: Sides, by_count: bool = False) -> Skip:
    tree = replicas.tree
    named = tree.outermost(
        _guarded_whole(replicas, module, sides) for module in tree.outermost(modules)[:_MAX_SEARCHED]
    )
    return Skip(replicas, named, sides, find_branch(replicas.model, named[0], sides, by_count), in_state=True)


def _guarded_whole(replicas: Replicas, module: int, sides: Sides) -> int:
    """The state shows layers with weights. What the user's branch leaves out may be a module above them."""
    for candidate in replicas.tree.lineage(module)[:-1]:
        if candidates := find_branch(replicas.model, candidate, sides).candidates:
            hop = candidates[0].route[-1]
            return next(
                (found for found in replicas.tree.lineage(module) if found in replicas.model.called(hop)), candidate
            )
    return module


def from_source(replicas: Replicas, ranks: list[RankState], modules: Iterable[int]) -> Skip | None:
    """A condition above one of these modules that, by the values read, held on some ranks and not on others."""
    found: list[tuple[int, Branch]] = []
    for module, branch in guarded(replicas, Sides(ranks, []), modules):
        through = {rank.id: branch.lets_through(rank) for rank in ranks}
        if {True, False} == set(through.values()) and (not found or found[0][1].guard == branch.guard):
            sides = Sides(*([rank for rank in ranks if through[rank.id] is side] for side in (True, False)))
            # The condition may be above only a part of the module, which the line calls by itself.
            parts = [
                each for each in replicas.model.called(branch.route[-1]) if module in replicas.tree.ancestors(each)
            ]
            ran = [each for each in parts or [module] if _only_ran_there(replicas.model, each, branch, sides)]
            if replicas.by_rank and replicas.first.kind in REPLICATED:
                ran = list(filter(replicas.tree.trains, ran))
            found += [(each, replace(branch, sides=sides, target=each)) for each in ran]
    if not found:
        return None
    branch = found[0][1]
    last = branch.route[-1]
    search = Search(last.scope.location(last.call.lineno), [branch])
    return Skip(replicas, replicas.tree.outermost(module for module, _ in found), branch.sides, search, False)


def _only_ran_there(model: ModelCode, module: int, branch: Branch, sides: Sides) -> bool:
    """No further condition keeps the ranks that passed this one from it, and its own parent does not call it too."""
    further = find_branch(model, module, Sides(sides.did_not, sides.ran)).candidates
    # Another call of the module has conditions of its own.
    further = [each for each in further if each.hop.owner is None or each.hop in branch.route]
    if any(all(each.lets_through(rank) is False for rank in sides.ran) for each in further):
        return False
    parent = model.tree.modules[module].parent
    forward = model.method(parent, "forward") if parent is not None and parent != branch.route[-1].owner else None
    return not (forward and any(module in model.called(Hop(forward, call, parent)) for call in forward.calls))


def guarded(
    replicas: Replicas, sides: Sides, modules: Iterable[int], by_count: bool = False
) -> list[tuple[int, Branch]]:
    """Those of these modules, or of the ones above them, whose call is under a condition."""
    tree = replicas.tree
    wanted = {above for module in modules for above in tree.lineage(module)} - {ROOT}
    # Layers of one list have the same source.
    kinds = {re.sub(r"\b\d+\b", "", tree.modules[module].path): module for module in sorted(wanted, reverse=True)}
    callable_ones = (module for module in kinds.values() if not tree.is_container(module))
    outer_first = sorted(callable_ones, key=lambda module: (len(tree.lineage(module)), module))[:_MAX_SEARCHED]
    searches = ((module, find_branch(replicas.model, module, sides, by_count)) for module in outer_first)
    return [(module, branch) for module, search in searches for branch in search.candidates]


@once_per_case
def missing_gradients(case: Case) -> Skip | None:
    """Some ranks have run their backward pass, and lack a gradient that a rank in backward has."""
    for replicas in replicas_of(case, REPLICATED):
        reducing = [rank for rank in case.readable if rank.phase == "backward" or rank.rank.uses_cuda]
        if replicas.first.finds_unused or not reducing:
            continue
        fullest = {module for rank in reducing for module in replicas.of(rank).gradients}
        done = [rank for rank in case.readable if rank.phase != "backward" and replicas.of(rank).gradients]
        if lacking := [rank for rank in done if fullest.difference(replicas.of(rank).gradients)]:
            modules = sorted(fullest.difference(replicas.of(lacking[0]).gradients))
            return from_state(
                replicas, modules, Sides([rank for rank in case.readable if rank not in lacking], lacking)
            )
        # A frozen module may be skipped, and only a gradient shows that one is not frozen.
        weighted = [index for index, module in enumerate(replicas.tree.modules) if module.weights and not module.frozen]
        trained = fullest if fullest and replicas.first.kind == "ddp" else weighted
        if in_one_round(case) and (skip := from_source(replicas, case.readable, trained)):
            return skip
    return None
