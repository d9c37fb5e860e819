"""Whether a rank is on its way out. That shows on its main thread, which need not be the one that works."""

from __future__ import annotations

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.frameworks.ray import STARTS_TRAINING, TRAINING_THREAD
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import OF_THE_GROUP, OF_THE_INTERPRETER, Role
from hangdoc.evidence.lifecycle import Life
from hangdoc.evidence.snapshot import Frame

IN_AN_EXIT_HANDLER = "an exit handler"
_RETURNED = "Ray Train's wait for the other workers"


def life_of(rank: RankState) -> Life:
    return rank.rank.life or Life()


def main_frames(case: Case, rank: RankState) -> list[Frame] | None:
    return next((case.snapshot.stacks[thread.stack] for thread in rank.threads if thread.main), None)


@once_per_case
def is_under_ray_train(case: Case) -> bool:
    return any(TRAINING_THREAD.match(frame.short_file) for rank in case.one_of_each_group for frame in rank.frames)


def has_returned(case: Case, rank: RankState) -> bool:
    """From the function that Ray Train runs once on each worker. Any other idle worker may get another call."""
    if rank.state != "idle" or rank.last is None or (case.snapshot.ray and case.snapshot.ray.of_the_driver):
        return False
    # While its thread lives, Ray's own code may be leading up to that function.
    frames = (frame for thread in rank.last.threads for frame in case.snapshot.stacks[thread.stack])
    if any(frame.function == STARTS_TRAINING or TRAINING_THREAD.match(frame.short_file) for frame in frames):
        return False
    return case.is_settled(rank) and not rank.busy and is_under_ray_train(case.whole)


def teardown_of(case: Case, rank: RankState) -> str | None:
    """What it is in: an operation of Role.TEARDOWN, or an exit handler."""
    frames = main_frames(case, rank)
    if frames is None:
        return None
    if has_returned(case, rank):
        return _RETURNED
    for known in map(frameworks.meaning, frames):
        if known and known.role is Role.TEARDOWN:
            return known.operation
    life = rank.rank.life
    if life and life.script_ended:
        return IN_AN_EXIT_HANDLER if frames else OF_THE_INTERPRETER
    return None


def has_left_its_groups(case: Case, rank: RankState) -> bool:
    """All of them, so that it will make no call that another rank waits for."""
    if has_returned(case, rank):
        return True
    of_all = any(own["group"].kind == "none" for own in rank.variables if "group" in own)
    return of_all and case.is_settled(rank) and teardown_of(case, rank) == OF_THE_GROUP
