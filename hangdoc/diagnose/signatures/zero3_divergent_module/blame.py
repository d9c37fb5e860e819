"""From the paths that parted to who left whom, over which modules."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hangdoc.diagnose.facts import skips
from hangdoc.diagnose.facts.skips import Replicas
from hangdoc.diagnose.facts.zero3.departure import from_recorded_order
from hangdoc.diagnose.facts.zero3.difference import Difference, between_counters, between_sequences
from hangdoc.diagnose.facts.zero3.divergence import Zero3Divergence
from hangdoc.diagnose.facts.zero3.path import Path, passes_ahead
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.signatures.zero3_divergent_module.loops import by_the_loops
from hangdoc.diagnose.source.branch import Search, Sides, find_branch
from hangdoc.diagnose.source.guards import guards_of
from hangdoc.diagnose.source.routes import ModelCode

# Each guard that is looked up costs a search of the source.
_MAX_CANDIDATES = 16


@dataclass
class Divergence:
    """The ranks in `odd` did `difference`, compared with those in `usual`."""

    odd: list[RankState]
    usual: list[RankState]
    difference: Difference
    undecided: bool = False  # nothing says which side is the odd one

    @property
    def suspects(self) -> list[RankState]:
        return self.odd + self.usual if self.undecided else self.odd


def divergences(state: Zero3Divergence, model: ModelCode) -> list[Divergence]:
    """Those of the most ranks first."""
    usual = [rank for path in (state.reference, *state.alongside) for rank in path.ranks]
    merged: dict[str, Divergence] = {}
    for path in state.parted:
        found = Divergence(list(path.ranks), usual, _difference(state, path))
        if found.difference.tentative:
            found.difference = _settled_by_source(found, model)
        if found.difference.runs:
            found.difference.runs = _repeated_from_above(found, model)
        if not (found.difference.modules or found.difference.one_of) and passes_ahead(state.reference, path) == 0:
            found.difference = (
                _by_the_values(found, model) or by_the_loops(model, state.reference, path) or found.difference
            )
        if state.has_recorded_order and found.difference.extra and not found.difference.skipped:
            found.difference.skipped = _alternatives(found, model, state.reference.state.order)
        if _is_only_put_off(found, path, model):
            found.difference = Difference(reordered=found.difference.skipped + found.difference.extra)
        if not state.has_recorded_order:
            found = _skippers_as_odd(found)
        key = repr(found.difference)
        if key in merged:
            merged[key].odd = _joined(merged[key].odd, found.odd)
            merged[key].usual = _joined(merged[key].usual, found.usual)
        else:
            merged[key] = found
    return sorted(merged.values(), key=lambda found: (not found.difference.modules, -len(found.odd)))


def _joined(ranks: list[RankState], more: list[RankState]) -> list[RankState]:
    return list({rank.id: rank for rank in (*ranks, *more)}.values())


def _difference(state: Zero3Divergence, path: Path) -> Difference:
    tree, reference = state.tree, state.reference
    if reference.sequence is not None and path.sequence is not None:
        found = between_sequences(tree, reference, path)
        if not found.modules:  # it may be the reference whose backward passed something over
            reverse = between_sequences(tree, path, reference)
            found.reordered = reverse.modules
        return found
    if state.has_recorded_order:
        return from_recorded_order(tree, reference, path)
    return between_counters(tree, reference, path)


def _repeated_from_above(found: Divergence, model: ModelCode) -> dict[int, tuple[int, int]]:
    """A block's counter may move only when it returns. If it always calls a module once, it ran as often as that."""
    runs, sides = found.difference.runs, Sides(found.odd, found.usual)
    module, counts = next(iter(runs.items()))
    while not (branches := find_branch(model, module, sides, by_count=True).candidates):
        calls = {(route[-1].owner, route[-1].call) for route in model.routes(module)}
        if len(calls) != 1 or not (block := calls.pop()[0]):
            return runs
        module = block
    # The line may call a block whose own source is torch's, such as a Sequential.
    module = next((each for each in model.called(branches[0].route[-1]) if each in model.tree.lineage(module)), module)
    return {module: counts} | {each: runs[each] for each in runs if module not in model.tree.lineage(each)}


def _by_the_values(found: Divergence, model: ModelCode) -> Difference | None:
    """Once a GPU rank is through backward its counters are clear, but it still holds that step's batch."""
    skip = skips.from_source(Replicas(model, {}), [*found.odd, *found.usual], model.tree.weighted())
    if skip and found.odd in (skip.sides.did_not, skip.sides.ran):
        return Difference(skipped=skip.modules) if found.odd == skip.sides.did_not else Difference(extra=skip.modules)
    return None


def _is_only_put_off(found: Divergence, path: Path, model: ModelCode) -> bool:
    """A rank still in forward has not skipped a module that both arms of the branch call."""
    if not found.difference.skipped or path.stage != "forward":
        return False
    search = find_branch(model, found.difference.skipped[0], Sides(found.usual, found.odd))
    return bool(search.both_ways) and not search.candidates


def _alternatives(found: Divergence, model: ModelCode, order: list[int]) -> list[int]:
    """What the others ran in place of an extra module: the source shows it before the odd rank's counters can."""
    extra, tree = found.difference.extra[0], model.tree
    branch = find_branch(model, extra, Sides(found.odd, found.usual)).branch
    if branch is None or branch.hop.owner is None:
        return []
    if branch.guard.kind == "choice":
        calls = [branch.hop.call]
    else:
        scope, guard = branch.hop.scope, branch.guard
        other_arm = replace(guard, runs_when=not guard.runs_when)
        calls = [call for call in scope.calls if guard.kind == "branch" and other_arm in guards_of(scope, call)]
    possible = {module for call in calls for module in model.runs_through(replace(branch.hop, call=call))}
    possible -= set(model.runs_through(branch.hop)) if branch.guard.kind == "branch" else set()
    return tree.outermost(module for module in order if module in possible)


def _skippers_as_odd(found: Divergence) -> Divergence:
    """With no recorded order, the side that left something out is the odd one. Failing that, the smaller."""
    difference = found.difference
    fewer_runs = all(here < there for here, there in difference.runs.values())
    if difference.one_of:
        return found
    one_way = bool(difference.modules) and not difference.reordered and not (difference.skipped and difference.extra)
    if not one_way:
        found.undecided = not difference.modules or len(found.odd) >= len(found.usual)
        return found
    if difference.extra or not fewer_runs:
        runs = {module: (there, here) for module, (here, there) in difference.runs.items()}
        return Divergence(found.usual, found.odd, replace(difference, skipped=difference.extra, extra=[], runs=runs))
    return found


def _settled_by_source(found: Divergence, model: ModelCode) -> Difference:
    """A module that is always called cannot have been skipped: the other rank just has not got there."""

    def guarded(modules: list[int], ran: list[RankState], did_not: list[RankState]) -> list[tuple[int, Search]]:
        searches = ((module, find_branch(model, module, Sides(ran, did_not))) for module in modules[:_MAX_CANDIDATES])
        return [(module, search) for module, search in searches if search.candidates]

    difference = found.difference
    skipped = guarded(difference.skipped, found.usual, found.odd)
    extra = guarded(difference.extra, found.odd, found.usual)
    if confirmed := [module for module, search in skipped + extra if search.branch and search.branch.is_confirmed()]:
        skipped, extra = ([entry for entry in side if entry[0] in confirmed] for side in (skipped, extra))
    if skipped and extra and _same_guard_in_a_loop(skipped[0][1], extra[0][1]):
        # Both are on their way through one list, so the rank at the later module passed over the earlier.
        skipped, extra = (skipped[:1], []) if skipped[0][0] < extra[0][0] else ([], extra[:1])
    elif len(skipped) > 1 and not difference.extra and not _one_guard(skipped):
        at_one_call = len({search.call for _, search in skipped}) == 1
        return Difference(one_of=[module for module, _ in skipped] if at_one_call else [], tentative=True)
    return Difference([module for module, _ in skipped], [module for module, _ in extra], tentative=True)


def _same_guard_in_a_loop(one: Search, other: Search) -> bool:
    return one.call == other.call and one.candidates[0].guard.kind != "choice"


def _one_guard(found: list[tuple[int, Search]]) -> bool:
    """Several modules under one `if` are all skipped. Several candidates at one call are alternatives."""
    guards = {search.candidates[0].guard.test for _, search in found}
    return len(guards) == 1 and len({search.call for _, search in found}) == len(found)
