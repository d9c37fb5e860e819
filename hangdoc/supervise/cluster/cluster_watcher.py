"""When to look at a job on several hosts. Each host paces its own samples, and tells how long its ranks have rested."""

from __future__ import annotations

import math
import time
from dataclasses import replace

from hangdoc.diagnose.facts import timeouts
from hangdoc.diagnose.facts.case import SETTLED_SECONDS
from hangdoc.diagnose.model.result import Diagnosis, Status
from hangdoc.diagnose.pipeline import ending, pace
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence.hosts import name_hosts
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.cluster.coordinator import Coordinator
from hangdoc.supervise.cluster.messages import Beat
from hangdoc.supervise.watch.job_watch import LOOK_AGAIN_FACTOR, PAUSE_AFTER_SECONDS
from hangdoc.supervise.watch.pauses import Pauses, Tell
from hangdoc.supervise.watch.schedule import LONGEST_PATIENCE_SECONDS
from hangdoc.supervise.watch.stall import Stall, epitaph_of, hold
from hangdoc.supervise.watch.stragglers import Stragglers

_PAST_THE_STALL_SECONDS = 30.0
_PULSE_SECONDS = 1.0
_SECONDS_FOR_A_HOST = 0.002


class ClusterWatcher:
    def __init__(self, coordinator: Coordinator, tell: Tell) -> None:
        self.beats: dict[str, Beat] = {}
        self.stragglers = Stragglers(tell)
        self._coordinator, self._tell = coordinator, tell
        self._pauses = Pauses(tell)
        self._beat_at = self._quiet = self._waiting = 0.0
        self._looked_at_rest: float | None = None
        self._unwound = self._reported = False
        self._absent: set[str] = set()
        self._held: Stall | None = None
        self._timeout = self._ends_at = math.inf

    @property
    def seconds_between_pulses(self) -> float:
        return max(_PULSE_SECONDS, _SECONDS_FOR_A_HOST * len(self.beats))

    @property
    def _living(self) -> list[Beat]:
        return [beat for beat in self.beats.values() if beat.ranks]

    @property
    def _longest_pause(self) -> float:
        return round(self._pauses.longest, 1)

    @property
    def _stall_seconds(self) -> float:
        given = self._coordinator.wanted.stall_seconds
        limits = Snapshot([], stall_seconds=given, longest_pause_seconds=self._longest_pause)
        return timeouts.stall_seconds_before(self._timeout, limits)

    def pulse(self) -> None:
        self.beats, self._beat_at = self._coordinator.pulse(), time.monotonic()
        self._tell_of_hosts()
        self._follow_the_stall()
        if not (living := self._living):
            return
        suspended = all(beat.suspended for beat in living)
        self._pauses.follow_suspension(suspended)
        quiet = 0.0 if suspended else min(rank.quiet_seconds for beat in living for rank in beat.ranks)
        waiting = max(beat.waiting_seconds for beat in living)
        if quiet < self._quiet:
            self._looked_at_rest, self._unwound, self._reported = None, False, False
            if not suspended:
                self._pauses.end_quiet(self._quiet)
        if self._pauses.told_of_waiting and waiting < self._waiting and not suspended:
            self._pauses.end_what_was_told(self._waiting)
        self._quiet, self._waiting = quiet, waiting
        if not self._held:
            self._pauses.tell_of_recovery()

    def _follow_the_stall(self) -> None:
        if self._held:
            ranks = (rank for beat in self._living for rank in beat.ranks)
            progress_at = {rank.id: self._beat_at + rank.seen_at - rank.quiet_seconds for rank in ranks}
            self._held = self._held.follow(self._beat_at, progress_at)

    def epitaph(self) -> tuple[Diagnosis, Snapshot] | None:
        return epitaph_of(self._held, None)

    def _tell_of_hosts(self) -> None:
        gaps = self._coordinator.troubles | self._coordinator.hosts.gaps
        gaps = {host: gap for host, gap in gaps.items() if gap.reason != "no-ranks"}
        kinds: dict[str, list[str]] = {}
        for host in gaps.keys() - self._absent:
            kinds.setdefault(gaps[host].detail, []).append(host)
        for detail, hosts in kinds.items():
            ranks = [rank for host in hosts for rank in self._coordinator.last_seen.get(host, [])]
            self._tell(f"{name_hosts(hosts)}: {detail}.{f' Out of sight: {name_ranks(ranks)}.' if ranks else ''}")
        if back := (self._absent - gaps.keys()) & self.beats.keys():
            self._tell(f"{name_hosts(back)}: answering again.")
        self._absent = (self._absent - back) | gaps.keys()

    def judge(self) -> Snapshot | None:
        """Gives the evidence if the job is hung, once in each rest. The beats only say when to look."""
        living = self._living
        if self._reported and time.monotonic() >= self._ends_at:  # once more, now that it may be ended
            self._reported, self._looked_at_rest = False, None
        if not living or self._reported or self._pauses.is_suspended:
            return None
        stall = self._stall_seconds
        rest = min(rank.quiet_seconds - rank.seen_at for beat in living for rank in beat.ranks) if self._quiet else 0.0
        warns = self._pauses.is_worth_a_word(rest, self._waiting, stall)
        if not (warns or rest >= self._next_look(stall, all(beat.all_wait for beat in living))):
            self._look_for_stragglers()
            return None
        may_pause = rest >= PAUSE_AFTER_SECONDS and not self._unwound
        snapshot = self._coordinator.look(may_pause)
        self._looked_at_rest, self._unwound = rest or None, self._unwound or may_pause
        if not snapshot.ranks:
            return None
        snapshot.longest_pause_seconds = self._longest_pause
        diagnosis = diagnose(snapshot)
        self._held = hold(self._held, snapshot, time.monotonic())
        self._timeout = self._held.timeout
        if diagnosis.verdict == "hung":
            self._ends_at = time.monotonic() + (ending.allowed_in(snapshot) or math.inf)
            self._reported = self._pauses.told_of_quiet = True
            return snapshot
        if warns and diagnosis.verdict != "progressing":
            self._pauses.warn(
                diagnosis, rest, self._waiting, trusts_findings=not snapshot.missing or bool(snapshot.gaps)
            )
            self._pauses.told_of_waiting = not rest  # a wait that has become a rest ends with that
        return None

    def _look_for_stragglers(self) -> None:
        if self._quiet or self._absent or time.monotonic() < self.stragglers.look_at:
            return
        if pace.are_uneven([each for beat in self._living for each in beat.paces]):
            snapshot = self._coordinator.look(may_pause=False)
            if snapshot.ranks:
                self.stragglers.follow(time.monotonic(), diagnose(snapshot))

    def _next_look(self, stall: float, all_wait: bool) -> float:
        """After how long a rest. A job with long steps rests in each, so those that it came out of raise the bar."""
        if self._looked_at_rest is None:
            patience = min(self._longest_pause + 1, LONGEST_PATIENCE_SECONDS)
            return min(max(SETTLED_SECONDS if all_wait else PAUSE_AFTER_SECONDS, patience), stall)
        if self._looked_at_rest >= stall:
            return self._looked_at_rest + min(_PAST_THE_STALL_SECONDS, stall)
        to_unwind = math.inf if self._unwound or all_wait else PAUSE_AFTER_SECONDS
        return min(LOOK_AGAIN_FACTOR * self._looked_at_rest, stall, to_unwind)

    def statuses(self) -> list[Status]:
        ranks = {
            rank.id: replace(rank, seen_at=rank.seen_at + self._beat_at) for each in self._living for rank in each.ranks
        }
        some_wait = self._waiting and (self._absent or not all(beat.all_wait for beat in self._living))
        word = "waiting" if some_wait else "no progress" if self._quiet else "progressing"
        ordered = sorted(ranks.values(), key=lambda rank: (len(rank.id), rank.id))
        return (
            [Status("suspended" if self._pauses.is_suspended else word, ordered, self._stall_seconds)]
            if ordered
            else []
        )
