"""Tells of a job's slow ranks, once. A close look costs, so one that finds none puts the next off."""

from __future__ import annotations

from hangdoc.diagnose.model.result import Diagnosis, Finding
from hangdoc.diagnose.signatures import straggler
from hangdoc.supervise.watch.pauses import Tell, with_its_line

_FIRST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 15.0, 1800.0


class Stragglers:
    def __init__(self, tell: Tell) -> None:
        self.found: list[Finding] = []
        self.look_at = 0.0
        self._tell, self._gap = tell, _FIRST_GAP_SECONDS

    def follow(self, now: float, diagnosis: Diagnosis) -> None:
        self.look_at, self._gap = now + self._gap, min(2 * self._gap, _LONGEST_GAP_SECONDS)
        for finding in filter(self.is_news, diagnosis.findings):
            self.found.append(finding)
            self._tell(f"{straggler.ID}: {with_its_line(finding.summary, finding)}")

    def is_news(self, finding: Finding | None) -> bool:
        """A watch has time, so it waits for more than a few steps."""
        if finding is None or finding.id != straggler.ID:
            return False
        told = {id for each in self.found for id in each.suspect_ids}
        return not told.issuperset(finding.suspect_ids) and (finding.confidence == "high" or finding.fault == "machine")
