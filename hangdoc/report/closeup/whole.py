"""Puts the close-up together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.evidence.ranges import followers
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.report.closeup import cohorts, timeline, tree, waiters
from hangdoc.report.closeup.views import Closeup
from hangdoc.report.wording import causes_and_alternatives


def close_up(diagnosis: Diagnosis, snapshot: Snapshot | None) -> Closeup:
    findings, _ = causes_and_alternatives(diagnosis)
    found = Closeup({id for finding in findings for id in finding.suspect_ids})
    if not diagnosis.missing and found.suspects == {summary.rank.id for summary in diagnosis.ranks}:
        found.suspects = set()  # to mark every rank would single out none
    found.cohorts = cohorts.of(diagnosis, found.suspects)
    if snapshot is None:
        return found
    case = _case(diagnosis, snapshot)
    with _apart(found, "stacks"):
        found.tree = tree.merge(case, diagnosis, found.cohorts, found.suspects)
    with _apart(found, "waits"):
        found.waiters = waiters.of(case, diagnosis, found.cohorts, found.suspects)
    with _apart(found, "timeline"):
        found.tracks = timeline.of(case, findings, found.suspects)
    return found


def _case(diagnosis: Diagnosis, snapshot: Snapshot) -> Case:
    """Of the very ranks that the diagnosis compared. To choose them again would cost as much as it did."""
    ranks = [summary.rank for summary in diagnosis.ranks]
    in_crowds = set(followers(rank.id for rank in ranks))
    return Case(replace(snapshot, ranks=[rank for rank in ranks if rank.rank not in in_crowds]))


@contextmanager
def _apart(closeup: Closeup, part: str) -> Iterator[None]:
    """A fault in one part must not cost the user the others."""
    try:
        yield
    except Exception as error:
        closeup.faults.append(fault(part, error))


def fault(part: str, error: Exception) -> str:
    return f"The {part} could not be drawn ({type(error).__name__}). That is a fault in hangdoc."
