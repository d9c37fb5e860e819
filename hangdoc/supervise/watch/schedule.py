"""Which ranks to sample, and when.

Ticks show when no rank's line or counts change. They do not see variables, or work on one line, so the sentinel is
sampled in full: a job hangs only if every rank rests. A rover visits the others in turn. Only when one of the three
finds a rest are all ranks sampled together, in rounds.
"""

from __future__ import annotations

import math
import random
from collections import deque

from hangdoc.diagnose.facts.case import SETTLED_SAMPLES, SETTLED_SECONDS, Case
from hangdoc.diagnose.facts.timeouts import stall_seconds
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.pipeline.claims import may_be_proven

TICK_SECONDS = 0.5
_RESTING_TICKS, _RESTS_KEPT = 2, 16
_SENTINEL_SECONDS = 5.0
_ROVER_SECONDS = 15.0
_ROVER_SECONDS_FOR_A_TABLE = 5.0
_QUICK_ROUND_SECONDS = SETTLED_SECONDS / (SETTLED_SAMPLES - 1) + 0.05
_LONGEST_GAP_SECONDS = 30.0
# A job with long steps looks suspicious in each of them, so rounds are rationed.
_MOST_ROUNDS_IN_HAND = 16.0
_SECONDS_TO_EARN_A_ROUND = 40.0
LONGEST_PATIENCE_SECONDS = 18.0


def _rests(rank: RankState) -> bool:
    return rank.quiet_samples > 1


class Schedule:
    def __init__(self, stall: float | None, for_a_table: bool, now: float) -> None:
        self._limit = math.inf if stall is None else stall
        self._beat = max(0.5, min(_SENTINEL_SECONDS, self._limit / 5))
        self._rover_beat = _ROVER_SECONDS_FOR_A_TABLE if for_a_table else _ROVER_SECONDS
        self._sentinel: str | None = None
        self._rover: str | None = None
        self._rover_stays = False
        self._sentinel_at = self._rover_at = math.inf
        self._resting: set[str] = set()  # as of the last round
        self._rest, self._usual_rest = 0.0, 0.0  # the sentinel's: now, and the longest of late that it came out of
        self._in_hand, self._counted_at = _MOST_ROUNDS_IN_HAND, now
        self.tick_at = self._moved_at = now
        self._like_ticks, self._has_followed_up = 0, False
        self._tick_rests = deque([0.0, 0.0], maxlen=_RESTS_KEPT)  # that the job came out of
        self.start_rounds(now)

    @property
    def next_at(self) -> float:
        return min(self._round_at, self._sentinel_at, self._rover_at)

    @property
    def motion_is_recent(self) -> bool:
        """In the first round, a rank may have moved only since a sample of long ago."""
        return self._rounds > 1

    def start_rounds(self, now: float) -> None:
        self._round_at = self._rounds_began = now
        self._rounds = 0

    def after_tick(self, now: float, moved: bool) -> None:
        # At random, or the ticks could fall on the same part of every step.
        self.tick_at = now + TICK_SECONDS * random.uniform(0.5, 1.5)
        if moved:
            self._tick_rests.append(now - self._moved_at)
            self._moved_at, self._like_ticks, self._has_followed_up = now, 0, False
            return
        self._like_ticks += 1
        # One long rest may have been the start-up's. Two are a long step's.
        rest, (usual, longest) = now - self._moved_at, sorted(self._tick_rests)[-2:]
        is_worth_rounds = rest > usual and self._is_worth_rounds(rest, max(longest, self._usual_rest))
        if self._like_ticks >= _RESTING_TICKS and is_worth_rounds and not self._has_followed_up:
            self._has_followed_up = True
            if self._round_at > now + _QUICK_ROUND_SECONDS:
                self.start_rounds(now)

    def one_rank(self, now: float, ids: list[str]) -> str | None:
        """Once `next_at` has come: the rank to sample, or None for a round."""
        earned = (now - self._counted_at) / _SECONDS_TO_EARN_A_ROUND
        self._in_hand, self._counted_at = min(_MOST_ROUNDS_IN_HAND, self._in_hand + earned), now
        if now >= self._round_at:
            return None
        if self._sentinel not in ids:
            # Not the first: that is the one which saves and evaluates while the others wait.
            self._sentinel = ids[-1]
        others = [id for id in ids if id != self._sentinel]
        if now >= self._sentinel_at or not others:
            self._sentinel_at = now + self._beat
            self._rover_at = self._rover_at if others else math.inf
            return self._sentinel
        self._rover_at = now + self._rover_beat
        if self._rover not in others:
            self._rover = others[0]
        elif not self._rover_stays:
            self._rover = others[(others.index(self._rover) + 1) % len(others)]
        return self._rover

    def after_one(self, now: float, rank: RankState) -> None:
        is_sentinel = rank.id == self._sentinel
        if is_sentinel:
            self._usual_rest = self._usual_rest if _rests(rank) else max(self._rest, 0.99 * self._usual_rest)
            self._rest = rank.quiet_seconds
        else:
            # One sample of a rank in a collective says nothing. The next does.
            self._rover_stays = rank.waits and not self._rover_stays and self._rover_beat == _ROVER_SECONDS
        if _rests(rank) and rank.id not in self._resting:
            is_worth_rounds = self._is_worth_rounds(rank.quiet_seconds, self._usual_rest)
            if is_worth_rounds if is_sentinel else self._in_hand > _MOST_ROUNDS_IN_HAND / 2:
                self.start_rounds(now)
        elif not _rests(rank):
            if rank.id in self._resting:
                self._round_at, self._resting = math.inf, set()
            # A rank that the others waited for is sentinel only until they move again.
            self._sentinel = self._sentinel if is_sentinel or self._resting else None

    def _is_worth_rounds(self, rest: float, usual_rest: float) -> bool:
        return self._in_hand > 0 or rest >= min(usual_rest + 1, LONGEST_PATIENCE_SECONDS, self._limit / 2)

    def after_round(self, now: float, case: Case) -> None:
        self._rounds += 1
        self._in_hand = max(-1.0, self._in_hand - 1)
        self._resting = {rank.id for rank in case.ranks if _rests(rank)}
        active = [rank for rank in case.ranks if not _rests(rank)]
        if self.motion_is_recent:
            self._sentinel = (active or [rank for rank in case.ranks if not rank.waits] or case.ranks)[-1].id
        self._sentinel_at, self._rover_at = now + self._beat, now + self._rover_beat
        is_suspicious = not active or any(rank.waits for rank in case.ranks if _rests(rank))
        self._round_at = now + self._gap(now, case) if is_suspicious or not self.motion_is_recent else math.inf

    def _gap(self, now: float, case: Case) -> float:
        is_settling = self._rounds < SETTLED_SAMPLES or (case.quiet_seconds > 0 and not case.settled)
        if is_settling and (self._in_hand > 0 or may_be_proven(case)):
            return _QUICK_ROUND_SECONDS
        gap = (now - self._rounds_began) / 2 if self._in_hand > 0 else _LONGEST_GAP_SECONDS
        to_the_stall = stall_seconds(case) - case.quiet_seconds
        gap = min(gap, _LONGEST_GAP_SECONDS, self._limit / 4, to_the_stall if to_the_stall > 0 else math.inf)
        return max(gap, _QUICK_ROUND_SECONDS)
