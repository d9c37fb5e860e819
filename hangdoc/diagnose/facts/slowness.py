"""What a slow rank's card or host lacks, beside its peer's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Literal

from hangdoc.diagnose.facts.profiles import Profile
from hangdoc.evidence.profile import Gauges, Throttle

_SLOW_CLOCK = 0.87
_THROTTLED_SHARE = 0.2
_FAULTS_A_SECOND = 20.0
_THROTTLES: dict[Throttle, str] = {
    "heat": "it is too hot",
    "slowdown": "its hardware slows it down",
    "power-brake": "its power supply brakes it",
    "setting": "its clock is set that low",
}


@dataclass(frozen=True)
class Lack:
    of: Literal["clock", "quota", "memory", "storage", "cores"]
    told: str  # a sentence, less its subject "Its"
    is_the_hosts_own: bool = False  # whatever the rank asks of it


def _growth(profile: Profile, count: Callable[[Gauges], float | None]) -> float:
    """In a second."""
    known = [(time, value) for time, gauges in profile.gauges if (value := count(gauges)) is not None]
    return (known[-1][1] - known[0][1]) / (known[-1][0] - known[0][0]) if known and known[-1][0] > known[0][0] else 0.0


def _starved_at_work(profile: Profile) -> float:
    """The share of its time. A rank that spins in a wait is starved there too."""
    ready = [each for each in profile.moments if each.tick.state == "R"]
    at_work = sum(not each.waits for each in ready) / max(1, len(ready))
    return _growth(profile, lambda gauges: gauges.starved_seconds) * at_work


def _is_short_of_cores(slow: Profile, peer: Profile, lost: float) -> bool:
    """With a core whenever it was ready, it would take hardly longer."""
    ours, theirs = (1 - each.waiting - _starved_at_work(each) for each in (slow, peer))
    return ours - theirs < 0.6 * max(ours, 0.0) * lost / max(1 - slow.waiting, lost) + 0.02


def _throttled(profile: Profile) -> float:
    periods = _growth(profile, lambda gauges: gauges.periods)
    return _growth(profile, lambda gauges: gauges.throttled_periods) / periods if periods else 0.0


def _cores(profile: Profile) -> object:
    return profile.rank.rank.host, [gauges.cores for _, gauges in profile.gauges[-1:]]


def is_the_schedulers_luck(slow: Profile, peer: Profile, lost: float) -> bool:
    """Ranks that share too few cores get unequal parts of them for a while."""
    lack = lack_of(slow, peer, lost)
    return lack is not None and lack.of == "cores" and _cores(slow) == _cores(peer)


def slow_clock(slow: Profile, peer: Profile) -> Lack | None:
    ours, theirs = ([card.megahertz for card in each.cards if card.megahertz] for each in (slow, peer))
    reasons = Counter(card.throttle for card in slow.cards if card.throttle)
    if not (ours and theirs) or median(ours) > _SLOW_CLOCK * median(theirs) or not slow.is_throttled:
        return None
    why = _THROTTLES[reasons.most_common(1)[0][0]]
    return Lack("clock", f"GPU runs at {median(ours):.0f} MHz, against {median(theirs):.0f}: {why}.", True)


def lack_of(slow: Profile, peer: Profile, lost: float) -> Lack | None:
    """On the host."""
    if not (slow.gauges and peer.gauges):
        return None
    ours, theirs = slow.gauges[-1][1], peer.gauges[-1][1]
    if ours.quota and (throttled := _throttled(slow)) >= max(_THROTTLED_SHARE, 2 * _throttled(peer)):
        told = f"cgroup's CPU quota of {ours.quota:.3g} cores ran out in {throttled:.0%} of its periods."
        return Lack("quota", told, ours.quota < (theirs.quota or float("inf")))
    in_the_kernel = [each.share(moment.tick.state == "D" for moment in each.moments) for each in (slow, peer)]
    if (more := in_the_kernel[0] - in_the_kernel[1]) >= lost / 2:
        faults = _growth(slow, lambda gauges: gauges.major_faults)
        if ours.is_swapped and faults >= _FAULTS_A_SECOND:
            return Lack("memory", f"memory is partly in swap, and it waits for {faults:.0f} pages a second.")
        return Lack("storage", f"waits for a disk or a mount take {more:.0%} of the time more than its peers'.")
    starved = _starved_at_work(slow)
    if starved > _starved_at_work(peer) and _is_short_of_cores(slow, peer, lost):
        return Lack("cores", f"thread is ready to run, and has no core, for {starved:.0%} of the time.")
    return None
