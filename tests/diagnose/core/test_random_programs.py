"""Verdict and culprit against a simulation. Each test is a run of seeds, and a failure names its own."""

from random import Random

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from tests.support.programs import FLAWS, program, simulate, snapshot_of

SEEDS = range(30)
each_evidence = pytest.mark.parametrize("evidence", ["gloo", "recorder", "status"])
each_deadlock = pytest.mark.parametrize("flaw", [flaw for flaw in FLAWS if flaw != "sleeps"])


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
        assert (found.verdict, [each.confidence for each in found.findings]) == ("inconclusive", ["low"]), seed


@each_evidence
def test_a_rank_that_sleeps_is_awaited_and_blamed(evidence):
    for seed in SEEDS:
        made, _, found = diagnosed(seed, "sleeps", evidence)
        told = [(each.id, each.suspect_ids) for each in found.findings]
        assert (found.verdict, told) == ("waiting", [("busy-rank", [str(made.culprit)])]), seed


@pytest.mark.parametrize("evidence", ["gloo", "recorder"])
@each_deadlock
def test_a_deadlock_is_proven_and_no_innocent_rank_is_blamed_alone(flaw, evidence):
    alone = 0
    for seed in SEEDS:
        made, done, found = diagnosed(seed, flaw, evidence)
        assert done != list(map(len, made.steps)) and found.verdict == "hung", seed
        (finding,) = found.findings
        is_alone = finding.suspect_ids == [str(made.culprit)]
        assert str(made.culprit) in finding.suspect_ids, seed
        assert finding.confidence == ("high" if is_alone else "medium"), seed
        alone += is_alone
    # In the other runs the calls do not tell which of two sides is right.
    assert alone == (23 if flaw in ("skips", "swaps") else 29)


@each_deadlock
def test_group_status_alone_is_never_sure_of_a_wrong_answer(flaw):
    proven = 0
    for seed in SEEDS:
        made, _, found = diagnosed(seed, flaw, "status")
        (finding,) = found.findings
        if found.verdict == "inconclusive":  # the status holds only each group's last call
            assert (finding.confidence, finding.suspect_ids) == ("low", []), seed
        else:
            assert (found.verdict, finding.confidence) == ("hung", "medium"), seed
            assert str(made.culprit) in finding.suspect_ids, seed
            proven += 1
    assert proven == {"skips": 17, "adds": 16, "resizes": 13, "rekinds": 13, "swaps": 4}[flaw]
