"""When a watch looks and what it says, on a made-up clock."""

import pytest

from tests.support.constructed import library, own
from tests.support.simulated import BARRIER, MINE, REDUCE, At, SimulatedJob, training

HOUR = 3600


def deadlock(rank):
    return At(BARRIER if rank == 1 else REDUCE, "last")


def rank_0_is_slow(spans, **how):
    def script(rank, now):
        for start, end in spans:
            if start <= now < end:
                return At(MINE, start, **how) if rank == 0 else At(BARRIER, start)
        return training(now)

    return script


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("at", [0, 100, 101.3, 102.6, 103.9, 111])
def test_deadlock_is_reported_within_5_seconds(size, at):
    job = SimulatedJob(lambda rank, now: training(now) if now < at else deadlock(rank), size)
    assert 2 <= job.watch_until(HOUR) - at <= 5


@pytest.mark.parametrize("step_seconds", [3, 6, 11, 25, 60])
@pytest.mark.parametrize("steps", [20, 21])
def test_deadlock_after_long_steps_is_reported_within_30_seconds(step_seconds, steps):
    at = steps * step_seconds
    job = SimulatedJob(lambda rank, now: training(now, step_seconds) if now < at else deadlock(rank))
    assert 2 <= job.watch_until(HOUR) - at <= 30


@pytest.mark.parametrize("works", [True, False])
def test_deadlock_straight_after_a_long_wait(works):
    slow = rank_0_is_slow([(10, 500)], works=works)
    job = SimulatedJob(lambda rank, now: slow(rank, now) if now < 500 else deadlock(rank))
    assert 2 <= job.watch_until(HOUR) - 500 <= 15


@pytest.mark.parametrize(("step_seconds", "most"), [(0.1, 0.3), (3, 0.3), (6, 0.5), (11, 0.5), (25, 0.6), (300, 0.6)])
def test_a_healthy_job_is_sampled_sparingly(step_seconds, most):
    """In whole samples a second."""
    job = SimulatedJob(lambda _, now: training(now, step_seconds), size=8)
    assert job.watch_until(600) is None
    at_first = job.samples_taken
    assert job.watch_until(1800) is None
    assert (job.samples_taken - at_first) / 1200 < most
    assert len(job.told) <= 2 and not job.pauses


def test_samples_do_not_pile_up():
    job = SimulatedJob(lambda rank, now: At(MINE, works=True) if rank == 0 else At(BARRIER))
    assert job.watch_until(1000) is None
    assert max(len(rank.samples) for rank in job.ranks) <= 4


def test_default_stall_time_is_ten_minutes_however_quick_the_steps():
    job = SimulatedJob(rank_0_is_slow([(100, HOUR)]))
    assert 600 <= job.watch_until(HOUR) - 100 <= 615
    (warning,) = job.told
    assert warning.startswith("waiting, no progress for 1") and "Rank 0 is blocked" in warning


def test_stall_time_grows_to_three_times_a_pause_that_ended():
    job = SimulatedJob(rank_0_is_slow([(100, 500), (1000, 2 * HOUR)]))
    assert 1170 <= job.watch_until(2 * HOUR) - 1000 <= 1230
    assert "moving again, after 6 min" in job.told[1]


def test_given_stall_time_does_not_grow():
    job = SimulatedJob(rank_0_is_slow([(100, 150), (200, HOUR)]), stall=60)
    assert 60 <= job.watch_until(HOUR) - 200 <= 75


def test_working_rank_is_named_once_and_never_hung():
    job = SimulatedJob(rank_0_is_slow([(100, 370)], works=True), stall=10)
    assert job.watch_until(460) is None
    assert len(job.told) == 2
    assert "Rank 0 is computing, while ranks 1-2 wait. (train.py:1, in main)" in job.told[0]
    assert "moving again, after 4 min" in job.told[1]


def test_stall_time_starts_when_the_work_stops():
    job = SimulatedJob(lambda rank, now: At(MINE, works=now < 900) if rank == 0 else At(BARRIER))
    assert 596 <= job.watch_until(HOUR) - 900 <= 615


def test_routine_pause_is_told_of_only_the_first_time():
    job = SimulatedJob(rank_0_is_slow([(start, start + 60) for start in range(100, HOUR, 600)], works=True))
    assert job.watch_until(HOUR) is None
    assert len(job.told) == 2


def test_suspension_counts_neither_as_rest_nor_as_a_pause():
    def script(rank, now):
        at = rank_0_is_slow([(100, 9 * HOUR)])(rank, now)
        at.state = "T" if 600 < now < HOUR else "S"
        return at

    job = SimulatedJob(script)
    assert 600 <= job.watch_until(9 * HOUR) - HOUR <= 650
    assert ["suspended" in message for message in job.told] == [False, True, True, False]


def test_time_in_which_hangdoc_was_suspended_does_not_count():
    job = SimulatedJob(rank_0_is_slow([(0, 9 * HOUR)]))
    assert job.watch_until(500) is None
    job.now += HOUR
    job.watch.start_afresh()
    assert 600 <= job.watch_until(9 * HOUR) - 500 - HOUR <= 615


def test_wait_for_another_host_is_hung_only_with_a_given_stall_time():
    assert SimulatedJob(lambda *_: At(BARRIER), out_of_sight=True).watch_until(HOUR / 2) is None
    assert SimulatedJob(lambda *_: At(BARRIER), out_of_sight=True, stall=60).watch_until(HOUR) < 65


def test_each_hang_is_reported_once():
    job = SimulatedJob(lambda rank, now: training(now) if 1000 < now < 1100 else deadlock(rank))
    assert job.watch_until(HOUR) < 15
    assert 1100 < job.watch_until(HOUR) < 1115
    assert job.watch_until(HOUR) is None
    assert ["moving again" in message for message in job.told] == [True]


def test_rank_is_paused_only_once_the_whole_job_looks_hung_and_only_once():
    backward = (library("torch/autograd/graph.py", "_engine_run_backward"), own("main", 7))
    job = SimulatedJob(lambda rank, now: training(now) if now < 100 else At(BARRIER if rank else backward, "last"))
    assert job.watch_until(500) is None
    (paused_at,) = job.pauses
    assert 106 <= paused_at <= 114
