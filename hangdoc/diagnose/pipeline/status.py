"""A job between verdicts, for the live table. Each rank is as of its own last sample."""

from __future__ import annotations

from hangdoc.diagnose.facts import describe, ray, timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Location, RankStatus, Status

_STEP_NAMES = ("global_step", "step")


def status_of(case: Case) -> Status:
    return Status(_word(case), [_rank(case, rank) for rank in case.ranks], timeouts.stall_seconds(case))


def _word(case: Case) -> str:
    """Never `hung`: that takes all ranks at one time."""
    if case.suspended:
        return "suspended"
    if ray.all_idle(case):
        return "idle"
    if case.waiting and not (case.all_wait and case.sees_everything):
        return "waiting"
    return "no progress" if case.quiet_seconds > 0 else "progressing"


def _rank(case: Case, rank: RankState) -> RankStatus:
    step = case.steps_of(rank)
    named = (variables[name].scalar for _, variables in rank.user_frames for name in _STEP_NAMES if name in variables)
    return RankStatus(
        rank.id,
        describe.doing(case.snapshot, rank),
        next((value for value in named if isinstance(value, int)), None) if step is None else step,
        Location.of_any(rank.own_frame or next(iter(rank.frames), None)),
        rank.last.time if rank.last else 0.0,
        rank.quiet_seconds,
    )
