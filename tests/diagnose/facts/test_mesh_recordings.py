"""Snapshots of real pipelines: Megatron-Core's, a healthy one, and some from which the layout is taken out."""

import pytest

from tests.frameworks.megatron import faults
from tests.support.constructed import recorded, report_of


def without_axes(name):
    """As if the job had made its groups by hand."""
    snapshot = recorded(name)
    for rank in snapshot.ranks:
        rank.mesh.axes = []
    return snapshot


def test_slow_stage_is_no_finding_even_past_the_stall_time():
    snapshot = recorded("stages-slow")
    snapshot.stall_seconds = 1
    report = report_of(snapshot)
    assert (report["verdict"], report["findings"]) == ("waiting", [])
    assert "the work is with ranks 2-3 (pp 1)" in report["reason"]


def test_slow_stage_of_an_unknown_layout_is_no_finding():
    report = report_of(without_axes("stages-slow"))
    assert (report["verdict"], report["findings"]) == ("waiting", [])


def test_ranks_with_a_group_to_themselves_are_offered_it_where_the_layout_is_unknown():
    (finding,) = report_of(without_axes("stages-world"))["findings"]
    first, second = finding["fixes"][:2]
    assert "the group of the ranks" in first["title"] and "does not know" in first["detail"] and not first["edits"]
    assert "on every rank" in second["title"]


def test_stages_of_an_unknown_layout_that_wait_in_a_circle_are_all_suspects():
    report = report_of(without_axes("engine-eval"))
    (finding,) = report["findings"]
    assert (report["verdict"], finding["confidence"], finding["suspect_ranks"]) == ("hung", "medium", [0, 1, 2, 3])


@pytest.mark.parametrize("flaw", faults.FAULTS)
def test_megatron_core(flaw):
    faults.check(flaw, report_of(recorded(f"megatron-{flaw}")))


def test_waits_are_followed_along_all_three_axes():
    (finding,) = report_of(recorded("megatron-sleep"))["findings"]
    assert {
        "rank 2 (pp 0, dp 1, tp 0) waits for rank 0, in all_reduce along dp",
        "rank 0 (pp 0, dp 0, tp 0) waits for rank 4, in a transfer along pp",
        "rank 4 (pp 1, dp 0, tp 0) waits for rank 5, in all_reduce along tp",
    } <= {f"{link['who']} {link['does']}" for link in finding["chain"]}


def test_a_position_in_the_mesh_is_not_taken_for_the_local_rank():
    """By its name `get_local_rank()` would put rank 1 in the last stage, and so in a branch that it never took."""
    snapshot = recorded("nccl/stages-short")
    for rank in snapshot.ranks:
        rank.process_groups = []
        for sample in rank.samples:
            sample.calls = {}
    assert [finding["confidence"] for finding in report_of(snapshot)["findings"]] == ["low"]
