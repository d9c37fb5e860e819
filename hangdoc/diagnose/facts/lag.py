"""Ranks that are last in step after step: they wait less than their peers.

Ranks that take turns at being last wait alike. A lag must hold in each third of the look, so one checkpoint is none.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from statistics import fmean, median, median_high

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.facts import slowness
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.layout import stage_of
from hangdoc.diagnose.facts.profiles import Moment, Profile, profiles
from hangdoc.diagnose.facts.transfers import is_transfer
from hangdoc.diagnose.facts.work import gpu_spins
from hangdoc.diagnose.frameworks import runs_a_schedule
from hangdoc.diagnose.frameworks.names import STARTS_A_REQUEST
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.syntax import called_name
from hangdoc.evidence.snapshot import Frame

LEAST_LOST = 0.10
LEAST_TICKS = 24
# In standard errors. A watch asks again and again.
_SUSPECTED, _SIGNIFICANT = 3.0, 4.5
# Chance seldom makes one rank last so often. Fewer times count only in a long look, and if the waits are alike.
_MANY_TIMES, _FEW_TIMES, _LONG_LOOK_SECONDS = 8, 3, 15.0
_PARTS = 3
# On a crowded machine, the scheduler can keep one rank of a healthy job last for a second or so.
_LEAST_SECONDS = 3.0


@dataclass
class Lag:
    slow: list[Profile]  # the slowest first
    peers: list[Profile]
    lost: float  # the share of the time that the peers wait, and the slowest does not

    @cached_property
    def typical(self) -> Profile:
        return sorted(self.peers, key=lambda each: each.waiting)[len(self.peers) // 2]

    @cached_property
    def standard_errors(self) -> float:
        pairs = [(each.waiting, len(each.moments)) for each in (self.slow[0], self.typical)]
        return self.lost / math.sqrt(sum(max(share * (1 - share), 1 / count) / count for share, count in pairs))

    @cached_property
    def times(self) -> int:
        """How many of a peer's waits it takes to make up most of the loss."""
        lengths = sorted(map(len, self.typical.waits()), reverse=True)
        return 1 + bisect_left(list(accumulate(lengths)), 0.8 * self.lost * len(self.typical.moments))

    @property
    def is_frequent(self) -> bool:
        return self.times >= _MANY_TIMES

    @cached_property
    def is_shown(self) -> bool:
        """Or else only suspected."""
        recurs = self.is_frequent or (self.slow[0].seconds >= _LONG_LOOK_SECONDS and self._has_like_waits())
        parts = zip(_by_part(self.typical.moments), _by_part(self.slow[0].moments), strict=True)
        lasts = all(theirs - ours >= self.lost / _PARTS for theirs, ours in parts)
        return recurs and lasts and self.slow[0].seconds >= _LEAST_SECONDS and self.standard_errors >= _SIGNIFICANT

    def _has_like_waits(self) -> bool:
        moments, waits = self.typical.moments, self.typical.waits()
        longest = max(map(len, waits))
        long = [wait for wait in waits if len(wait) > longest / 4]
        whole = [wait for wait in long if wait[0] is not moments[0] and wait[-1] is not moments[-1]]
        return len(long) >= _FEW_TIMES and sum(len(wait) >= 0.7 * longest for wait in whole) >= _FEW_TIMES - 1

    @cached_property
    def lines(self) -> list[Frame]:
        """The user's lines on which the slowest spends that time, the one that its peers share least first."""
        ours, theirs = _at_work(self.slow[:1]), _at_work(self.peers)
        more = {line: share - theirs[line] for line, share in ours.items()}
        large = [line for line in more if more[line] >= max(0.7 * max(more.values()), self.lost / 3)]
        shared = {line: theirs[line] / ours[line] for line in large}
        depths = {line: median(each.frames.index(line) for each in self.at(line)) for line in large}
        return sorted(large, key=lambda line: (max(shared[line], min(shared.values()) + 0.1), depths[line]))

    def at(self, line: Frame) -> list[Moment]:
        return [each for each in self.slow[0].moments if not each.waits and line in each.frames]

    def shares_at(self, line: Frame) -> tuple[float, float]:
        """The slowest's, and its peers'."""
        return _at_work(self.slow[:1])[line], _at_work(self.peers)[line]

    @property
    def is_on_the_device(self) -> bool:
        extra = self.at(self.lines[0]) if self.lines else []
        return 2 * sum(each.on_the_device for each in extra) > len(extra)


def _by_part(moments: Sequence[Moment]) -> Iterator[float]:
    for part in range(_PARTS):
        yield fmean(each.waits for each in moments[part * len(moments) // _PARTS : (part + 1) * len(moments) // _PARTS])


def _is_a_line(frame: Frame) -> bool:
    """A comprehension goes by the line that holds it."""
    return frameworks.is_user_code(frame) and not frame.function.endswith(("comp>", "<genexpr>"))


def _at_work(ranks: list[Profile]) -> dict[Frame, float]:
    """The share of their ticks in which each of the user's lines is on the stack."""
    moments = [each for profile in ranks for each in profile.moments]
    lines = (dict.fromkeys(filter(_is_a_line, each.frames)) for each in moments if not each.waits)
    counts = Counter(line for own in lines for line in own)
    return defaultdict(float, {line: count / len(moments) for line, count in counts.items()})


@once_per_case
def peers_of(case: Case) -> list[list[Profile]]:
    """Ranks that should take equally long. The stages of a pipeline need not."""
    seen = [each for each in profiles(case) if len(each.moments) >= LEAST_TICKS]
    stages = split(seen, lambda each: stage_of(each.rank))
    if case.is_an_engine or (len(stages) < 2 and _pass_work_on(case, seen)):
        return []
    return [stage for stage in stages if len(stage) > 1]


def _pass_work_on(case: Case, seen: list[Profile]) -> bool:
    frames = {frame for profile in seen for each in profile.moments for frame in each.frames}
    if any(frameworks.role(frame) is Role.POINT_TO_POINT or runs_a_schedule(frame) for frame in frames):
        return True
    # On a GPU those calls return at once.
    scopes = filter(None, map(case.code.scope_of, filter(frameworks.is_user_code, frames)))
    calls = (call for scope in {id(each): each for each in scopes}.values() for call in scope.calls)
    return any(called_name(call) in STARTS_A_REQUEST or is_transfer(call) for call in calls)


@once_per_case
def lag_of(case: Case) -> Lag | None:
    """The greatest that is shown, or else suspected."""
    found = [lag for peers in peers_of(case) if (lag := _of_the_hosts(peers) or _of_the_cards(peers))]
    return max(found, key=lambda lag: (lag.is_shown, lag.lost), default=None)


def lost_shares(waiting: Sequence[float]) -> list[float]:
    """By how much each rank waits less than most do."""
    usual = median_high(waiting)
    return [usual - own for own in waiting]


def _among(ranks: list[Profile]) -> Lag | None:
    lost = sorted(zip(lost_shares([each.waiting for each in ranks]), ranks, strict=True), key=lambda pair: -pair[0])
    count = sum(share >= max(LEAST_LOST, 0.7 * lost[0][0]) for share, _ in lost)
    ordered = [each for _, each in lost]
    lag = Lag(ordered[:count], ordered[count:], lost[0][0])
    return lag if count and lag.standard_errors >= _SUSPECTED and _do_the_same_work(lag) else None


def _of_the_hosts(ranks: list[Profile]) -> Lag | None:
    lag = _among(ranks)
    if lag is None or slowness.is_the_schedulers_luck(lag.slow[0], lag.typical, lag.lost):
        return None
    slowest, host = lag.slow[0], lag.slow[0].rank.rank.host
    is_in_the_graph = slowest.has_made_calls and any(each.rank.rank.host == host for each in lag.peers)
    if is_in_the_graph and slowest.share(each.is_awaited for each in slowest.moments) < lag.lost / 4:
        return None
    # While its GPU has work queued, a late host holds nothing up.
    return None if slowest.gpu_share > 1 - lag.lost / 3 and not lag.is_on_the_device else lag


def _of_the_cards(ranks: list[Profile]) -> Lag | None:
    """All hosts wait alike for a slow GPU. But in steps that are long enough, the others' memory then stands idle."""
    seen = [Profile(each.rank, list(_by_its_card(each))) for each in ranks]
    lag = _among(seen) if all(len(each.moments) >= LEAST_TICKS for each in seen) else None
    return lag if lag and lag.is_on_the_device else None


def _by_its_card(profile: Profile) -> Iterator[Moment]:
    for each in profile.moments:
        if (card := each.tick.gauges and each.tick.gauges.card) and card.load:
            yield replace(each, waits=each.waits and gpu_spins(card.load))


def _do_the_same_work(lag: Lag) -> bool:
    """Not ranks with parts of their own, such as a teacher's and a student's, nor those that work in turns."""
    ours = {each.tick.time: each for each in lag.slow[0].moments}
    theirs = [each for each in lag.typical.moments if not each.waits and each.frames]
    if len(theirs) < LEAST_TICKS:
        return True
    functions = {(frame.file, frame.function) for each in ours.values() if not each.waits for frame in each.frames}
    own = (frameworks.own_frame(each.frames) or each.frames[-1] for each in theirs)
    together = [not ours[each.tick.time].waits for each in theirs if each.tick.time in ours]
    is_alike = fmean((frame.file, frame.function) in functions for frame in own) >= 0.5
    return is_alike and (len(together) < LEAST_TICKS or fmean(together) >= 0.3)
