"""A rank may give no stack, as when its host is overloaded. That must cost certainty, and never move the blame."""

import pytest

from tests.support.constructed import recorded, report_of


def without_the_stack_of(name, index):
    snapshot = recorded(name)
    rank = snapshot.ranks[index]
    rank.source, rank.problem = "proc", "reading it did not finish in time"
    rank.zero3, rank.replicas, rank.life, rank.history = [], [], None, None
    for sample in rank.samples:
        sample.threads, sample.counters = [], {}
    for process in rank.host_waits.processes if rank.host_waits else ():
        for thread in process.threads:
            thread.stack = None
    return snapshot


@pytest.mark.parametrize("name", ["speech", "head-fsdp2", "mismatch", "join-other-port", "rank-nap", "host-order"])
def test_no_other_rank_is_blamed_with_certainty(name):
    whole = report_of(recorded(name))
    right = whole["findings"][0]
    for index in range(len(whole["ranks"])):
        for finding in report_of(without_the_stack_of(name, index))["findings"]:
            is_right = finding["id"] == right["id"] and set(finding["suspect_ranks"]) <= set(right["suspect_ranks"])
            assert is_right or (finding["id"], finding["confidence"]) == ("unknown", "low")


def test_its_wait_on_a_socket_may_be_the_collective():
    (finding,) = report_of(recorded("host-report-zero3"))["findings"]
    unread = report_of(without_the_stack_of("host-report-zero3", finding["suspect_ranks"][0]))
    assert finding["id"] == "blocking-io" and [each["id"] for each in unread["findings"]] == ["unknown"]
