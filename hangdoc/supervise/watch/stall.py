"""The evidence of a stall, held until the job has really recovered. A job that dies of its hang moves as it dies."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Mapping
from dataclasses import replace

from hangdoc.diagnose.facts import timeouts
from hangdoc.diagnose.facts.case import SETTLED_SECONDS, Case
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.diagnose.pipeline.cluster import crowds
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence.durations import duration
from hangdoc.evidence.snapshot import Snapshot

# Longer than an exception takes to end a rank.
_RECOVERED_AFTER_SECONDS = 3.0
# For the launcher to end the other ranks, and for the script above it to exit.
DYING_SECONDS = 120.0
# A wait begins up to one sample before hangdoc sees it, and later still beside a rank that works.
_UNSEEN_SECONDS, _UNSEEN_SHARE = 8.0, 0.05
UNUSUAL_SECONDS = 10.0


class Stall:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.seen_at = copy.deepcopy(snapshot), now
        case = Case(crowds.folded(self.snapshot))
        self._resting = {rank.id for rank in case.ranks if rank.quiet_seconds >= SETTLED_SECONDS}
        self._began = now - max((rank.still_seconds for rank in case.ranks if rank.id in self._resting), default=0)
        self._is_quiet = case.quiet_seconds >= SETTLED_SECONDS
        collective, engines = timeouts.in_force(case), timeouts.of_the_engine(case, only_of_a_step=True)
        self.timeout, self._times_out_at = min(collective, engines), now + timeouts.seconds_left(case)
        self._limit = "the engine's limit" if engines < collective else "its collective timeout"
        self._left_at = math.inf  # when one of those at rest moved or ended
        self.has_stirred = self.is_over = not self._resting

    def follow(self, now: float, progress_at: Mapping[str, float]) -> Stall | None:
        """Itself, until it is over. `progress_at` has the time of each living rank's last progress."""
        latest = max((progress_at[id] for id in self._resting & progress_at.keys()), default=-math.inf)
        self.has_stirred = latest > self.seen_at - SETTLED_SECONDS / 2  # the times of other hosts are not exact
        has_lost_a_rank = not self._resting <= progress_at.keys()
        if self.has_stirred or has_lost_a_rank:
            self._left_at = min(self._left_at, now)
        if has_lost_a_rank:
            self.is_over |= max(progress_at.values(), default=-math.inf) > self._left_at + DYING_SECONDS
        else:
            self.is_over |= latest > self._left_at + _RECOVERED_AFTER_SECONDS
        return None if self.is_over else self

    @property
    def has_timed_out(self) -> bool:
        slack = min(max(_UNSEEN_SECONDS, _UNSEEN_SHARE * self.timeout), self.timeout / 2)
        return math.inf > self._left_at >= self._times_out_at - slack if self.timeout < math.inf else False

    def epitaph(self, now: float, status: int | None) -> Diagnosis | None:
        """Of a job that has ended in this stall. `status` is None where hangdoc did not start it."""
        self._left_at = min(self._left_at, now)
        lasted = self._left_at - self._began
        is_unusual = lasted >= UNUSUAL_SECONDS and (self._is_quiet or status) and now < self._left_at + DYING_SECONDS
        if status == 0 or self.is_over or not (self.has_timed_out or is_unusual):
            return None
        diagnosis = diagnose(self.snapshot, job_runs_on=False)
        ended = "The job ended" if status is None else f"The job ended with exit status {status}"
        if self.has_timed_out:
            reason = f"{ended} once a wait had reached {self._limit} of {duration(self.timeout)}."
            return replace(diagnosis, verdict="hung", reason=reason, notes=[reason, *diagnosis.notes])
        reason = f"{ended} after a wait of {duration(lasted)}. This is how it stood then."
        if status is None:
            return replace(diagnosis, verdict="inconclusive", reason=f"{reason} Its own log says how it ended.")
        return replace(diagnosis, verdict="hung" if diagnosis.verdict == "hung" else "failed", reason=reason)


def hold(held: Stall | None, snapshot: Snapshot, now: float) -> Stall:
    """What a timeout leaves behind says less than the stall that led to it."""
    return held if held and held.has_timed_out else Stall(snapshot, now)


def epitaph_of(held: Stall | None, status: int | None) -> tuple[Diagnosis, Snapshot] | None:
    diagnosis = held.epitaph(time.monotonic(), status) if held else None
    return (diagnosis, held.snapshot) if held and diagnosis else None
