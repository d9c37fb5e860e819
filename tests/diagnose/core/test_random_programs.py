"""Verdict and culprit against a simulation. Each test is a run of seeds, and a failure names its own."""

from random import Random

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from tests.support.programs import FLAWS, program, simulate, snapshot_of

SEEDS = range(30)
each_evidence = pytest.mark.parametrize("evidence", ["gloo", "recorder", "status"])


def diagnosed(seed, flaw, evidence, most_calls=None):
    made = program(random := Random(seed), flaw)
    done = simulate(made, random, most_calls)
    found = diagnose(snapshot_of(made, done, evidence, random))
    assert not found.notes, seed
    return made, done, found


@each_evidence
def test_a_right_program_is_not_hung_wherever_it_stands(evidence):
    for seed in range(90):
        *_, found = diagnosed(seed, None, evidence, seed % 12)
        assert found.verdict != "hung" and all(each.confidence == "low" for each in found.findings), seed


@each_evidence
def test_a_rank_that_sleeps_is_awaited_and_blamed(evidence):
    for seed in SEEDS:
        made, _, found = diagnosed(seed, "sleeps", evidence)
        told = [(each.id, each.suspect_ids) for each in found.findings]
        assert (found.verdict, told) == ("waiting", [("busy-rank", [str(made.culprit)])]), seed


@pytest.mark.parametrize("evidence", ["gloo", "recorder"])
@pytest.mark.parametrize("flaw", [flaw for flaw in FLAWS if flaw != "sleeps"])
def test_a_deadlock_is_proven_and_no_innocent_rank_is_blamed_alone(flaw, evidence):
    alone = 0
    for seed in SEEDS:
        made, done, found = diagnosed(seed, flaw, evidence)
        is_stuck = done != list(map(len, made.steps))
        assert (found.verdict == "hung") == is_stuck, seed
        for finding in found.findings if is_stuck else ():
            assert str(made.culprit) in finding.suspect_ids, seed
            assert finding.confidence != "high" or finding.suspect_ids == [str(made.culprit)], seed
            alone += finding.suspect_ids == [str(made.culprit)]
    assert alone > len(SEEDS) / 2


@pytest.mark.parametrize("flaw", FLAWS)
def test_group_status_alone_is_never_sure_of_a_wrong_answer(flaw):
    for seed in SEEDS:
        made, done, found = diagnosed(seed, flaw, "status")
        assert found.verdict != "hung" or (flaw != "sleeps" and done != list(map(len, made.steps))), seed
        assert all(each.suspect_ids == [str(made.culprit)] for each in found.findings if each.confidence == "high"), (
            seed
        )
