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
_SUSPENDED = "Every rank is stopped: the job is suspended. This time does not count."


def with_its_line(told: str, finding: Finding) -> str:
    place = finding.location
    return f"{told} ({os.path.basename(place.file)}:{place.line}, in {place.function})" if place else told


class Pauses:
    """What was said of them. Its owner finds when they begin and end."""

    def __init__(self, tell: Tell) -> None:
        self.longest = 0.0  # without any progress, that the job came out of
        self.is_suspended = self.told_of_quiet = False
        self.told_of_waiting = False  # for a rank that works
        self._tell = tell
        self._longest_told = 0.0
        self._ended_after: float | None = None  # a pause that the user was told of, until its end is certain

    def follow_suspension(self, is_suspended: bool) -> None:
        if is_suspended != self.is_suspended:
            self._tell(_SUSPENDED if is_suspended else "The job is no longer suspended.")
        self.is_suspended = is_suspended
        self.told_of_quiet &= not is_suspended

    def is_worth_a_word(self, quiet_seconds: float, waiting_seconds: float, stall_seconds: float) -> bool:
        unusual = min(max(UNUSUAL_SECONDS, _UNUSUAL_FACTOR * self._longest_told), stall_seconds / 2)
        lasted = quiet_seconds or (0.0 if self.told_of_waiting else waiting_seconds)
        return not (self.is_suspended or self.told_of_quiet) and lasted >= unusual

    def warn(self, diagnosis: Diagnosis, quiet_seconds: float, waiting_seconds: float, trusts_findings: bool) -> None:
        finding = diagnosis.findings[0] if diagnosis.findings else None
        names_a_cause = finding and (finding.suspect_ids or finding.fixes) and trusts_findings
        cause = finding.summary if finding and names_a_cause else diagnosis.reason
        cause = with_its_line(cause, finding) if finding else cause
        if diagnosis.test:
            cause += f" Test: {diagnosis.test}."
        lasted = f"for {duration(quiet_seconds or waiting_seconds)}"
        if quiet_seconds:
            lasted = f"no progress {lasted} (stall time {duration(diagnosis.stall_seconds)})"
            self.told_of_quiet = True
        else:
            self.told_of_waiting = True
        self._ended_after = None
        self._tell(f"{diagnosis.verdict}, {lasted}: {cause}")

    def end_quiet(self, seconds: float) -> None:
        self.longest = max(self.longest, seconds)
        if self.told_of_quiet:
            self.end_what_was_told(seconds)

    def end_what_was_told(self, seconds: float) -> None:
        self._ended_after, self._longest_told = seconds, max(self._longest_told, seconds)
        self.told_of_quiet = self.told_of_waiting = False

    def tell_of_recovery(self) -> None:
        """Not while a stall is held: a job that dies of its hang moves too."""
        if self._ended_after is not None:
            self._tell(f"The job is moving again, after {duration(self._ended_after)}.")
            self._ended_after = None


def longest_wait(case: Case) -> float:
    return max((rank.still_seconds for rank in case.waiting), default=0.0)


def _gets_on(rank: RankState) -> bool:
    """To be stopped is a change, but no recovery. Nor is a first sample."""
    return rank.quiet_samples == 1 and len(rank.rank.samples) > 1 and rank.state != "stopped"


class JobPauses(Pauses):
    """Found in the samples of this host's ranks."""

    def __init__(self, tell: Tell) -> None:
        super().__init__(tell)
        self._quiet_since: float | None = None
        self._waiters: set[str] = set()  # of the last wait that the user was told of
        self._waiting_since = 0.0

    def follow(self, now: float, case: Case, may_be_dying: bool) -> None:
        if case.suspended or self.is_suspended:
            self.follow_suspension(case.suspended)
            self.discount()
        elif case.quiet_seconds > 0:
            self._quiet_since = now - case.quiet_seconds if self._quiet_since is None else self._quiet_since
        elif self._quiet_since is not None and any(_gets_on(rank) for rank in case.ranks):
            self.end_quiet(now - self._quiet_since)
            self._quiet_since = None
        waiters = (rank for rank in case.ranks if rank.id in self._waiters)
        if self.told_of_waiting and any(rank.still_samples == 1 and _gets_on(rank) for rank in waiters):
            self.end_what_was_told(now - self._waiting_since)
        if not may_be_dying:
            self.tell_of_recovery()

    def discount(self) -> None:
        self._quiet_since = None

    def is_unusual(self, case: Case) -> bool:
        if case.quiet_seconds > 0 and not case.settled:
            return False
        return self.is_worth_a_word(case.quiet_seconds, longest_wait(case), timeouts.stall_seconds(case))

    def tell_of(self, case: Case, diagnosis: Diagnosis) -> None:
        if not case.quiet_seconds:
            first = max(case.waiting, key=lambda rank: rank.still_seconds)
            self._waiters = {rank.id for rank in case.waiting}
            self._waiting_since = (first.last.time if first.last else 0.0) - first.still_seconds
        self.warn(diagnosis, case.quiet_seconds, longest_wait(case), case.sees_everything)
