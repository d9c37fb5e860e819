"""Proof that ranks took different paths through a ZeRO-3 model. Resting in different places is none."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoc.diagnose.facts.zero3.path import Path, has_finished, passes_ahead, stage_of
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.tree import Tree
from hangdoc.evidence.snapshot import Snapshot


@dataclass
class Zero3Divergence:
    tree: Tree
    reference: Path  # the furthest along the recorded order, or else the place with the most ranks
    alongside: list[Path]  # not shown to differ from the reference
    parted: list[Path]

    @property
    def has_recorded_order(self) -> bool:
        return self.reference.state.trace == "complete"


def find_zero3_divergence(snapshot: Snapshot, ranks: list[RankState], stacks_tell: bool) -> Zero3Divergence | None:
    """`stacks_tell`: each rank's stack shows the very collective that it is blocked in."""
    for key, model in snapshot.models.items():
        paths = _paths(ranks, key)
        if len(paths) < 2:
            continue
        tree = Tree(model)
        reference = max(paths, key=_standing)
        others = [path for path in paths if path is not reference]
        parted = [path for path in others if _have_parted(tree, reference, path)]
        if stacks_tell and not parted:
            parted = [path for path in others if _gathers_against_a_reduce(reference, path)]
        if parted and reference.state.trace == "complete":
            # Once the recorded order is known to hold for some, all who left it are odd.
            parted = [path for path in others if path.state.trace != "complete" or any(path is p for p in parted)]
        if parted:
            alongside = [path for path in others if not any(path is odd for odd in parted)]
            return Zero3Divergence(tree, reference, alongside, parted)
    return None


def _paths(ranks: list[RankState], model: str) -> list[Path]:
    paths: dict[object, Path] = {}
    for rank in ranks:
        for state in rank.rank.zero3:
            if state.model == model:
                stage = stage_of(rank, state)
                place = (state.trace, state.entered, state.entering, state.micro_steps, stage)
                key = (place, tuple(state.pending), tuple(state.order), tuple(state.gradients))
                paths.setdefault(key, Path(state, stage)).ranks.append(rank)
    return list(paths.values())


def _standing(path: Path) -> tuple[int, ...]:
    if path.state.trace == "complete":
        return 1, path.state.micro_steps or 0, path.length
    return 0, len(path.ranks), path.length


def _have_parted(tree: Tree, reference: Path, other: Path) -> bool:
    ahead = passes_ahead(reference, other)
    left_alone = reference.state.trace == "complete" and other.state.trace == "invalid"
    if ahead != 0:
        # It takes two passes to record an order again, so the reference kept to it in the pass where the other left.
        return left_alone and ahead == 1
    if left_alone and (reference.length >= other.length or has_finished(reference, other)):
        return True
    if reference.sequence is not None and other.sequence is not None:
        if any(ours != theirs for ours, theirs in zip(reference.sequence, other.sequence, strict=False)):
            return True
    elif reference.state.trace == other.state.trace and not _any_weights_differ(tree, reference, other):
        return False  # with no order to keep to, ranks may differ in modules that gather nothing
    return _ended_short(reference, other) or _ended_short(other, reference) or _cross(tree, reference, other)


def _gathers_against_a_reduce(one: Path, other: Path) -> bool:
    """With no order on either side the counters may prove nothing, but one path has one sequence of collectives."""
    waits = [path.ranks[0].roles & {Role.ZERO3_FETCH, Role.ZERO3_REDUCE} for path in (one, other)]
    no_order = one.sequence is None and other.sequence is None
    return no_order and all(waits) and waits[0] != waits[1] and passes_ahead(one, other) == 0


def _any_weights_differ(tree: Tree, one: Path, other: Path) -> bool:
    counters = zip(tree.modules, one.state.pending, other.state.pending, strict=True)
    differ = any(module.weights and ours != theirs for module, ours, theirs in counters)
    return differ or one.state.entering != other.state.entering or one.state.gradients != other.state.gradients


def _ended_short(path: Path, other: Path) -> bool:
    return has_finished(path, other) and path.length < other.length


def _cross(tree: Tree, one: Path, other: Path) -> bool:
    """On one path, the rank ahead has run all that the other has. Here each ran something that the other did not."""
    if not one.stage == other.stage == "forward":
        return False
    tips = [index for index in range(len(tree.modules)) if tree.is_tip(index)]
    if one.state.trace == other.state.trace == "invalid":
        tips = [index for index in tips if tree.weights(index)]
    leads = [one.forward_runs(tip) - other.forward_runs(tip) for tip in tips]
    return max(leads, default=0) > 0 > min(leads, default=0)
