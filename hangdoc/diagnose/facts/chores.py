"""The work that a job leaves to its first rank on purpose: logging, saving, evaluating."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.activity import put_at
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.lag import Lag
from hangdoc.diagnose.frameworks.names import LOGGERS
from hangdoc.diagnose.source.call_path import CallPath
from hangdoc.diagnose.source.rank_tests import first_rank_decorators
from hangdoc.evidence.snapshot import Frame


def is_a_chore(case: Case, lag: Lag) -> bool:
    """Whether the rest of the loss would be too small to name."""
    firsts = {0, *(ranks[0] for ranks in case.by_host.values() if ranks[1:] or len(lag.slow) > 1)}
    if not all(each.rank.rank.rank in firsts for each in lag.slow):
        return False
    slowest = lag.slow[0]
    stacks = {each.tick.stack: each.frames for each in slowest.moments if not each.waits}
    chores = {key for key, frames in stacks.items() if _reports(frames) or _is_for_the_first(case, lag, frames)}
    ours, theirs = (
        profile.share(each.tick.stack in chores for each in profile.moments) for profile in (slowest, lag.typical)
    )
    return ours - theirs >= lag.lost / 2


def _reports(frames: list[Frame]) -> bool:
    in_a_library = (frame for frame in frames if not frameworks.is_user_code(frame))
    return any(frameworks.package(frame) in LOGGERS for frame in in_a_library) or "saving" in frameworks.host_tasks(
        frames
    )


def _is_for_the_first(case: Case, lag: Lag, frames: list[Frame]) -> bool:
    """By the source alone. A rank that a variable or its data picks is not the first as such."""
    rank = replace(lag.slow[0].rank)
    known = {(frame.file, frame.function): variables for frame, variables in rank.user_frames}
    put_at(rank, frames, [known.get((frame.file, frame.function), {}) for frame in frames])
    for level in CallPath(rank, case.code).levels:
        said = (
            (case.rank_tests.outcome(guard.test, level, lag.typical.rank, lambda _: None), guard.runs_when)
            for guard in level.guards
            if case.rank_tests.asks_for_rank(guard.test, level)
        )
        if first_rank_decorators(level.scope) or any(outcome is (not runs) for outcome, runs in said):
            return True
    return False
