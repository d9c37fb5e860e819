"""Which modules make two paths differ, where both are known in full or neither is."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from hangdoc.diagnose.facts.zero3.path import Path, forward_length
from hangdoc.diagnose.model.tree import Tree


@dataclass
class Difference:
    """What a path did otherwise than the reference. Modules are the outermost ones, in the order of running."""

    skipped: list[int] = field(default_factory=list)
    extra: list[int] = field(default_factory=list)
    runs: dict[int, tuple[int, int]] = field(default_factory=dict)  # of modules that both ran: here, and there
    no_gradient: list[int] = field(default_factory=list)  # run in forward, passed over in backward
    reordered: list[int] = field(default_factory=list)
    one_of: list[int] = field(default_factory=list)  # one of these was skipped, and nothing shows which
    # `skipped` and `extra` are only candidates: the other rank may not have got there yet. The source must choose.
    tentative: bool = False

    @property
    def modules(self) -> list[int]:
        return [*self.skipped, *self.extra, *self.runs, *self.no_gradient, *self.reordered]


def between_sequences(tree: Tree, reference: Path, other: Path) -> Difference:
    assert reference.sequence is not None and other.sequence is not None
    ours, theirs = reference.sequence, other.sequence
    our_end, their_end = forward_length(ours), forward_length(theirs)
    fork = next(
        (at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs))
    )
    if fork >= max(our_end, their_end):
        lacking = [module for module in ours[fork:] if module not in theirs[fork:]]
        if len(theirs) > fork and theirs[fork] in ours[fork:]:
            lacking = ours[fork : ours.index(theirs[fork], fork)]
        return Difference(no_gradient=tree.outermost(lacking))
    our_rest, their_rest = ours[fork:our_end], theirs[fork:their_end]
    ours_open, theirs_open = reference.stage == "forward", other.stage == "forward"
    if ours_open and theirs_open and not set(our_rest) & set(their_rest):
        return Difference(skipped=our_rest[:1], extra=their_rest[:1], tentative=True)
    # What lies beyond the last module that both ran, a rank still in forward may yet run.
    our_calls = Counter(_up_to_last_shared(our_rest, their_rest) if theirs_open else our_rest)
    their_calls = Counter(_up_to_last_shared(their_rest, our_rest) if ours_open else their_rest)
    before = Counter(ours[:fork])
    found = Difference()
    for module in tree.outermost([*(our_calls - their_calls), *(their_calls - our_calls)]):
        here, there = before[module] + their_calls[module], before[module] + our_calls[module]
        if here and there:
            found.runs[module] = (here, there)
        else:
            (found.extra if here else found.skipped).append(module)
    if not found.modules:
        found.reordered = [*our_rest[:1], *their_rest[:1]]
    return found


def _up_to_last_shared(calls: list[int], others: list[int]) -> list[int]:
    shared = set(others)
    return calls[: max((at + 1 for at, module in enumerate(calls) if module in shared), default=0)]


def between_counters(tree: Tree, reference: Path, other: Path) -> Difference:
    """Both ranks have left the recorded order, so only their counters and gradient buckets are left to compare."""
    ours, theirs = _ran_alone(tree, reference, other), _ran_alone(tree, other, reference)
    either = ours | theirs
    both = {
        tip
        for tip in range(len(tree.modules))
        if tree.is_tip(tip) and tip not in either and (reference.state.pending[tip] or tip in reference.state.gradients)
    }
    return Difference(_widened(tree, ours, theirs | both), _widened(tree, theirs, ours | both), tentative=True)


def _ran_alone(tree: Tree, path: Path, other: Path) -> set[int]:
    def shows_a_run(on: Path, against: Path, tip: int) -> bool:
        entering = on.stage == "forward" and tip == on.state.entering
        return entering or on.state.pending[tip] > against.state.pending[tip] or tip in on.state.gradients

    tips = (tip for tip in range(len(tree.modules)) if tree.is_tip(tip) and tree.weights(tip))
    unsure = {tip for tip, count in enumerate(other.state.pending) if count and path.stage != "forward"}
    return {tip for tip in tips if shows_a_run(path, other, tip) and not shows_a_run(other, path, tip)} - unsure


def _widened(tree: Tree, tips: set[int], outside: set[int]) -> list[int]:
    """The largest modules that hold these tips and none of `outside`."""
    barred = {module for tip in outside for module in tree.lineage(tip)} | {0}
    widest = []
    for tip in sorted(tips):
        free = [module for module in tree.lineage(tip) if module not in barred and not tree.is_container(module)]
        widest += free[-1:]
    return tree.outermost(widest)
