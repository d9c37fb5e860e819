"""Under FSDP or FSDP2, some ranks ran a unit that others did not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts import skips
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, listed, named, sentence
from hangdoc.diagnose.facts.fsdp import Divergence, fsdp_divergence
from hangdoc.diagnose.facts.fsdp_gradients import ShortReduce, short_reduce
from hangdoc.diagnose.facts.held_up import all_held, recorded_divergence
from hangdoc.diagnose.facts.history.passes import RecordedDivergence
from hangdoc.diagnose.facts.rewinding import at_their_calls
from hangdoc.diagnose.facts.skips import Replicas, Skip
from hangdoc.diagnose.findings import draft, sharded
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.fixes import branches, edits
from hangdoc.diagnose.fixes.config.settings import config_of, has_no_code, setting_fix
from hangdoc.diagnose.fixes.set_up import before_the_loop
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.model.tree import ROOT
from hangdoc.diagnose.source.branch import Sides
from hangdoc.diagnose.source.routes import ModelCode
from hangdoc.evidence.replica import Replica

ID = "fsdp-divergent-module"
TRAITS = Traits(Tier.MODULE, peers="model", reads_histories=True)
_REDUCES_UNUSED_FROM = [2, 13]
_WHY_GRADIENTS = (
    "FSDP2 sends only the gradients that a rank has made, so all ranks must use the same weights of a unit."
)
_CLASSES = "fsdp_transformer_layer_cls_to_wrap"
_WHY = "Under FSDP every rank must run the same units in the same order, because each holds a slice of their weights."


def check(case: Case) -> Finding | None:
    found = fsdp_divergence(case) if all_held(case) else None
    parted = recorded_divergence(case)
    if parted is None or parted.during.kind == "zero3":
        if not found and all_held(case) and (short := short_reduce(case)):
            return _of_fewer_gradients(case, short)
        return _finding(case, found) if found else None
    from_state = found and found.skip.in_state and not parted.is_past
    finding = _finding(case, found) if found and from_state else _from_history(case, parted)
    finding.first_divergence = parted.told()
    return finding


def _from_history(case: Case, parted: RecordedDivergence) -> Finding:
    skipped, extra = parted.difference()
    odd, usual = parted.odd_ranks, parted.usual.ranks
    # What tells the side that changed is the pass before, which stands in for all earlier ones.
    ever_ran = parted.usual.modules if parted.during.number > 1 else []
    replica = Replica("fsdp" if parted.during.kind == "fsdp" else "fsdp2", parted.during.model, ever_ran=ever_ran)
    replicas = Replicas(ModelCode(parted.tree, case.code), dict.fromkeys(draft.ids(case.ranks), replica))
    skip = skips.from_state(replicas, skipped or extra, Sides(usual, odd) if skipped else Sides(odd, usual))
    finding = _finding(case, Divergence(skip, "other" if skipped and extra else "skipped", extra if skipped else []))
    finding.evidence = []
    if parted.is_past:
        finding.step = None  # FSDP counts no steps
    return finding


def _finding(case: Case, found: Divergence) -> Finding:
    skip, sides = found.skip, found.skip.sides
    suspects, summary = _blame(case, found)
    decided = skip.in_state or at_their_calls(case.whole).all_at_their_ops
    confidence: Confidence = "high" if decided and len(suspects) < len(case.ranks) else "medium"
    finding = draft.new_finding(ID, confidence, summary, _WHY, case, suspects)
    finding.evidence = [f"{are(draft.ids(side))} {activities(case, side)}." for side in (sides.did_not, sides.ran)]
    if not skip.in_state:
        finding.evidence.append("FSDP's own record of this pass is gone. The values in the condition show this.")
    draft.point_at_branch(finding, case, skip)
    finding.fixes = _fixes(case, found)
    return finding


def _of_fewer_gradients(case: Case, found: ShortReduce) -> Finding:
    skip, sides = found.skip, found.skip.sides
    tree = skip.replicas.tree
    parents = ((module, tree.modules[module].parent or ROOT) for module in skip.modules)
    lists = (parent if tree.is_container(parent) else module for module, parent in parents)
    names = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", tree.name(module)) for module in lists))
    fewer = f"{sentence(named(sides.did_not))} made fewer gradients than {named(sides.ran)}"
    summary = f"{fewer}, by skipping some of {listed(names)}."
    is_seen = skip.search.branch and skip.search.branch.is_confirmed()
    finding = draft.new_finding(ID, "high" if is_seen else "medium", summary, _WHY_GRADIENTS, case, sides.did_not)
    finding.evidence = [
        f"In one reduce_scatter, {named(sides.did_not)} sent {found.sizes[0]:,} gradient values "
        f"and {named(sides.ran)} sent {found.sizes[1]:,}."
    ]
    draft.point_at_branch(finding, case, skip)
    finding.modules = names
    finding.fixes = _fixes(case, Divergence(skip, "no gradient", []))
    return finding


def _is_new(case: Case, skip: Skip, module: int, side: list[RankState]) -> bool:
    """No earlier step ran it, on the ranks that do not run it now."""
    inside = set(skip.replicas.tree.subtree(module))
    replica = skip.replicas.of(side[0])
    has_history = case.step != 0 and bool(replica.ever_ran)
    return has_history and inside.isdisjoint(replica.ever_ran)


def _blame(case: Case, found: Divergence) -> tuple[list[RankState], str]:
    skip = found.skip
    ran, did_not, names = skip.sides.ran, skip.sides.did_not, listed(skip.names)
    if found.how == "fewer runs":
        odd, usual, word = (ran, did_not, "more") if len(ran) < len(did_not) else (did_not, ran, "less")
        return odd, f"{sentence(named(odd))} ran {names} {word} often than {named(usual)}."
    is_new = _is_new(case, skip, skip.modules[0], did_not)
    if found.how == "skipped":
        if is_new:
            return ran, f"{sentence(named(ran))} ran {names}, which {named(did_not)} skipped."
        return did_not, f"{sentence(named(did_not))} skipped {names}, which {named(ran)} ran."
    instead = listed([skip.replicas.tree.name(module) for module in found.instead])
    other_is_new = _is_new(case, skip, found.instead[0], ran)
    if is_new > other_is_new or (is_new == other_is_new and len(ran) < len(did_not)):
        return ran, f"{sentence(named(ran))} ran {names} where {named(did_not)} ran {instead}."
    undecided = is_new == other_is_new and len(ran) == len(did_not)
    suspects = sorted([*did_not, *ran * undecided], key=lambda rank: rank.rank.rank or 0)
    return suspects, f"{sentence(named(did_not))} ran {instead} where {named(ran)} ran {names}."


def _fixes(case: Case, found: Divergence) -> list[Fix]:
    skip = found.skip
    fixes = branches.for_a_skip(case, skip, by_count=found.how == "fewer runs")
    if found.how == "no gradient":
        return sorted([*fixes[:1], *_reduce_unused(case), *fixes[1:]], key=lambda fix: not fix.edits)
    wrap_above = _in_accelerates_config(case, skip) or _wrap_above(skip)
    by_config = has_no_code(case) and not fixes[0].edits and (wrap_above.edits or wrap_above.example)
    return [wrap_above, *fixes] if by_config else [fixes[0], wrap_above, *fixes[1:]]


def _reduce_unused(case: Case) -> list[Fix]:
    version = [int(number) for number in re.findall(r"\d+", case.readable[0].rank.versions.get("torch", ""))[:2]]
    if version and version < _REDUCES_UNUSED_FROM:
        return []
    set_up = before_the_loop(case.readable, case.code)
    line = f"{set_up.model if set_up else 'model'}.set_reduce_scatter_unused_params(True)"
    edit = edits.insert_before(case.code, set_up.scope, set_up.statement, [line]) if set_up else None
    title = "Have FSDP send zeros for the weights that got no gradient."
    cost = "The optimizer then steps those weights too, with a gradient of zero."
    return [edits.fix(title, "It needs PyTorch 2.13.", cost, edit, [line], "After fully_shard(), add:")]


def _in_accelerates_config(case: Case, skip: Skip) -> Fix | None:
    """Names the classes that are units now, but for those in the skipped modules. FSDP2 needs a call as well."""
    options, tree, replica = config_of(case).accelerate, skip.replicas.tree, skip.replicas.first
    if options is None or _CLASSES not in options.settings or replica.kind != "fsdp":
        return None
    inside = {tree.modules[module].type for target in skip.modules for module in tree.subtree(target)}
    units = dict.fromkeys(tree.modules[unit].type for unit in replica.units if unit != ROOT)
    kept = [kind for kind in units if kind not in inside]
    if not kept or not all(kind.isidentifier() for kind in kept):
        return None
    title = f"Wrap above the branch: make no unit of {tree.name(skip.modules[0])} or of what is in it."
    return setting_fix(Fix(title, "", "It is gathered with the unit around it."), options, {_CLASSES: ",".join(kept)})


def _wrap_above(skip: Skip) -> Fix:
    tree, target = skip.replicas.tree, skip.modules[0]
    block = skip.replicas.model.block_around(target)
    detail = f"Leave {tree.name(target)} and what is in it out of the wrap policy."
    if skip.replicas.first.kind == "fsdp2":
        detail = (
            f"Do not pass {tree.name(target)} or what is in it to fully_shard. If it is trained, also call "
            "set_reduce_scatter_unused_params(True) on the model, which older versions of PyTorch lack."
        )
    return Fix(
        f"Wrap above the branch: make {tree.name(block)} one unit.", detail, "Each GPU holds all of it while it runs."
    )


_WRAP_ABOVE = Fix("Wrap the module that holds the branch, not those inside it.", "", "More memory.")
_hint = Hints(ID, _WHY, [branches.dummy_template(), _WRAP_ABOVE])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if case.logs.events("fsdp-order-differs"):
        yield _hint(case, Support.STATED, "FSDP found that the ranks ran different modules.")
    yield from sharded.suggest(_hint, case, root, "fsdp")
