"""In which of its ticks a rank waited for others, and for whom."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import dropwhile, groupby
from statistics import fmean

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.core.graph import WaitGraph
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.frameworks.names import DEVICE_WAIT_IN_SOURCE, REQUEST_WAIT_IN_SOURCE
from hangdoc.diagnose.model.ops import Count, Members, Op, RankFacts
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import CALLS, Role
from hangdoc.evidence.profile import Card, Gauges, Tick
from hangdoc.evidence.snapshot import Frame

# Of its ticks, a rank must spend so many more on a line, and be ahead there, for the line to count as a wait.
_TELLING_SHARE = 0.03


@dataclass
class Moment:
    tick: Tick
    frames: list[Frame]
    on_the_device: bool = False  # it waits for its GPU, whatever holds that up
    waits: bool = False  # for other ranks, or on a device that has an op open
    is_ahead: bool = False  # it has issued an op that another rank of its host has not
    is_awaited: bool = False  # those waits end at it

    @property
    def place(self) -> Frame | None:
        return frameworks.innermost(self.frames) if self.frames else None


@dataclass
class Profile:
    rank: RankState
    moments: list[Moment]

    @property
    def seconds(self) -> float:
        return self.moments[-1].tick.time - self.moments[0].tick.time

    def share(self, flags: Iterable[object]) -> float:
        return sum(map(bool, flags)) / len(self.moments)

    @property
    def waiting(self) -> float:
        return self.share(each.waits for each in self.moments)

    @cached_property
    def gauges(self) -> list[tuple[float, Gauges]]:
        return [(each.tick.time, each.tick.gauges) for each in self.moments if each.tick.gauges]

    @cached_property
    def cards(self) -> list[Card]:
        return [gauges.card for _, gauges in self.gauges if gauges.card]

    @property
    def gpu_share(self) -> float:
        """Of the time in which a kernel ran. 0 where that is not known."""
        return fmean([card.load.kernel_percent for card in self.cards if card.load] or [0]) / 100

    @property
    def is_throttled(self) -> bool:
        return 2 * sum(bool(card.throttle) for card in self.cards) > len(self.cards)

    @property
    def has_made_calls(self) -> bool:
        return self.moments[0].tick.calls != self.moments[-1].tick.calls

    def runs(self, by: Callable[[Moment], object]) -> list[list[Moment]]:
        """Of ticks that are alike in this. A new op begins a new one."""
        runs = groupby(self.moments, lambda each: (by(each), [issued for issued, _ in each.tick.calls.values()]))
        return [list(run) for _, run in runs]

    def waits(self) -> list[list[Moment]]:
        return [run for run in self.runs(lambda each: each.waits) if run[0].waits]


@once_per_case
def profiles(case: Case) -> list[Profile]:
    @cache
    def kind(stack: str | None, on_a_gpu: bool) -> Role | None:
        return _kind_of_wait(case, case.snapshot.stacks[stack], on_a_gpu) if stack else None

    found = []
    for rank in (rank for rank in case.ranks if rank.rank.profile):
        # Training starts with the first call.
        ticks = list(dropwhile(lambda tick: not tick.calls, rank.rank.profile)) or rank.rank.profile
        moments = [Moment(tick, case.snapshot.stacks[tick.stack] if tick.stack else []) for tick in ticks]
        for each in moments:
            _mark(each, kind(each.tick.stack, rank.rank.uses_cuda), rank.rank.uses_cuda)
        found.append(Profile(rank, moments))
    hosts = split(found, lambda each: each.rank.rank.host)
    for beside in hosts:
        _add_who_is_awaited(beside)
    unnamed = {place for beside in hosts for place in _unnamed_waits(beside)}
    for each in (each for profile in found if unnamed for each in profile.moments):
        each.waits |= each.place in unnamed
    return found


def _kind_of_wait(case: Case, frames: list[Frame], on_a_gpu: bool) -> Role | None:
    innermost = frameworks.innermost(frames)
    role, line = frameworks.role(innermost), case.code.line_of(innermost)
    if role in CALLS:
        return Role.COLLECTIVE
    if on_a_gpu:
        return Role.DEVICE_WAIT if role is Role.DEVICE_WAIT or DEVICE_WAIT_IN_SOURCE.search(line) else None
    # These wait in C++: DDP in backward, and a request.
    is_native = REQUEST_WAIT_IN_SOURCE.search(line) or frameworks.origin(innermost) == "framework"
    return Role.AUTOGRAD if is_native and role not in (Role.DATA_LOADING, Role.HOST_WORK) else None


def _mark(moment: Moment, kind: Role | None, on_a_gpu: bool) -> None:
    calls = moment.tick.calls.values()
    may_have_an_op = not calls or any(issued > completed for issued, completed in calls)
    moment.on_the_device = kind is Role.DEVICE_WAIT
    is_at_rest = on_a_gpu or moment.tick.state == "S"
    moment.waits = kind is Role.COLLECTIVE or (kind is not None and may_have_an_op and is_at_rest)


def _add_who_is_awaited(beside: list[Profile]) -> None:
    """Only the ranks of one host are read together."""
    together: dict[float, dict[str, Moment]] = {}
    for profile in beside:
        for each in profile.moments:
            together.setdefault(each.tick.time, {})[profile.rank.id] = each
    for moments in together.values():
        graph = WaitGraph(_facts({id: each.tick for id, each in moments.items()}))
        for id, each in moments.items():
            each.is_ahead, each.is_awaited = id in graph.waits, id in graph.awaited


def _facts(ticks: dict[str, Tick]) -> Iterator[RankFacts]:
    """By the last op that each has issued. NCCL's watchdog notes an op's end up to 100 ms late."""
    issued: dict[str, dict[str, int]] = {}
    for id, tick in ticks.items():
        for queue, (number, _) in tick.calls.items():
            issued.setdefault(queue, {})[id] = number
    least = {queue: min(numbers.values()) for queue, numbers in issued.items()}
    for id, tick in ticks.items():
        counts = {queue: Count(*count) for queue, count in tick.calls.items()}
        ahead = (Op(queue=queue, sequence=own.issued) for queue, own in counts.items() if own.issued > least[queue])
        yield RankFacts(id, needs=[(op, [Members(frozenset(issued[op.queue or ""]))]) for op in ahead], counts=counts)


def _unnamed_waits(beside: list[Profile]) -> Iterator[Frame | None]:
    """Any line can wait for a GPU, as `if loss > limit` does. It is where ranks linger while they are ahead."""
    last = max(beside, key=lambda profile: sum(each.is_awaited for each in profile.moments))
    others = [each for profile in beside if profile is not last for each in profile.moments]
    if not (last.rank.rank.uses_cuda and others):
        return
    ours, theirs = (Counter(each.place for each in moments) for moments in (last.moments, others))
    for place, ahead in Counter(each.place for each in others if each.is_ahead and each.tick.state != "D").items():
        more = theirs[place] / len(others) - ours[place] / len(last.moments)
        if place and min(more, ahead / len(others)) >= max(_TELLING_SHARE, theirs[place] / len(others) / 5):
            yield place


def longest_rest(case: Case) -> float:
    """On one line, of those that a rank was seen to come out of."""
    runs = (profile.runs(lambda each: each.tick.stack)[:-1] for profile in profiles(case))
    ended = (run for own in runs for run in own if run[0].frames)
    return max((run[-1].tick.time - run[0].tick.time for run in ended), default=0.0)
