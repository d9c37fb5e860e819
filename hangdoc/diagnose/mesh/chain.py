"""The waits that lead to a cause, one group at a time."""

from __future__ import annotations

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.describe import conjugate, doing, named, resting_place
from hangdoc.diagnose.mesh.layout import Ids, in_a_transfer, split
from hangdoc.diagnose.result import Link
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.ranges import name_ranks


def links_to(case: Case, awaited: list[str]) -> list[Link]:
    """Furthest from the cause first."""
    graph = case.graph
    layers = list(graph.layers(awaited))
    told = {*awaited, *(id for layer in layers for id in layer)}
    rest = [rank for id, rank in graph.ranks.items() if id in graph.waits and id not in told]
    # Nothing shows the way from these to the cause. There may be none from a call that has all its ranks, unless it
    # is queued behind another on a GPU.
    unled = {rank.id: frozenset(awaited if graph.waits[rank.id].on or case.on_gpus else ()) for rank in rest}
    return [
        *links(case, unled, unled=True),
        *(link for each in reversed(layers) for link in links(case, each)),
    ]


def links(case: Case, awaited_by: dict[str, Ids], unled: bool = False) -> list[Link]:
    graph = case.graph

    def place(rank: RankState) -> tuple[object, ...]:
        return _where(case, rank), resting_place(rank), bool(awaited_by[rank.id]), graph.waits[rank.id].certain

    found = []
    for ranks in split([rank for id, rank in graph.ranks.items() if id in awaited_by], place):
        ids = [rank.id for rank in ranks]
        does = conjugate(ids, "waits", "wait")
        if awaited := name_ranks(frozenset().union(*{awaited_by[id] for id in ids})):
            how = ", directly or not" if unled else "" if graph.waits[ids[0]].certain else ", it seems"
            does += f" for {awaited}{how},"
        found.append(Link(named(ranks), f"{does} {_where(case, ranks[0])}", resting_place(ranks[0])))
    return found


def _where(case: Case, rank: RankState) -> str:
    wait = case.graph.waits[rank.id]
    what = doing(case.snapshot, rank, names_the_peer=False) if rank.waits else "in backward"
    if rank.state == "device":
        what = "on the GPU, in a transfer" if in_a_transfer(rank) else what.removeprefix("waiting ")
    if wait.axis:
        return f"{what} along {wait.axis}"
    is_of_everyone = case.layout.is_known and wait.certain and case.graph.group_of(rank) == case.layout.everyone
    return f"{what} of the whole job" if is_of_everyone else what
