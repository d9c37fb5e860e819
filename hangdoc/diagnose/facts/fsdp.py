"""Where the ranks' paths through an FSDP model part, by the order in which its units have run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hangdoc.diagnose.facts import skips
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.layout import in_a_schedule
from hangdoc.diagnose.facts.skips import Replicas, Skip
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.tree import ROOT
from hangdoc.diagnose.source.branch import Sides, find_branch


@dataclass
class Divergence:
    skip: Skip
    # "other": each side ran something that the other did not. "no gradient": what was skipped is inside a unit.
    how: Literal["skipped", "fewer runs", "other", "no gradient"]
    instead: list[int]  # what the side that skipped ran


@dataclass
class _Pass:
    """The forward pass of the ranks that share it."""

    ended: tuple[int, ...]
    entering: int | None  # a unit that has begun, while forward goes on
    complete: bool
    ranks: list[RankState]

    @property
    def seen(self) -> Counter[int]:
        return Counter([*self.ended, *([] if self.entering is None else [self.entering])])


@once_per_case
def fsdp_divergence(case: Case) -> Divergence | None:
    for replicas in skips.replicas_of(case, skips.FSDP):
        if not skips.in_one_round(case):
            return None
        passes = _passes(case, replicas)
        for other in passes[1:]:
            if found := _between(replicas, passes, passes[0], other):
                return found
        # After backward FSDP forgets the order, and that is where ranks on GPUs come to rest.
        if skip := skips.from_source(replicas, case.readable, replicas.first.units):
            return Divergence(skip, "skipped", [])
    return None


def _passes(case: Case, replicas: Replicas) -> list[_Pass]:
    """Those of the most ranks first."""
    found: dict[tuple[tuple[int, ...], int | None, bool], list[RankState]] = {}
    for rank in case.readable:
        replica = replicas.of(rank)
        forward = rank.phase == "forward"
        if replica.ran or (forward and Role.FSDP_GATHER in rank.roles):
            found.setdefault((tuple(replica.ran), replica.in_unit if forward else None, not forward), []).append(rank)
    passes = [_Pass(*key, ranks) for key, ranks in found.items()]
    if passes and any(map(in_a_schedule, case.readable)):
        passes = _of_one_microbatch(passes)
    return sorted(passes, key=lambda each: -len(each.ranks))


def _of_one_microbatch(passes: list[_Pass]) -> list[_Pass]:
    """A pipeline's record runs on through its microbatches. The first that differs counts, of those that all began."""
    for row in zip(*map(_microbatches, passes), strict=False):
        merged: dict[tuple[tuple[int, ...], int | None, bool], list[RankState]] = {}
        for each in row:
            merged.setdefault((each.ended, each.entering, each.complete), []).extend(each.ranks)
        if len(merged) > 1:
            return [_Pass(*key, ranks) for key, ranks in merged.items()]
    return []


def _microbatches(whole: _Pass) -> Iterator[_Pass]:
    """Each ends where a unit comes again."""
    ended: tuple[int, ...] = ()
    for unit in whole.ended:
        if unit in ended:
            yield _Pass(ended, None, True, whole.ranks)
            ended = ()
        ended += (unit,)
    if whole.entering in ended:
        yield _Pass(ended, None, True, whole.ranks)
        ended = ()
    yield _Pass(ended, whole.entering, whole.complete, whole.ranks)


def _between(replicas: Replicas, passes: list[_Pass], one: _Pass, other: _Pass) -> Divergence | None:
    if not _have_parted(replicas, one, other):
        return None
    # A unit that is always called was not skipped: the rank without it has just not got there.
    only = [_guarded(replicas, one, other), _guarded(replicas, other, one)]
    if only[0] and only[1]:
        only = _settled(replicas, only, one, other)
    if only[1] and not only[0]:
        one, other, only = other, one, only[::-1]
    if not only[0]:
        return None
    unit = only[0][0]
    did_not = [
        rank for each in passes if each is other or _is_like(each, other, unit, replicas, one) for rank in each.ranks
    ]
    ran = [rank for each in passes for rank in each.ranks if rank not in did_not]
    by_count = bool(other.seen[unit])
    skip = skips.from_state(replicas, only[0], Sides(ran, did_not), by_count)
    return Divergence(skip, "other" if only[1] else "fewer runs" if by_count else "skipped", only[1])


def _is_like(each: _Pass, skipping: _Pass, unit: int, replicas: Replicas, running: _Pass) -> bool:
    return each.seen[unit] == skipping.seen[unit] and _have_parted(replicas, each, running)


def _have_parted(replicas: Replicas, one: _Pass, other: _Pass) -> bool:
    shorter, longer = sorted((one, other), key=lambda each: len(each.ended))
    shared = len(shorter.ended)
    if longer.ended[:shared] != shorter.ended:
        return True
    following = longer.ended[shared] if len(longer.ended) > shared else longer.entering
    if shorter.complete or (following is None and longer.complete):
        # A longer list may also hold the pass of a step whose backward was skipped, or a second model call.
        more = (longer.seen - shorter.seen) if shorter.complete else (shorter.seen - longer.seen)
        return bool(more) and more.keys() != (shorter.seen | longer.seen).keys() and _same_pass(shorter, longer)
    if following is None or shorter.entering is None:
        return False
    tree = replicas.tree
    return shorter.entering not in tree.lineage(following) and following not in tree.lineage(shorter.entering)


def _same_pass(shorter: _Pass, longer: _Pass) -> bool:
    """Without backward the order is never cleared, and a root without weights is not in it."""
    following = [*longer.ended[len(shorter.ended) :], longer.entering]
    return not (shorter.ended and (shorter.ended[-1] == ROOT or shorter.ended[0] in following))


def _guarded(replicas: Replicas, running: _Pass, other: _Pass) -> list[int]:
    more = [unit for unit in running.seen - other.seen if unit != ROOT]
    if other.complete:
        return more
    sides = Sides(running.ranks, other.ranks)
    return [
        unit
        for unit in more
        if any(
            find_branch(replicas.model, above, sides, bool(other.seen[unit])).candidates
            for above in replicas.tree.lineage(unit)[:-1]
        )
    ]


def _settled(replicas: Replicas, only: list[list[int]], one: _Pass, other: _Pass) -> list[list[int]]:
    """Each side has a unit that the other lacks, and one side may merely be behind."""
    if one.complete and other.complete:
        return only
    searches = [
        find_branch(replicas.model, units[0], Sides(running.ranks, rest.ranks))
        for units, running, rest in ((only[0], one, other), (only[1], other, one))
    ]
    confirmed = [bool(search.branch and search.branch.is_confirmed()) for search in searches]
    if any(confirmed):
        return [units if sure else [] for units, sure in zip(only, confirmed, strict=True)]
    chooses = any(candidate.guard.kind == "choice" for candidate in searches[0].candidates)
    if searches[0].call == searches[1].call and not chooses:
        # Both are on their way through one list, so the rank at the later unit passed over the earlier.
        return [only[0][:1], []] if only[0][0] < only[1][0] else [[], only[1][:1]]
    return only
