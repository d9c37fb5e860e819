"""The loop that went round more often on one path. Backward takes the counters back, so they may no longer show it."""

from __future__ import annotations

import ast
from collections import defaultdict

from hangdoc.diagnose.facts.skips import Replicas, guarded
from hangdoc.diagnose.facts.zero3.departure import runs_that_fit
from hangdoc.diagnose.facts.zero3.difference import Difference
from hangdoc.diagnose.facts.zero3.path import Path
from hangdoc.diagnose.source.branch import Branch, Sides
from hangdoc.diagnose.source.guards import guards_of
from hangdoc.diagnose.source.routes import ModelCode
from hangdoc.diagnose.source.syntax import find


def by_the_loops(model: ModelCode, reference: Path, odd: Path) -> Difference | None:
    """By the lengths of what it goes through, or by the number of entries. It is tentative unless both agree."""
    tree = model.tree
    loops: dict[ast.expr, list[Branch]] = defaultdict(list)
    for _, branch in guarded(Replicas(model, {}), Sides(odd.ranks, reference.ranks), tree.weighted(), by_count=True):
        if branch.guard.kind == "loop":
            loops[branch.guard.test].append(branch)
    seen, possible = [], []
    for branches in loops.values():
        looped = tree.outermost(module for each in branches for module in model.called(each.route[-1]))
        here, there = (branches[0].rounds(path.ranks[0]) for path in (odd, reference))
        fitted = runs_that_fit(tree, reference, odd, looped) if reference.state.trace == "complete" else None
        if here is None or there is None:
            possible += [Difference(runs=fitted, tentative=True)] if fitted else []
        elif here and there and here != there:
            if fitted and all(ran * there == usual * here for ran, usual in fitted.values()):
                seen.append(Difference(runs=fitted))
            elif not fitted and all(map(_runs_in_every_round, branches)):
                seen.append(Difference(runs=dict.fromkeys(looped, (here, there)), tentative=True))
    return seen[0] if seen else possible[0] if len(possible) == 1 else None


def _runs_in_every_round(branch: Branch) -> bool:
    guards = (guard for hop in reversed(branch.route[branch.level :]) for guard in guards_of(hop.scope, hop.place))
    stops = find((ast.Break, ast.Return), branch.guard.node)
    return next(guards) == branch.guard and not stops
