"""The first forward pass in which the ranks of a sharded model entered different modules."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass

from hangdoc.diagnose.core.divergence import by_key, outvoted
from hangdoc.diagnose.facts.describe import named, sentence
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.tree import Tree
from hangdoc.diagnose.source.evaluate import show
from hangdoc.evidence.history import History, Pass
from hangdoc.evidence.snapshot import Frame, Snapshot
from hangdoc.evidence.values import Value

_MAX_SHOWN = 3


@dataclass
class Side:
    ranks: list[RankState]  # as they were then: without frames, and with that pass's batch
    modules: list[int]  # the whole pass, as far as it is known
    site: Frame | None
    changed: bool  # from what these ranks did in the pass before


@dataclass
class RecordedDivergence:
    tree: Tree
    during: Pass
    position: int  # of the first entry that differs
    odd: list[Side]
    usual: Side
    undecided: bool
    is_past: bool  # every rank has begun a later pass, so that their present state says little of it

    @property
    def odd_ranks(self) -> list[RankState]:
        return [rank for side in self.odd for rank in side.ranks]

    def difference(self) -> tuple[list[int], list[int]]:
        """What the first odd side left out, and what it ran in addition, until the paths met again."""
        return _until_they_meet(self.usual.modules[self.position :], self.odd[0].modules[self.position :], self.tree)

    def told(self) -> list[str]:
        sides = [*self.odd[:_MAX_SHOWN], self.usual]
        when = f"forward pass {self.during.number}" if self.during.step is None else f"step {self.during.step}"
        entries = "; ".join(f"{named(side.ranks)} {self._entry(side)}" for side in sides)
        places = dict.fromkeys(f"{os.path.basename(side.site.file)}:{side.site.line}" for side in sides if side.site)
        lines = [
            f"First divergence: {when}, call {self.position + 1}: {entries}{'; ' * bool(places)}{', '.join(places)}."
        ]
        for side in sides:
            shapes = by_key((_outline(rank.batch), rank) for rank in side.ranks if rank.batch and rank.batch.items)
            lines += [sentence(f"the batch of {named(ranks)}: {text}.") for text, ranks in shapes.items()][:_MAX_SHOWN]
        return lines

    def _entry(self, side: Side) -> str:
        entered = side.modules[self.position : self.position + 1]
        return f"entered `{self.tree.name(entered[0])}`" if entered else "had ended the pass"


def _outline(value: Value) -> str:
    parts = (
        f"{key} {f'({_outline(item)})' if item.items else show(item)}" for key, item in (value.items or {}).items()
    )
    return ", ".join(parts)


def _until_they_meet(usual: list[int], odd: list[int], tree: Tree) -> tuple[list[int], list[int]]:
    first_at = {module: at for at, module in reversed(list(enumerate(usual)))}
    meetings = [(first_at[module] + at, first_at[module], at) for at, module in enumerate(odd) if module in first_at]
    _, skipped, extra = min(
        meetings, default=(0, min(1, len(usual)) if odd else len(usual), min(1, len(odd)) if usual else len(odd))
    )
    return tree.outermost(usual[:skipped]), tree.outermost(odd[:extra])


def first_divergence(snapshot: Snapshot, ranks: list[RankState]) -> RecordedDivergence | None:
    # Ranks that gather in different groups need not run the same modules.
    sharing: dict[tuple[str, frozenset[str] | None], dict[str, dict[int, Pass]]] = {}
    for rank in ranks:
        history = rank.rank.history
        group = _gathers_in(history) if history else None
        for each in history.passes if history else ():
            if each.model in snapshot.models and each.route in snapshot.routes:
                sharing.setdefault((each.model, group), {}).setdefault(rank.id, {})[each.number] = each
    for by_rank in sharing.values():
        for number in sorted({number for passes in by_rank.values() for number in passes}):
            if found := _in_pass(snapshot, [(rank, by_rank[rank.id]) for rank in ranks if rank.id in by_rank], number):
                return found
    return None


def _gathers_in(history: History) -> frozenset[str]:
    """The groups in which its weights are gathered. Experts have one of their own. The user's calls have a site."""
    gathers = [call for call in history.calls if call.operation == "all_gather"]
    commonest = (group for group, _ in Counter(call.group for call in gathers).most_common(1))
    return frozenset(call.group for call in gathers if call.site is None) or frozenset(commonest)


def _in_pass(
    snapshot: Snapshot, ranks: list[tuple[RankState, dict[int, Pass]]], number: int
) -> RecordedDivergence | None:
    present = [(rank, passes) for rank, passes in ranks if number in passes]
    ways = {(passes[number].route, passes[number].ended) for _, passes in present}
    routes = [[*snapshot.routes[route].modules, *[-1] * ended] for route, ended in ways]  # -1 is the end
    columns = ({route[at] for route in routes if at < len(route)} for at in range(max(map(len, routes))))
    position = next((at for at, entered in enumerate(columns) if len(entered) > 1), None)
    if position is None:
        return None
    sides: dict[tuple[int, ...], Side] = {}
    for rank, passes in present:
        now, before = passes[number], passes.get(number - 1)
        route = snapshot.routes[now.route]
        entered = route.modules[position : position + 1]
        if entered or now.ended:
            earlier = snapshot.routes[before.route].modules if before else []
            keeps_to_it = bool(earlier) and earlier[: position + 1] == route.modules[: position + 1]
            site = route.sites[position] if entered and position < len(route.sites) else None
            place = snapshot.sites[site] if site is not None and site < len(snapshot.sites) else None
            side = sides.setdefault(tuple(entered), Side([], [], place, not keeps_to_it))
            goes_on = keeps_to_it and not now.ended and earlier[: len(route.modules)] == route.modules
            side.modules = max(side.modules, earlier if goes_on else route.modules, key=len)
            side.ranks.append(RankState(rank.rank, batch=now.batch))
    during = present[0][1][number]
    tree = Tree(snapshot.models[during.model])
    usual, undecided = _usual(list(sides.values()), position, tree)
    odd = sorted((side for side in sides.values() if side is not usual), key=lambda side: -len(side.ranks))
    return RecordedDivergence(
        tree, during, position, odd, usual, undecided, all(max(passes) > number for _, passes in ranks)
    )


def _usual(sides: list[Side], position: int, tree: Tree) -> tuple[Side, bool]:
    """The side that kept to its path; failing that, the one that left nothing out; failing that, the largest."""
    if kept := [side for side in sides if not side.changed]:
        return kept[0], False
    largest, second = sorted(sides, key=lambda side: -len(side.ranks))[:2]
    skipped, extra = _until_they_meet(largest.modules[position:], second.modules[position:], tree)
    if bool(skipped) != bool(extra):
        return (largest if skipped else second), False
    return largest, len(outvoted(sides, lambda side: side.ranks)) == len(sides)
