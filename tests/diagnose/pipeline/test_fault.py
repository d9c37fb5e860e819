"""`fault` and `suspect_hosts`, on recorded jobs. test_hosts.py has those of silent hosts."""

import pytest

from hangdoc.supervise.cluster.saved_parts import merged
from tests.support.constructed import recorded, report_of
from tests.support.jobs import SNAPSHOTS
from tests.support.many import apart


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("speech", "code"),
        ("mismatch", "code"),
        ("host-order", "code"),
        ("rank-inspect", "code"),
        ("rank-stop-zero3", "unknown"),
        ("host-fetch", "unknown"),
        ("rank-pause", "machine"),
    ],
)
def test_fault(name, fault):
    assert report_of(recorded(name))["findings"][0]["fault"] == fault


def test_no_recorded_job_blames_a_machine_but_for_a_cut_link():
    reports = (report_of(recorded(path.relative_to(SNAPSHOTS).with_suffix(""))) for path in SNAPSHOTS.rglob("*.json"))
    findings = [finding for report in reports for finding in report["findings"]]
    assert {each["id"] for each in findings if each["fault"] == "machine"} == {"transport-stall"}
    assert not any(each["suspect_hosts"] for each in findings if each["fault"] != "machine")
    assert {each["fault"] for each in findings if each["confidence"] == "low"} == {"unknown"}


def test_only_the_host_beyond_a_cut_link_is_left_out():
    finding = report_of(merged(apart(recorded("rank-pause"))))["findings"][0]
    assert finding["suspect_hosts"] == [f"node{rank}" for rank in finding["suspect_ranks"]] != []
