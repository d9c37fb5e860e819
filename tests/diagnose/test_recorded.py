"""Snapshots recorded from the real jobs in fixtures/jobs/."""

import msgspec
import pytest

from hangdoc.diagnose.pipeline import diagnosis
from hangdoc.diagnose.signatures import SIGNATURES, zero3_divergent_module
from hangdoc.evidence.snapshot import MissingRanks, SourceFile
from tests.support.constructed import recorded, report_of
from tests.support.scenarios import DIVERGENT, ON_NCCL, RECORDED, check, check_on_nccl, lifecycle

each_scenario = pytest.mark.parametrize("scenario", RECORDED, ids=lambda scenario: scenario.name)
DIVERGENCES = {each.ID for each in SIGNATURES if each.TRAITS.tier.is_a_divergence} - {"transport-stall"}


@each_scenario
def test_right_answer(scenario):
    check(scenario, report_of(recorded(scenario.name)))


@pytest.mark.parametrize("scenario", [each for each in ON_NCCL if each.recorded], ids=lambda each: each.name)
def test_the_same_answer_under_nccls_timing(scenario):
    check_on_nccl(scenario, report_of(recorded(f"nccl/{scenario.name}")))


@each_scenario
def test_nothing_is_hung_while_one_rank_moves(scenario):
    snapshot = recorded(scenario.name)
    for number, sample in enumerate(snapshot.ranks[0].samples):
        sample.counters = {**sample.counters, "modules_entered": 1000 + number}
    report = report_of(snapshot)
    found = [(finding["id"], finding["confidence"]) for finding in report["findings"]]
    if scenario.finding in DIVERGENCES:
        assert (report["verdict"], found) == ("inconclusive", [("unknown", "low")])
    elif scenario.finding == lifecycle.TEARDOWN:
        assert (report["verdict"], found) == ("progressing", [])
    else:  # one rank's trouble stands, and rank 0 may be awaited as well
        assert report["verdict"] in ("waiting", "inconclusive") and found
        assert {id for id, confidence in found if (id, confidence) != ("unknown", "low")} <= {
            scenario.finding,
            lifecycle.BUSY,
        }


def test_without_zero3_state_both_sides_are_suspects_and_no_module_is_guessed():
    snapshot = recorded("speech")
    for rank in snapshot.ranks:
        rank.zero3 = []
    report = report_of(snapshot)
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["confidence"]) == ("hung", DIVERGENT, "medium")
    assert (finding["suspect_ranks"], finding["modules"], finding["location"]) == ([0, 1, 2], [], None)


def test_without_source_the_module_is_still_named():
    snapshot = recorded("speech")
    snapshot.sources = {}
    (finding,) = report_of(snapshot)["findings"]
    assert (finding["modules"][0], finding["values"], finding["fixes"][0]["edits"]) == ("trunk.ears", [], [])
    assert "The branch itself could not be told" in finding["evidence"][-1]


def test_paths_that_parted_in_sight_are_proof_whatever_is_out_of_sight():
    snapshot = recorded("speech")
    snapshot.world_size, snapshot.missing = 5, [MissingRanks([3, 4], "out-of-sight")]
    assert report_of(snapshot)["verdict"] == "hung"
    del snapshot.ranks[1]
    report = report_of(snapshot)
    assert (report["verdict"], report["findings"][0]["suspect_ranks"]) == ("waiting", [])


def test_generate_with_synced_gpus_is_not_blamed():
    snapshot = recorded("generate")
    for thread in snapshot.ranks[0].samples[-1].threads:
        for variables in thread.locals.values():
            if "synced_gpus" in variables:
                variables["synced_gpus"].scalar = True
    (finding,) = report_of(snapshot)["findings"]
    assert (finding["id"], finding["confidence"]) == ("collective-mismatch", "medium")


def test_inherited_method_is_not_taken_for_a_function_of_its_name():
    snapshot = recorded("lightning-logs")
    snapshot.sources["/job/harness.py"] = SourceFile({1: "def log(text):\n    os.write(1, text)"})
    assert report_of(snapshot)["findings"][0]["fixes"][0]["edits"]


def test_a_thousand_ranks_give_the_same_finding():
    snapshot = recorded("speech")
    usual, odd = snapshot.ranks[:2]
    snapshot.ranks = [msgspec.structs.replace(odd if n == 700 else usual, id=str(n), rank=n) for n in range(1000)]
    (finding,) = report_of(snapshot)["findings"]
    assert finding["summary"].endswith("which ranks 0-699,701-999 ran. Rank 700's batch has no audio.")
    assert [len(value["ranks"]) for value in finding["values"]] == [1, 999]


def test_signature_that_raises_costs_only_its_finding(monkeypatch):
    monkeypatch.setattr(zero3_divergent_module, "check", lambda case: 1 / 0)
    found = diagnosis.diagnose(recorded("speech"))
    assert (found.verdict, [finding.id for finding in found.findings]) == ("hung", ["collective-mismatch"])
    assert found.notes == [
        "The check for zero3-divergent-module failed (ZeroDivisionError). That is a fault in hangdoc."
    ]
