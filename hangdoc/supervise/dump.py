"""One look at a live job: `hangdoc dump`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial

from hangdoc.collect.capture.containers import add_containers
from hangdoc.collect.capture.profiler import MOST_TICKS
from hangdoc.collect.capture.relay import RelayedCapture
from hangdoc.collect.capture.sampler import Capture
from hangdoc.collect.capture.versions import add_versions
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.without_stacks.gather import OutsideLook
from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import SETTLED_SAMPLES, SETTLED_SECONDS, Case
from hangdoc.diagnose.findings import stackless
from hangdoc.diagnose.frameworks.engines import turns_to_an_engine
from hangdoc.diagnose.pipeline import pace
from hangdoc.diagnose.pipeline.diagnosis import diagnose, ranks_to_unwind
from hangdoc.errors import CannotLook
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Sample, Snapshot

_INTERVAL_SECONDS = 0.7
_JITTER_SECONDS = 0.03
_ENOUGH_SAMPLES = 4
_MOST_SAMPLES = 7
_TICK_SECONDS = 0.02
_MORE_SECONDS = 6.0  # for a job in which a rank seems slow


def start_capture(job: Job) -> Capture:
    return RelayedCapture(job, frameworks.is_user_code, turns_to_an_engine)


def dump(job: Job, for_a_reader_outside: bool = False, seconds: float = 0.0) -> Snapshot:
    snapshot = look(capture := start_capture(job), seconds=seconds)
    if _has_no_stack(snapshot):
        snapshot = _look_from_outside(capture)
    elif not seconds and pace.may_show_a_straggler(Case(snapshot)):
        _keep_looking(capture, _MORE_SECONDS, _TICK_SECONDS, lambda: _may_show_a_straggler(capture))
        snapshot = look(capture, seconds=_TICK_SECONDS)
    if for_a_reader_outside:
        add_containers(capture.readers, for_a_reader_outside)
    require_a_stack(snapshot)
    return snapshot


def look(
    capture: Capture, hurried: bool = False, may_pause: bool = True, seconds: float = 0.0, tick: float = 0.0
) -> Snapshot:
    """A hurried look ends at the first sign of progress, and pauses no rank. `seconds` is the least that it lasts."""
    detailed_at, tick = 0, max(tick, _TICK_SECONDS, seconds / MOST_TICKS)
    _keep_looking(capture, seconds, tick, lambda: True)
    for taken in range(1, _MOST_SAMPLES + 1):
        began = time.monotonic()
        capture.sample()
        case = Case(capture.snapshot())
        if not hurried:
            capture.ras.ask(case.snapshot)  # from the start, so that a second answer comes by the end
        resting = min((rank.still_samples for rank in case.readable), default=0)
        has_details = detailed_at > 0 and taken - resting < detailed_at
        is_enough = _is_enough(case, taken + SETTLED_SAMPLES * bool(seconds))
        if is_enough or (hurried and taken > 1 and case.quiet_seconds == 0):
            break
        # In the time that must pass anyway. The later samples then show that it was read from a job at rest.
        if resting >= 2 and not has_details:
            add_details(capture)
            detailed_at = taken
        capture.tick(max(0.05, began + _interval(case) - time.monotonic()), tick)
    if seconds or not case.settled:
        capture.add_profiles()
    if not has_details:
        return look_closely(capture, may_pause=may_pause and not hurried)
    capture.ras.finish(case.snapshot)
    return _with_native_frames(capture) if may_pause and not hurried else capture.snapshot()


def _keep_looking(capture: Capture, seconds: float, tick: float, is_worth_it: Callable[[], bool]) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end and is_worth_it():
        capture.sample()
        if not (case := Case(capture.snapshot())).readable:
            return
        capture.forget(partial(worth_keeping, case))
        capture.tick(min(max(_INTERVAL_SECONDS, tick), end - time.monotonic()), tick)


def _may_show_a_straggler(capture: Capture) -> bool:
    capture.add_profiles()
    return pace.may_show_a_straggler(Case(capture.snapshot()))


def quiet_samples(case: Case, rank_id: str, samples: list[Sample]) -> list[Sample]:
    began = next((rank.quiet_since for rank in case.ranks if rank.id == rank_id and rank.quiet_samples), math.inf)
    return [sample for sample in samples if sample.time >= began]


def worth_keeping(case: Case, rank_id: str, samples: list[Sample]) -> list[Sample]:
    """The last few, and the first since the rank last made progress, which dates its rest."""
    recent = samples[-SETTLED_SAMPLES:]
    first = quiet_samples(case, rank_id, samples)[:1]
    return first + recent if first and first[0].time < recent[0].time else recent


def _interval(case: Case) -> float:
    """No longer than the resting ranks need to be settled, but long enough to measure the others' work."""
    rests = [rank.still_seconds for rank in case.readable if rank.still_samples > 1]
    missing = SETTLED_SECONDS - min(rests, default=0.0)
    needed = max(missing + _JITTER_SECONDS, _INTERVAL_SECONDS / 2)
    return min(needed, _INTERVAL_SECONDS) if missing > 0 else _INTERVAL_SECONDS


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
    add_details(capture)
    if not Case(snapshot := capture.snapshot()).settled:
        return snapshot
    capture.ras.ask(snapshot)
    capture.sample()
    capture.ras.finish(snapshot)
    return _with_native_frames(capture) if may_pause else capture.snapshot()


def add_details(capture: Capture) -> None:
    capture.add_details()
    add_containers(capture.readers)
    add_versions(capture.readers)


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
    if not _has_no_stack(snapshot):
        return
    case = Case(snapshot)
    if snapshot.outside:  # not under `watch`, which would go on without seeing
        diagnosis = diagnose(snapshot)
        if diagnosis.findings or diagnosis.verdict != "inconclusive" or case.suspended:
            return
    first = snapshot.ranks[0]
    alike = [rank.id for rank in snapshot.ranks if rank.problem == first.problem]
    subject = name_ranks(alike) if first.rank is None else f"{name_ranks(alike)} of the job"
    seen = ["What can be seen without stacks does not say whether it hangs:"] if snapshot.outside else []
    seen += [f"  {line}" for line in stackless.seen(case) if snapshot.outside]
    raise CannotLook(f"Cannot read {subject}: {first.problem}.", "\n".join([*seen, first.remedy or "Try again."]))


def _has_no_stack(snapshot: Snapshot) -> bool:
    return bool(snapshot.ranks) and all(rank.source == "proc" for rank in snapshot.ranks)


def _look_from_outside(capture: Capture) -> Snapshot:
    """/proc is sampled for long enough to tell rest from motion, between the two questions to NCCL."""
    looking = OutsideLook(capture.job)
    for _ in range(SETTLED_SAMPLES):
        time.sleep(_INTERVAL_SECONDS)
        capture.sample()
    if not _has_no_stack(capture.snapshot()):  # a rank that had only just started, or none is left
        return look(capture)
    seen = looking.finish()
    snapshot = capture.snapshot()
    snapshot.outside = seen
    return snapshot
