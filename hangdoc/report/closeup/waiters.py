"""Who waits for whom, among sets of like ranks. Where the evidence does not show it, that is said."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import in_order, resting_place, verb
from hangdoc.diagnose.facts.held_up import held_up, unrecognised_wait
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.model.ops import Ids
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.closeup.views import OTHERS, Cohort, Waiter
from hangdoc.report.wording import MISSING_IN_SHORT


@dataclass(frozen=True)
class _Need:
    on: Ids = frozenset()
    certain: bool = False
    of_the_unread: bool = False  # it may be for ranks that were not read, too
    axis: str | None = None


def of(case: Case, diagnosis: Diagnosis, cohorts: list[Cohort], suspects: set[str]) -> list[Waiter]:
    """Empty if no rank is seen to wait."""
    needs = _needs(case, diagnosis, suspects) if diagnosis.verdict != "progressing" else {}
    if not needs:
        return []
    labels = {id: cohort.label for cohort in cohorts for id in cohort.ids}
    doing = {summary.rank.id: summary.doing for summary in diagnosis.ranks}
    doing |= {rank.id: where for rank in case.ranks if (where := unrecognised_wait(case, rank))}
    kinds = {rank.id: (labels[rank.id], doing[rank.id], rank.id in suspects) for rank in case.ranks}
    kinds_in = cache(lambda ids: frozenset(kinds[id] for id in ids))

    def likeness(rank: RankState) -> object:
        need = needs.get(rank.id)
        return kinds[rank.id], need and (kinds_in(need.on), need.certain, need.of_the_unread, need.axis)

    parts = split(case.ranks, likeness)
    found = [
        Waiter([rank.id for rank in ranks], *kinds[ranks[0].id][:2], place=resting_place(ranks[0])) for ranks in parts
    ]
    index_of = {id: index for index, waiter in enumerate(found) for id in waiter.ids}
    unread = [Waiter(list(map(str, each.ranks)), None, MISSING_IN_SHORT[each.reason]) for each in diagnosis.missing]
    for waiter in found:
        waiter.place = None if waiter.label == OTHERS else waiter.place  # these have many stacks
        if need := needs.get(waiter.ids[0]):
            on = frozenset[str]().union(*{needs[id].on for id in waiter.ids})
            beyond = unread if need.of_the_unread else []
            waiter.awaited = [found[index] for index in sorted({index_of[id] for id in on})] + beyond
            waiter.certain = need.certain and bool(waiter.awaited)
            waiter.told = _told(waiter, need, [*in_order(on), *(id for each in beyond for id in each.ids)])
    return _towards_the_cause(found + unread, suspects)


def _needs(case: Case, diagnosis: Diagnosis, suspects: set[str]) -> dict[str, _Need]:
    # A GPU rank may have queued its call and gone on. Pasted stacks are not of one instant.
    can_tell = not diagnosis.from_files and all(rank.record.is_whole for rank in case.ranks if rank.runs_ahead)
    # These may be inside the very call from which they seem to be absent.
    unknown = {rank.id for rank in case.ranks if rank.state == "unknown" or unrecognised_wait(case, rank)}
    all_dead = all(each.reason == "dead" for each in diagnosis.missing)
    needs = {}
    for id, wait in wait_graph(case).waits.items():
        rank = case.by_id[id]
        of_all = not wait.op.is_transfer and wait.among is not None and wait.among.in_sight == case.layout.everyone
        of_the_unread = bool(diagnosis.missing) and (of_all or not wait.on or not wait.on <= case.layout.everyone)
        is_unmet = of_all and all_dead if of_the_unread else not wait.may_end
        certain = (
            can_tell and rank.waits and wait.certain and is_unmet and not wait.assumed and unknown.isdisjoint(wait.on)
        )
        needs[id] = _Need(
            wait.on & case.layout.everyone, certain, of_the_unread, wait.among.axis if wait.among else None
        )
    in_sight = frozenset(rank.id for rank in case.ranks if rank.id in suspects)
    for_the_suspects = _Need(in_sight, of_the_unread=len(in_sight) < len(suspects))
    for rank in held_up(case, list(in_sight)) if suspects else ():
        needs.setdefault(rank.id, for_the_suspects)
    return needs


def _told(waiter: Waiter, need: _Need, awaited: list[str]) -> str:
    if not awaited:
        return "The evidence does not show for whom."
    start = verb(waiter.ids, *(("It waits", "They wait") if waiter.certain else ("It may wait", "They may wait")))
    return f"{start} for {name_ranks(awaited)}{f', along {need.axis}' if need.axis else ''}."


def _towards_the_cause(waiters: list[Waiter], suspects: set[str]) -> list[Waiter]:
    """The suspects last, before them those that wait for them, and so on."""
    layer = [each for each in waiters if not suspects.isdisjoint(each.ids)] or [
        each for each in waiters if not each.told
    ]
    ordered: list[Waiter] = []
    placed: set[int] = set()
    while layer:
        ordered[:0] = layer
        placed |= (last := set(map(id, layer)))
        layer = [each for each in waiters if id(each) not in placed and not last.isdisjoint(map(id, each.awaited))]
    return [each for each in waiters if id(each) not in placed] + ordered
