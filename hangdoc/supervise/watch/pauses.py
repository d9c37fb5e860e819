"""Keeps track of a job's pauses, and tells the user of each unusual one: once when it lasts, once when it ends."""

from __future__ import annotations

import os
from collections.abc import Callable

from hangdoc.diagnose.facts import timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Diagnosis, Finding
from hangdoc.evidence.durations import duration
from hangdoc.supervise.watch.stall import UNUSUAL_SECONDS

Tell = Callable[[str], None]

# A job that pauses so long in each step, or at each checkpoint, is told of it the first time.
_UNUSUAL_FACTOR = 1.5
SUSPENDED = "Every rank is stopped: the job is suspended. This time does not count."
NO_LONGER_SUSPENDED = "The job is no longer suspended."


def unusual_seconds(longest_told: float, stall_seconds: float) -> float:
    return min(max(UNUSUAL_SECONDS, _UNUSUAL_FACTOR * longest_told), stall_seconds / 2)


def recovery(seconds: float) -> str:
    return f"The job is moving again, after {duration(seconds)}."


def with_its_line(told: str, finding: Finding) -> str:
    place = finding.location
    return f"{told} ({os.path.basename(place.file)}:{place.line}, in {place.function})" if place else told


def warning(diagnosis: Diagnosis, quiet_seconds: float, waiting_seconds: float, trusts_findings: bool) -> str:
    finding = diagnosis.findings[0] if diagnosis.findings else None
    names_a_cause = finding and (finding.suspect_ids or finding.fixes) and trusts_findings
    cause = finding.summary if finding and names_a_cause else diagnosis.reason
    cause = with_its_line(cause, finding) if finding else cause
    if diagnosis.test:
        cause += f" Test: {diagnosis.test}."
    lasted = f"for {duration(quiet_seconds or waiting_seconds)}"
    if quiet_seconds:
        lasted = f"no progress {lasted} (stall time {duration(diagnosis.stall_seconds)})"
    return f"{diagnosis.verdict}, {lasted}: {cause}"


def _gets_on(rank: RankState) -> bool:
    """To be stopped is a change, but no recovery. Nor is a first sample."""
    return rank.quiet_samples == 1 and len(rank.rank.samples) > 1 and rank.state != "stopped"


class Pauses:
    def __init__(self, tell: Tell) -> None:
        self.longest = 0.0  # without any progress, that the job came out of
        self._tell = tell
        self._quiet_since: float | None = None
        self._longest_told = 0.0
        self._told_of_quiet = self._told_of_suspension = False
        self._waiters: set[str] = set()  # of a wait for a working rank that the user was told of
        self._waiting_since = 0.0
        self._ended_after: float | None = None  # a pause that the user was told of, until its end is certain

    def follow(self, now: float, case: Case, may_be_dying: bool) -> None:
        if case.suspended:
            if not self._told_of_suspension:
                self._tell(SUSPENDED)
            self._told_of_suspension, self._told_of_quiet, self._quiet_since = True, False, None
        elif self._told_of_suspension:
            self._told_of_suspension = False
            self._tell(NO_LONGER_SUSPENDED)
        elif case.quiet_seconds > 0:
            self._quiet_since = now - case.quiet_seconds if self._quiet_since is None else self._quiet_since
        elif self._quiet_since is not None and any(_gets_on(rank) for rank in case.ranks):
            self.longest = max(self.longest, now - self._quiet_since)
            if self._told_of_quiet:
                self._tell_of_recovery(now - self._quiet_since)
            self._quiet_since = None
        if any(rank.id in self._waiters and rank.still_samples == 1 and _gets_on(rank) for rank in case.ranks):
            self._tell_of_recovery(now - self._waiting_since)
        if self._ended_after is not None and not may_be_dying:
            self._tell(recovery(self._ended_after))
            self._ended_after = None

    def _tell_of_recovery(self, seconds: float) -> None:
        self._ended_after = seconds
        self._longest_told = max(self._longest_told, seconds)
        self._told_of_quiet, self._waiters = False, set()

    def discount(self) -> None:
        self._quiet_since = None

    def mark_told(self) -> None:
        self._told_of_quiet = True

    def is_worth_a_word(self, case: Case) -> bool:
        if case.suspended or self._told_of_quiet:
            return False
        enough = unusual_seconds(self._longest_told, timeouts.stall_seconds(case))
        if case.quiet_seconds > 0:
            return case.quiet_seconds >= enough and case.settled
        return not self._waiters and any(rank.still_seconds >= enough for rank in case.waiting)

    def tell_of(self, case: Case, diagnosis: Diagnosis) -> None:
        waited, self._ended_after = 0.0, None
        if case.quiet_seconds > 0:
            self._told_of_quiet = True
        else:
            first = max(case.waiting, key=lambda rank: rank.still_seconds)
            self._waiters, waited = {rank.id for rank in case.waiting}, first.still_seconds
            self._waiting_since = (first.last.time if first.last else 0.0) - waited
        self._tell(warning(diagnosis, case.quiet_seconds, waited, case.sees_everything))
