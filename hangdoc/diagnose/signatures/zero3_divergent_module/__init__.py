"""Under ZeRO-3, some ranks ran a module that others skipped, or ran it more often or in another order."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import doing, listed, named, sentence, verb
from hangdoc.diagnose.facts.held_up import recorded_divergence
from hangdoc.diagnose.facts.history.passes import RecordedDivergence
from hangdoc.diagnose.facts.zero3.difference import Difference
from hangdoc.diagnose.facts.zero3.divergence import Zero3Divergence
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import DecidingValue, Finding, Location
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.model.tree import Tree
from hangdoc.diagnose.signatures.zero3_divergent_module import fixes
from hangdoc.diagnose.signatures.zero3_divergent_module.blame import Divergence, divergences
from hangdoc.diagnose.signatures.zero3_divergent_module.logged import ID, suggest
from hangdoc.diagnose.source.branch import Branch, Search, Sides, find_branch
from hangdoc.diagnose.source.routes import ModelCode
from hangdoc.evidence.ranges import name_ranks

__all__ = ["ID", "TRAITS", "check", "suggest"]

TRAITS = Traits(Tier.MODULE, peers="model", reads_histories=True)
_WHY = (
    "Under ZeRO-3 every rank must run the same modules in the same order, because each holds a slice of every weight."
)
_MAX_TOLD = 2


def check(case: Case) -> Finding | None:
    found = _from_state(case, case.zero3_divergence) if case.zero3_divergence else _from_stacks(case)
    parted = recorded_divergence(case)
    if parted is None or parted.during.kind != "zero3":
        return found
    if found is None or not found.modules or parted.is_past:
        found = _from_history(case, parted)
    found.first_divergence = parted.told()
    return found


def _from_history(case: Case, parted: RecordedDivergence) -> Finding:
    model = ModelCode(parted.tree, case.code)
    skipped, extra = parted.difference()
    divergence = Divergence(parted.odd[0].ranks, parted.usual.ranks, Difference(skipped, extra), parted.undecided)
    suspects, modules = [*divergence.suspects, *parted.odd_ranks], divergence.difference.modules
    finding = _finding(case, parted.tree, not parted.undecided, _told(parted.tree, divergence), suspects, modules)
    finding.step = parted.during.step
    target = modules[0]
    sides = Sides(divergence.odd, divergence.usual) if target in extra else Sides(divergence.usual, divergence.odd)
    search = _search(model, target, sides, divergence)
    if not search.candidates and search.both_ways:
        search = Search(search.call, search.both_ways)
    if search.call is None and (site := parted.usual.site or parted.odd[0].site):
        search.call = Location(site.function, site.file, site.line)
    _locate(finding, case, search, divergence)
    finding.fixes = fixes.for_divergence(case, model, divergence.difference, target, sides, search.branch)
    return finding


def _from_state(case: Case, state: Zero3Divergence) -> Finding:
    model = ModelCode(state.tree, case.code)
    found = divergences(state, model)
    first = found[0]
    suspects = [rank for divergence in found for rank in divergence.suspects]
    told = [_told(state.tree, divergence) for divergence in found[:_MAX_TOLD]]
    if others := [rank.id for divergence in found[_MAX_TOLD:] for rank in divergence.odd]:
        told.append(f"{sentence(name_ranks(others))} left the path elsewhere.")
    modules = dict.fromkeys(module for divergence in found for module in divergence.difference.modules)
    is_inferred = first.difference.tentative and (first.difference.runs or not state.has_recorded_order)
    finding = _finding(case, state.tree, not (first.undecided or is_inferred), " ".join(told), suspects, list(modules))
    finding.evidence = _evidence(case, state)
    target, sides = _target_and_sides(first)
    search = Search(None, []) if target is None else _search(model, target, sides, first)
    _locate(finding, case, search, first)
    finding.fixes = fixes.for_divergence(case, model, first.difference, target, sides, search.branch)
    return finding


def _finding(case: Case, tree: Tree, is_sure: bool, summary: str, odd: list[RankState], modules: list[int]) -> Finding:
    ids = set(draft.ids(odd))
    suspects, paths = [rank.id for rank in case.ranks if rank.id in ids], [tree.modules[each].path for each in modules]
    return Finding(ID, "high" if is_sure else "medium", summary, _WHY, suspects, modules=paths, step=case.step)


def _target_and_sides(divergence: Divergence) -> tuple[int | None, Sides]:
    difference = divergence.difference
    earliest = min(_micro_steps(rank) for rank in divergence.odd + divergence.usual)
    odd, usual = (
        [rank for rank in side if _micro_steps(rank) == earliest] for side in (divergence.odd, divergence.usual)
    )
    if not difference.modules:
        return next(iter(difference.one_of), None), Sides(usual, odd)
    target = difference.modules[0]
    here, there = difference.runs.get(target, (0, 0))
    return target, Sides(odd, usual) if target in difference.extra or here > there else Sides(usual, odd)


def _micro_steps(rank: RankState) -> int:
    return rank.last.counters.get("micro_steps", 0) if rank.last else 0


def _search(model: ModelCode, target: int, sides: Sides, divergence: Divergence) -> Search:
    search = find_branch(model, target, sides, by_count=target in divergence.difference.runs)
    if target in divergence.difference.reordered and search.both_ways:
        return Search(search.call, search.both_ways)
    if target in divergence.difference.no_gradient:
        return Search(search.call, [])
    # Counters cannot always tell a module that was not called from one that returned before calling anything.
    for child in model.tree.children[target][:4] if not search.candidates else []:
        if (inner := find_branch(model, child, sides, by_count=target in divergence.difference.runs)).candidates:
            return inner
    return search


def _told(tree: Tree, divergence: Divergence) -> str:
    def names(modules: list[int]) -> str:
        return listed([tree.name(module) for module in modules])

    def times(count: int) -> str:
        return "once" if count == 1 else f"{count} times"

    odd, usual = sentence(named(divergence.odd)), named(divergence.usual)
    difference = divergence.difference
    if difference.skipped and difference.extra:
        return f"{odd} ran {names(difference.extra)} where {usual} ran {names(difference.skipped)}."
    if difference.skipped:
        return f"{odd} skipped {names(difference.skipped)}, which {usual} ran."
    if difference.extra:
        return f"{odd} ran {names(difference.extra)}, which {usual} skipped."
    if difference.runs:
        module, (here, there) = next(iter(difference.runs.items()))
        return f"{odd} ran {tree.name(module)} {times(here)}, and {usual} ran it {times(there)}."
    if difference.no_gradient:
        return f"{odd} skipped the backward pass of {names(difference.no_gradient)}, which {usual} ran."
    if difference.one_of:
        return f"{odd} skipped one of {names(difference.one_of)}, all of which {usual} ran."
    if difference.reordered:
        return f"{odd} and {usual} run their modules in different orders, starting at {names(difference.reordered)}."
    return f"{odd} took another path through the model than {usual}."


def _evidence(case: Case, state: Zero3Divergence) -> list[str]:
    states = {
        "complete": ("keeps to", "keep to", "the module order that ZeRO-3 recorded"),
        "invalid": ("has left", "have left", "the module order that ZeRO-3 recorded"),
        "record": ("is recording", "are recording", "the module order"),
    }
    lines = []
    for path in (state.reference, *state.parted[:4]):
        singular, plural, what = states[path.state.trace]
        lines.append(
            f"{sentence(name_ranks(path.ids))} {verb(path.ids, singular, plural)} {what}: "
            f"{path.length} entries into this pass, {doing(case.snapshot, path.ranks[0])}."
        )
    return lines


def _locate(finding: Finding, case: Case, search: Search, divergence: Divergence) -> None:
    draft.point_at_search(finding, case, search, draft.ids(divergence.odd))
    if search.branch:
        finding.values = finding.values or _outcome(search.branch, divergence)
    elif search.call is None:
        draft.locate_at_rest(finding, case, divergence.odd[:1])
        shown = "The branch itself could not be told. The line shown is where the odd rank waits."
        finding.evidence += [shown] * bool(finding.location)


def _outcome(branch: Branch, divergence: Divergence) -> list[DecidingValue]:
    """The variables have moved on, but the only guard of a call that was not made must have said no."""
    difference, runs_when = divergence.difference, branch.guard.runs_when
    if runs_when is None or difference.runs or difference.reordered:
        return []
    sides = divergence.odd, divergence.usual
    did_not, ran = sides if difference.skipped or difference.one_of else sides[::-1]
    outcomes = [(draft.ids(did_not), str(not runs_when).lower()), (draft.ids(ran), str(runs_when).lower())]
    return [DecidingValue(ast.unparse(branch.guard.test), outcomes)]


def _from_stacks(case: Case) -> Finding | None:
    """Where ZeRO-3's state is unreadable or keeps no order: all ranks are inside one step, in waits that differ."""
    ranks = case.readable
    fetching = [rank for rank in ranks if Role.ZERO3_FETCH in rank.roles]
    in_zero3 = all(rank.roles & {Role.ZERO3_FETCH, Role.ZERO3_REDUCE} for rank in ranks)
    on_gpu = any(rank.rank.uses_cuda for rank in ranks)
    has_an_order = any(state.trace != "invalid" for rank in ranks for state in rank.rank.zero3)
    state_would_tell = all(rank.rank.zero3 for rank in ranks) and (has_an_order or on_gpu)
    if not case.all_wait or not in_zero3 or state_would_tell or not 0 < len(fetching) < len(ranks) or case.dead:
        return None
    reducing = [rank for rank in ranks if Role.ZERO3_FETCH not in rank.roles]
    ids = [rank.id for rank in fetching]
    finding = Finding(
        ID,
        # On a GPU, ranks can stop in different places behind one stuck collective.
        "low" if on_gpu else "medium",
        f"{sentence(name_ranks(ids))} still {verb(ids, 'gathers', 'gather')} weights where {named(reducing)} "
        f"already {verb(reducing, 'reduces', 'reduce')} gradients: "
        "the ranks seem to have run different modules.",
        _WHY,
        suspect_ids=[rank.id for rank in ranks],
        step=case.step,
        evidence=["Only the stacks show this. They cannot say which side left the path, or over which module."],
        fixes=fixes.in_general(),
    )
    frames = dict.fromkeys(rank.user_frames[0][0] for rank in fetching + reducing if rank.user_frames)
    finding.related_locations = [Location.of(frame) for frame in frames]
    return finding
