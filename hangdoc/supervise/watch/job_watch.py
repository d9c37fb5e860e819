"""Watches one set of ranks until they end or hang."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial

from hangdoc.collect.capture.sampler import Capture
from hangdoc.collect.discovery.job import Job
from hangdoc.diagnose.facts import patience, ray
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.model.result import RankPace
from hangdoc.diagnose.pipeline import claims, ending, pace
from hangdoc.diagnose.pipeline.diagnosis import diagnose, ranks_to_unwind
from hangdoc.diagnose.signatures import straggler
from hangdoc.evidence.engine import CORE
from hangdoc.evidence.ray import RayView
from hangdoc.evidence.snapshot import Sample, Sibling, Snapshot
from hangdoc.supervise.dump import add_details, look, look_closely, quiet_samples, worth_keeping
from hangdoc.supervise.watch.pauses import JobPauses, Tell
from hangdoc.supervise.watch.schedule import TICK_SECONDS, Schedule
from hangdoc.supervise.watch.stall import Stall, hold
from hangdoc.supervise.watch.stragglers import Stragglers

PAUSE_AFTER_SECONDS = 6.0
_RETRY_SECONDS = 10.0
_UNREADABLE_ROUNDS = 2
_COMPARE_SECONDS, _SELDOM_SECONDS = 5.0, 60.0
# Nothing changes during a rest, so a close look is repeated only in case a read failed.
LOOK_AGAIN_FACTOR = 4


class JobWatch:
    def __init__(
        self,
        capture: Capture,
        stall: float | None,
        tell: Tell,
        for_a_table: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capture = capture
        self.case: Case | None = None  # each rank as of its own last sample
        self.rounds = 0
        self.reported = False  # as hung, and it has not moved since
        self.ray: RayView | None = None  # as the watches of its driver's other processes have it now
        self.siblings: list[Sibling] = []
        self.held: Stall | None = None
        self.ends_at = math.inf  # when the reported hang may be ended, if nothing moves until then
        self._stall, self._clock = stall, clock
        self._schedule = Schedule(stall, for_a_table, clock())
        self._pauses = JobPauses(tell)
        self.stragglers = Stragglers(tell)
        self.paces: list[RankPace] = []  # for a watch of several hosts
        self._began, self._compare_at = clock(), clock() + _COMPARE_SECONDS
        self._look_at_rest = self._retry_at = 0.0
        self._unwound = self._knows_its_timeouts = False

    @property
    def job(self) -> Job:
        return self.capture.job

    @property
    def is_refused(self) -> bool:
        """A rank that has only just started gets time."""
        return self.rounds >= _UNREADABLE_ROUNDS and self.capture.is_refused

    @property
    def samples_at(self) -> float:
        return self._schedule.next_at

    @property
    def next_at(self) -> float:
        return min(self._schedule.next_at, self._schedule.tick_at)

    def poll(self, judges: bool = True) -> Snapshot | None:
        """Samples what is due. Gives the evidence if the job is hung."""
        ids = self.capture.living_ids()
        if self.case and len(ids) < len(self.case.ranks):
            self._follow_the_stall(ids)
        if ids and self._clock() >= self._schedule.tick_at:
            is_due = self._clock() >= self.samples_at
            self._schedule.after_tick(self._clock(), self.capture.tick(0.0, TICK_SECONDS))
            if not is_due:
                self._compare_the_ranks(judges)
                return None
        if not ids or self._clock() < self.samples_at:
            return None
        if self._clock() >= self._retry_at:
            self._retry_at = self._clock() + _RETRY_SECONDS
            self.capture.retry_unresponsive()
        # An engine's core that only waits is sampled in rounds alone.
        chosen = self._schedule.one_rank(self._clock(), [id for id in ids if not id.startswith(CORE)] or ids)
        self.capture.sample(None if chosen is None else [chosen])
        case = Case(self._with_limits(self.capture.snapshot()))
        if not case.ranks:
            return None
        self.case = case
        self._follow_the_stall(ids)
        if is_idle := ray.all_idle(case):  # that is no pause, and has no end to judge
            self._pauses.discount()
        else:
            self._pauses.follow(self._clock(), case, may_be_dying=self.held is not None)
        if not case.settled or case.suspended:
            self._look_at_rest, self._unwound = 0.0, False
        # A rank that its timeout ends moves first. The others are still in the hang that was reported.
        rests_anew = self.held is not None and self.held.has_stirred and case.settled
        self.reported = self.reported and not rests_anew and (self.held is not None or case.quiet_seconds > 0)
        if chosen is None:
            self.rounds += 1
            self._schedule.after_round(self._clock(), case)
            if judges and not is_idle and (hung := self._judge(case)):
                return hung
        elif rank := next((rank for rank in case.ranks if rank.id == chosen), None):
            self._schedule.after_one(self._clock(), rank)
        self.capture.forget(partial(worth_keeping, case))
        return None

    def _compare_the_ranks(self, judges: bool) -> None:
        now = self._clock()
        if now < self._compare_at or not self.case or self.case.quiet_seconds > 0 or self.held:
            return
        self._compare_at = now + min(max(_COMPARE_SECONDS, (now - self._began) / 4), _SELDOM_SECONDS)
        self.capture.add_profiles()
        case = Case(self.capture.snapshot())
        self.paces = pace.paces(case)
        if judges and now >= self.stragglers.look_at and self.stragglers.is_news(straggler.check(case)):
            self.capture.sample()
            add_details(self.capture)  # for the stages of a pipeline
            if (snapshot := self.capture.snapshot()).ranks:
                self.stragglers.follow(now, diagnose(snapshot))
            case = Case(snapshot)
        self.capture.forget(partial(worth_keeping, case))

    def _follow_the_stall(self, ids: list[str]) -> None:
        if self.held and self.case:
            progress_at = {rank.id: rank.quiet_since for rank in self.case.ranks if rank.id in ids}
            self.held = self.held.follow(self._clock(), progress_at)

    def _has_outlived_its_timeout(self, case: Case) -> bool:
        if not self.held or self._clock() < self.ends_at or case.quiet_seconds < self._clock() - self.held.seen_at:
            return False
        return not patience.work_elsewhere(case, self._clock() - self.held.seen_at)

    def _judge(self, case: Case) -> Snapshot | None:
        """Only ever after a round: a verdict needs all ranks at one time."""
        if self.reported:
            return self.held.snapshot if self.held and self._has_outlived_its_timeout(case) else None
        rest = max(rank.still_seconds for rank in case.ranks)
        unwinds = not self._unwound and rest >= PAUSE_AFTER_SECONDS and bool(ranks_to_unwind(case.snapshot))
        may_prove = case.settled and claims.may_be_proven(case) and rest >= self._look_at_rest
        warns = self._schedule.motion_is_recent and self._pauses.is_unusual(case)
        # Even a timeout that fires before the first warning must find a diagnosis held.
        is_the_first = not self._knows_its_timeouts and any(map(case.is_settled, held_up(case, [])))
        if not (unwinds or may_prove or warns or is_the_first or claims.decide(case).verdict == "hung"):
            return None
        self._look_at_rest, self._unwound = LOOK_AGAIN_FACTOR * rest, self._unwound or unwinds
        if self.capture.retry_unresponsive():
            self.capture.sample()
        snapshot = self._with_limits(look_closely(self.capture, may_pause=unwinds))
        if not snapshot.ranks:
            return None
        diagnosis = diagnose(snapshot)
        self._knows_its_timeouts = True
        held = hold(self.held, snapshot, self._clock())
        self.held = None if held.is_over else held
        if diagnosis.verdict == "hung":
            self.ends_at = self._clock() + ending.allowed_in(snapshot)
            return snapshot
        if warns:
            self._pauses.tell_of(case, diagnosis)
        return None

    def mark_reported(self) -> bool:
        """Whether the job may be ended. If that is so only later, `poll` then gives the same hang once more."""
        self.reported = True
        self._pauses.told_of_quiet = True
        may_end = self._clock() >= self.ends_at
        self.ends_at = math.inf if may_end else self.ends_at
        return may_end

    def start_afresh(self) -> None:
        """After hangdoc was suspended. What the job did meanwhile is unknown, so no rest may span that time."""
        self.capture.forget(lambda *_: [])
        self._retry_at, self.held = 0.0, None
        self._pauses.discount()
        self._schedule.start_rounds(self._clock())

    def last_look(self, hurried: bool, may_pause: bool = True, seconds: float = 0.0) -> Snapshot:
        """As `dump` would look, and with what is known of the present rest."""
        if self.case:
            self.capture.forget(partial(_present_rest, self.case))
        self.capture.retry_unresponsive()
        tick = TICK_SECONDS if self.rounds else 0.0  # or these few seconds would outweigh the watch's minutes
        return self._with_limits(look(self.capture, hurried, may_pause, seconds, tick))

    def last_seen(self, alive_at: float) -> Snapshot:
        return self._with_limits(self.capture.snapshot(alive_at))

    def _with_limits(self, snapshot: Snapshot) -> Snapshot:
        snapshot.stall_seconds, snapshot.longest_pause_seconds = self._stall, round(self._pauses.longest, 1)
        snapshot.ray, snapshot.siblings = self.ray or snapshot.ray, self.siblings
        return snapshot


def _present_rest(case: Case, rank_id: str, samples: list[Sample]) -> list[Sample]:
    quiet = quiet_samples(case, rank_id, samples)
    return quiet if len(quiet) > 1 else []
