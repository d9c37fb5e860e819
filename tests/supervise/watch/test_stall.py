"""A stall beside the job's own collective timeout, on a made-up clock."""

import pytest

from tests.support.constructed import own
from tests.support.simulated import BARRIER, MINE, REDUCE, At, SimulatedJob, training

HOUR, BEGINS = 3600, 101.3
RAISING = (own("main", 20),)


def stuck(rank, now):
    return training(now) if now < BEGINS else At(MINE if rank == 0 else BARRIER, "last")


def until_its_timeout(timeout, works=False, rank_0_stays=False):
    """The waiters raise, move for two seconds and exit. Then their launcher ends rank 0."""

    def script(rank, now):
        late = now - BEGINS - timeout
        if rank == 0:
            return training(now) if now < BEGINS else At(MINE, "last", works) if late < 3 or rank_0_stays else None
        return stuck(rank, now) if late < 0 else At(RAISING, now) if late < 2 else None

    return script


@pytest.mark.parametrize("timeout", [40, 120, 600])
def test_report_comes_before_the_timeout_and_ends_nothing(timeout):
    job = SimulatedJob(stuck, timeout=timeout)
    assert timeout / 2 < job.watch_until(HOUR) - BEGINS < timeout - 5
    assert job.may_end is False


@pytest.mark.parametrize("timeout", [40, 900])
@pytest.mark.parametrize("waiters_die", [False, True])
def test_job_that_outlives_its_timeout_may_be_ended(timeout, waiters_die):
    job = SimulatedJob(until_its_timeout(timeout, rank_0_stays=True) if waiters_die else stuck, timeout=timeout)
    assert job.watch_until(9 * HOUR) - BEGINS < 615 and not job.may_end
    assert 30 < job.watch_until(9 * HOUR) - BEGINS - timeout < 75 and job.may_end
    assert len(job.watch.held.snapshot.ranks) == 3
    assert job.watch_until(job.now + 200) is None


def test_job_without_a_known_timeout_is_never_ended_by_time():
    job = SimulatedJob(stuck)
    assert job.watch_until(HOUR) and not job.may_end
    assert job.watch_until(HOUR / 2) is None


def test_job_that_recovers_within_its_timeout_is_not_ended():
    job = SimulatedJob(lambda rank, now: stuck(rank, now) if now < 900 else training(now), timeout=1000)
    assert job.watch_until(HOUR) and not job.may_end
    assert job.watch_until(1500) is None
    assert "moving again" in job.told[-1] and job.watch.held is None


@pytest.mark.parametrize("settings", [{"stall": 30}, {}])
def test_given_stall_time_or_a_proof_ends_the_job_at_once(settings):
    job = SimulatedJob(stuck if settings else lambda rank, _: At(REDUCE if rank else BARRIER), timeout=HOUR, **settings)
    assert job.watch_until(200) and job.may_end


@pytest.mark.parametrize("status", [None, 1])
@pytest.mark.parametrize(("timeout", "works"), [(14, False), (40, False), (40, True), (600, True)])
def test_death_by_timeout_is_a_hang_and_no_recovery(timeout, works, status):
    job = SimulatedJob(until_its_timeout(timeout, works), timeout=timeout)
    while job.watch_until(HOUR):
        assert not job.may_end
    diagnosis = job.watch.held.epitaph(job.now, status)
    assert (diagnosis.verdict, diagnosis.findings[0].suspect_ids) == ("hung", ["0"])
    assert not any("moving again" in message for message in job.told)


@pytest.mark.parametrize(
    ("works", "status", "verdict"),
    [(False, None, "inconclusive"), (False, 1, "failed"), (False, 0, None), (True, None, None), (True, 1, "failed")],
)
def test_end_in_a_stall_long_before_the_timeout_is_no_hang(works, status, verdict):
    job = SimulatedJob(until_its_timeout(60, works), timeout=600)
    assert job.watch_until(HOUR) is None
    diagnosis = job.watch.held.epitaph(job.now, status)
    assert (diagnosis and diagnosis.verdict) == verdict


def test_stall_is_forgotten_when_a_rank_goes_on_alone():
    def script(rank, now):
        return stuck(rank, now) if now < BEGINS + 60 else At(MINE, now) if rank == 0 else None

    job = SimulatedJob(script, timeout=600)
    assert job.watch_until(BEGINS + 90) is None and job.watch.held
    assert job.watch_until(BEGINS + 300) is None and not job.watch.held
