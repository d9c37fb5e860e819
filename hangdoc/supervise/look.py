"""One look at a live job: `hangdoc dump`."""

from __future__ import annotations

import time

from hangdoc.collect.capture import Capture
from hangdoc.collect.discovery.job import Job
from hangdoc.diagnose import meaning
from hangdoc.diagnose.case import SETTLED_SAMPLES, Case
from hangdoc.diagnose.diagnosis import ranks_to_unwind
from hangdoc.errors import CannotLook
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot

_INTERVAL_SECONDS = 0.7
_ENOUGH_SAMPLES = 4
_MOST_SAMPLES = 7


def start_capture(job: Job) -> Capture:
    return Capture(job, meaning.is_user_code)


def look(job: Job) -> Snapshot:
    capture = start_capture(job)
    detailed_at = 0
    for taken in range(1, _MOST_SAMPLES + 1):
        began = time.monotonic()
        capture.sample()
        case = Case(capture.snapshot())
        resting = min((rank.still_samples for rank in case.readable), default=0)
        has_details = detailed_at > 0 and taken - resting < detailed_at
        if _is_enough(case, taken):
            break
        # In the time that must pass anyway. The later samples then show that it was read from a job at rest.
        if resting >= 2 and not has_details:
            capture.add_details()
            detailed_at = taken
        time.sleep(max(0.05, began + _INTERVAL_SECONDS - time.monotonic()))
    snapshot = _with_native_frames(capture) if has_details else look_closely(capture)
    require_a_stack(snapshot)
    return snapshot


def _is_enough(case: Case, taken: int) -> bool:
    if not case.readable:
        return taken >= 2
    if taken >= SETTLED_SAMPLES and all(rank.still_samples == 1 for rank in case.readable):
        return True
    # A rank that has only just come to rest gets the time to show whether it stays.
    resting = [rank for rank in case.readable if rank.still_samples > 1]
    return taken >= _MOST_SAMPLES or (taken >= _ENOUGH_SAMPLES and all(map(case.is_settled, resting)))


def look_closely(capture: Capture, may_pause: bool = True) -> Snapshot:
    """Memory is read after the last sample, so one more has to show that the ranks were still there."""
    capture.add_details()
    if not Case(capture.snapshot()).settled:
        return capture.snapshot()
    capture.sample()
    return _with_native_frames(capture) if may_pause else capture.snapshot()


def _with_native_frames(capture: Capture) -> Snapshot:
    for rank_id in ranks_to_unwind(capture.snapshot()):
        capture.add_native_frames(rank_id)
    return capture.snapshot()


def require_a_stack(snapshot: Snapshot) -> None:
    if not snapshot.ranks:
        raise CannotLook(
            "The job ended while hangdoc was looking at it.",
            "Its own log says how it ended. To catch a hang in time, start `hangdoc watch` beside the job.",
        )
    if all(rank.source == "proc" for rank in snapshot.ranks):
        first = snapshot.ranks[0]
        alike = [rank.id for rank in snapshot.ranks if rank.problem == first.problem]
        subject = name_ranks(alike) if first.rank is None else f"{name_ranks(alike)} of the job"
        raise CannotLook(f"Cannot read {subject}: {first.problem}.", first.remedy or "Try again.")
