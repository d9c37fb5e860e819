"""What the ranks' batches held, in the step where their paths parted."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hangdoc.diagnose.facts.describe import listed, named, sentence
from hangdoc.diagnose.frameworks.batches import medium
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.source.branch import Branch, Sides
from hangdoc.diagnose.source.evaluate import is_lacking, operands
from hangdoc.evidence.values import Value

Batch = dict[str, Value]
_ONE = {"image": "an image", "video": "a video", "audio": "audio"}


def differing_batches(sides: Sides) -> tuple[Batch, Batch] | None:
    """A dictionary of tensors that both sides hold under one name, with other keys or with lists of other lengths."""
    for ran, did_not in zip(sides.ran[:1], sides.did_not[:1], strict=False):
        theirs = dict(_batches(did_not))
        for name, batch in _batches(ran):
            if name in theirs and _kind(batch) != _kind(theirs[name]):
                return batch, theirs[name]
    return None


def _batches(rank: RankState) -> Iterator[tuple[tuple[str, str], Batch]]:
    """Outermost first, as the loader gave it."""
    frames = zip(rank.frames[::-1], rank.variables[::-1], strict=True)
    held = [((frame.function, name), value) for frame, variables in frames for name, value in variables.items()]
    for name, value in [*held, (("", ""), rank.batch or Value("none"))]:
        if value.kind == "mapping" and value.items and any(each.shape for each in value.items.values()):
            yield name, {key: each for key, each in value.items.items() if not is_lacking(each)}


def _kind(batch: Batch) -> dict[str, int | None]:
    return {key: value.length for key, value in batch.items()}


def what_it_held(branch: Branch, odd_ids: list[str]) -> str:
    """A sentence, or none where the names do not say what the inputs are."""
    ours, theirs = branch.sides.did_not, branch.sides.ran
    if theirs and theirs[0].id in odd_ids:
        ours, theirs = theirs, ours
    if not ours or not theirs:
        return ""
    inputs = [*operands(branch.guard.test), *map(ast.Name, branch.hop.scope.parameters)]
    told: dict[str, str] = {}
    for node in inputs:
        here, there = (branch.value(node, side[0]) for side in (ours, theirs))
        if not (here and there and (kind := medium(ast.unparse(node).rpartition(".get")[2].strip("()[]'")))):
            continue
        if is_lacking(here) != is_lacking(there):
            told.setdefault(kind, f"no {kind}" if is_lacking(here) else _ONE[kind])
        elif here.kind == there.kind == "sequence" and here.length != there.length and kind != "audio":
            told.setdefault(kind, f"{here.length} {kind}{'s' * (here.length != 1)} instead of {there.length}")
    has = sorted(told.values(), key=lambda words: words.startswith("no "))
    whose = f"{named(ours)}'s batch has" if len(ours) == 1 else f"the batches of {named(ours)} have"
    return f"{sentence(whose)} {listed(has)}." if has else ""
