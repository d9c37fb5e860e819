"""What a moving job's profile adds to its verdict and its report, short of a finding."""

from __future__ import annotations

import os
from collections.abc import Iterator

from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts import commands
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.chores import is_a_chore
from hangdoc.diagnose.facts.describe import sentence
from hangdoc.diagnose.facts.lag import LEAST_LOST, LEAST_TICKS, lag_of, lost_shares
from hangdoc.diagnose.facts.profiles import longest_rest, profiles
from hangdoc.diagnose.model.result import Diagnosis, RankPace
from hangdoc.evidence.ranges import name_ranks

_AS_LONG = 1.25


def claims(case: Case) -> Iterator[Claim]:
    rests = [rank.still_seconds for rank in case.readable if rank.waits and case.is_settled(rank)]
    rests = rests or [
        rank.still_seconds for rank in case.readable if rank.still_samples > 1 and rank.state != "running"
    ]
    is_whole = not case.dead and all(rank.state not in ("stopped", "prompt") for rank in case.ranks)
    if is_whole and (longest := longest_rest(case)) and max(rests, default=0.0) <= _AS_LONG * longest:
        yield Claim(Ground.COUNTS_GROW, "The job moved while hangdoc looked.")


def may_show_a_straggler(case: Case) -> bool:
    """In a longer look. Not if the others have only ever been in one wait."""
    lag = lag_of(case)
    return bool(
        lag and not (lag.is_shown and lag.is_frequent) and lag.typical.waits()[1:] and not is_a_chore(case, lag)
    )


def paces(case: Case) -> list[RankPace]:
    """What a host tells of its ranks in a watch."""
    seen = (each for each in profiles(case) if len(each.moments) >= LEAST_TICKS)
    return [RankPace(round(each.waiting, 2), each.is_throttled) for each in seen]


def are_uneven(ranks: list[RankPace]) -> bool:
    """Whether a look at all hosts may find a straggler."""
    is_throttled = len({each.is_throttled for each in ranks}) > 1
    return bool(ranks) and (is_throttled or max(lost_shares([each.waiting for each in ranks])) >= LEAST_LOST)


def add_pace(case: Case, diagnosis: Diagnosis, job_runs_on: bool) -> None:
    if diagnosis.verdict != "progressing" or (lag := lag_of(case)) is None:
        return
    who = name_ranks(each.rank.id for each in lag.slow)
    if is_a_chore(case, lag):
        at = "".join(f" ({os.path.basename(line.file)}:{line.line})" for line in lag.lines[:1])
        diagnosis.notes.append(f"The others waited {lag.lost:.0%} of the time for work that is left to {who}{at}.")
    elif may_show_a_straggler(case) and job_runs_on and (job := commands.target(case.snapshot, whole_job=True)):
        seconds = max(20, 10 * round(0.3 * lag.slow[0].seconds))
        told = "To be sure" if diagnosis.findings else f"{sentence(who)} seemed slower than the rest. To tell"
        diagnosis.next_steps.append(f"{told}, look for longer: hangdoc dump {job} --seconds {seconds}")
    if lag.is_shown:
        waiting = {each.rank.id: each.waiting for each in lag.peers}
        for summary in (each for each in diagnosis.ranks if each.rank.id in waiting):
            summary.doing = f"waiting for other ranks in {waiting[summary.rank.id]:.0%} of the samples"
