"""What the ranks' batches held, in the step where their paths parted."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hangdoc.diagnose.facts.describe import listed, named, sentence
from hangdoc.diagnose.frameworks.batches import medium
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.source.branch import Branch, Sides
from hangdoc.diagnose.source.evaluate import ABSENT, is_lacking, name_of, operands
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
    sides = branch.sides
    if not sides.ran or not sides.did_not:
        return ""
    odd_ran = sides.ran[0].id in odd_ids
    told: dict[str, str] = {}
    for name, ran, did_not in _inputs(branch):
        here, there = (ran, did_not) if odd_ran else (did_not, ran)
        if not (here and there and (kind := medium(name))):
            continue
        if is_lacking(here) != is_lacking(there):
            told.setdefault(kind, f"no {kind}" if is_lacking(here) else _ONE[kind])
        elif here.kind == there.kind == "sequence" and here.length != there.length and kind != "audio":
            told.setdefault(kind, f"{here.length} {kind}{'s' * (here.length != 1)} instead of {there.length}")
    has, odd = sorted(told.values(), key=lambda words: words.startswith("no ")), sides.ran if odd_ran else sides.did_not
    whose = f"{named(odd)}'s batch has" if len(odd) == 1 else f"the batches of {named(odd)} have"
    return f"{sentence(whose)} {listed(has)}." if has else ""


def _inputs(branch: Branch) -> Iterator[tuple[str, Value | None, Value | None]]:
    """Each with its value on the side that ran the module, and on the other."""
    for node in (*operands(branch.guard.test), *map(ast.Name, branch.hop.scope.parameters)):
        yield name_of(node), branch.value(node, branch.sides.ran[0]), branch.value(node, branch.sides.did_not[0])
    ran, did_not = differing_batches(branch.sides) or ({}, {})
    yield from ((key, ran.get(key, ABSENT), did_not.get(key, ABSENT)) for key in {**ran, **did_not})
