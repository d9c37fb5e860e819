"""The waits that lead to a cause, one group at a time."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import by_key, sides_of, split
from hangdoc.diagnose.facts.calls import in_a_transfer
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import doing, listed, named, resting_place, verb
from hangdoc.diagnose.facts.held_up import held_up, other_wait
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings.draft import link
from hangdoc.diagnose.model.ops import Ids
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Link
from hangdoc.evidence.ranges import name_ranks


def chain_start(case: Case, by: list[str]) -> list[Link]:
    awaited = set(by)
    told = wait_graph(case).waits if case.layout.is_divided else {}
    untold = (rank for rank in held_up(case.whole, by) if rank.id not in told)
    places = by_key((where, rank) for rank in untold if (where := other_wait(case.whole, rank, awaited)))
    return _waiters(case, by) + [
        link(ranks, f"{verb(ranks, 'waits', 'wait')} for {name_ranks(by)}, {where}") for where, ranks in places.items()
    ]


def while_they_wait(case: Case, by: list[str]) -> str:
    """The end of a summary."""
    others = held_up(case.whole, by)
    return f", while {named(others)} {verb(others, 'waits', 'wait')}." if others else "."


def _waiters(case: Case, awaited: list[str]) -> list[Link]:
    """The start of a chain: the ranks that wait for those with these ids."""
    if case.layout.is_divided:
        return _links_to(case, awaited)
    excluded = set(awaited)
    others = (rank for rank in case.waiting if rank.id not in excluded)
    places = by_key(((doing(case.snapshot, rank), resting_place(rank)), rank) for rank in others)
    return [
        link(ranks, f"{verb(ranks, 'waits', 'wait')} for {name_ranks(awaited)}, {what}")
        for (what, _), ranks in places.items()
    ]


def towards(case: Case, awaited: list[str]) -> list[Link]:
    """Only the waits that are seen to lead to these."""
    return [link for layer in reversed(list(wait_graph(case).layers(awaited))) for link in links(case, layer)]


def _links_to(case: Case, awaited: list[str]) -> list[Link]:
    """Furthest from the cause first."""
    graph = wait_graph(case)
    layers = list(graph.layers(awaited))
    told = {*awaited, *(id for layer in layers for id in layer)}
    rest = [case.whole.by_id[id] for id in graph.waits if id not in told]
    # Nothing shows the way from these to the cause. There may be none from a call that has all its ranks, unless it
    # is queued behind another on a GPU.
    unled = {rank.id: frozenset(awaited if graph.waits[rank.id].on or case.runs_ahead else ()) for rank in rest}
    return [
        *links(case, unled, unled=True),
        *(link for each in reversed(layers) for link in links(case, each)),
    ]


def links(case: Case, awaited_by: dict[str, Ids], unled: bool = False) -> list[Link]:
    graph = wait_graph(case)

    def place(rank: RankState) -> tuple[object, ...]:
        return _where(case, rank), resting_place(rank), bool(awaited_by[rank.id]), graph.waits[rank.id].certain

    found = []
    for ranks in split([rank for rank in case.whole.ranks if rank.id in awaited_by], place):
        ids = [rank.id for rank in ranks]
        does = verb(ids, "waits", "wait")
        if on := frozenset[str]().union(*{awaited_by[id] for id in ids}):
            awaited = "each other" if ids[1:] and on == set(ids) else name_ranks(on)
            how = ", directly or not" if unled else "" if graph.waits[ids[0]].certain else ", it seems"
            does += f" for {awaited}{how},"
        found.append(Link(named(ranks), f"{does} {_where(case, ranks[0])}", resting_place(ranks[0])))
    return found


def _where(case: Case, rank: RankState) -> str:
    wait = wait_graph(case).waits[rank.id]
    what = doing(case.snapshot, rank, names_the_peer=False) if rank.waits else "in backward"
    if rank.state == "device":
        what = "on the GPU, in a transfer" if in_a_transfer(rank) else what.removeprefix("waiting ")
    elif rank.state == "collective" and wait.op.on_device and wait.op.operation not in (None, rank.operation):
        what = f"in an earlier {wait.op.operation}"  # its host has run on, and rests in a later call
    if wait.among and wait.among.axis and (wait.certain or wait.op.is_transfer):
        return f"{what} along {wait.among.axis}"
    is_of_everyone = wait.among and not wait.op.is_transfer and wait.among.in_sight == case.layout.everyone
    return f"{what} of the whole job" if case.layout.is_known and wait.certain and is_of_everyone else what


def add_where_they_rest(case: Case, finding: Finding) -> None:
    """Or a user would look in vain on the stacks for the calls that the finding speaks of."""
    gone_on = [rank.ran_on_to for rank in case.ranks if rank.ran_on_to and rank.ran_on_to.frames != rank.frames]
    places = [(ranks, place) for ranks in sides_of(gone_on, resting_place) if (place := resting_place(ranks[0]))]
    told = [f"{named(ranks)} at {place.file.rpartition('/')[2]}:{place.line}" for ranks, place in places]
    if told:
        finding.evidence.append(f"On a GPU these calls return at once. The wait shows later: {listed(told)}.")
