import os
import pickle
import random
import time

import pytest

from hangdoc.evidence.outside import Timeout
from hangdoc.readers import Unreadable, flight_recorder, plain_pickle, ras, ras_text
from hangdoc.readers.timeouts import final_timeouts
from tests.support.mock_channels import communicator, dump, entry, here, status, text_status

WATCHDOG = (
    "[rank5]:[E101 ProcessGroupNCCL.cpp:632] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=12, OpType=_ALLGATHER_BASE, NumelIn=1, NumelOut=8, Timeout(ms)=600000) ran for 600010 ms"
)
GLOO = "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 5000ms for recv operation to complete"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_is_read_as_pickle_reads_it(protocol):
    shared = {"name": "é", "line": -70000}
    data = {"frames": [shared, shared], "one": [2**70], "none": None, "flags": [True, False, 0.5], "empty": {}}
    assert plain_pickle.load(pickle.dumps(data, protocol)) == data


@pytest.mark.parametrize("protocol", range(6))
def test_pickle_that_would_call_something_is_refused(protocol, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(Unreadable):
        plain_pickle.load(pickle.dumps({"entries": [MakesAFolder()]}, protocol))
    assert not (tmp_path / "made").exists()


def test_damaged_dump_is_read_or_refused():
    whole, chance, refused = dump(entry(1, "all_reduce", 5, frames=here())), random.Random(0), 0
    for length in range(len(whole)):
        with pytest.raises(Unreadable):
            flight_recorder.read(whole[:length], 0)
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        try:
            flight_recorder.read(bytes(damaged), 0)
        except Unreadable:
            refused += 1
    assert refused > 1000


def test_dump_keeps_open_collectives_and_no_name_of_the_jobs():
    entries = [entry(1, "broadcast", 9, done=True), entry(2, "send 0->1", 8), entry(2, "my_own_text", 7)]
    [record] = flight_recorder.read(dump(*entries, entry(3, "_all_gather_base", 6, size=32)), time.time())
    assert (record.last_sequence, record.has_transfers) == (3, True)
    assert [(call.sequence, call.operation, call.elements) for call in record.pending] == [
        (2, None, None),
        (3, "all_gather", 32),
    ]


def open_in(*entries, **more):
    return [
        [(call.sequence, call.operation, call.elements) for call in record.pending]
        for record in flight_recorder.read(dump(*entries, **more), time.time())
    ]


@pytest.mark.parametrize(
    ("closing", "found"), [("coalesced", (1, "broadcast", 4)), ("ALLGATHER_coalesced", (1, "all_gather", None))]
)
def test_the_parts_of_a_coalesced_call_are_open_only_while_its_closing_entry_is(closing, found):
    parts = [entry(1, "_broadcast_oop", 9), entry(1, "_broadcast_oop", 9, size=6)]
    assert open_in(*parts, entry(1, closing, 9, size=0)) == [[found]]
    assert open_in(*parts, entry(1, closing, 9, done=True)) == [[]]


def test_a_call_that_a_later_one_has_passed_is_open_on_gloo_alone():
    """On NCCL it was captured in a CUDA graph."""
    entries = [entry(1, "all_reduce", 9), entry(2, "broadcast", 8, done=True)]
    assert open_in(*entries) == [[]]
    on_gloo = [each | {"profiling_name": each["profiling_name"].replace("nccl", "gloo")} for each in entries]
    assert open_in(*on_gloo) == [[(1, "all_reduce", 4)]]


@pytest.mark.parametrize("number", [int, str], ids=["pickle", "json"])
def test_the_groups_status_closes_calls_and_stands_in_for_lost_entries(number):
    def status(issued, completed):
        return {"last_enqueued_collective": number(issued), "last_completed_collective": number(completed)}

    entries = [entry(sequence, "all_reduce", 9, group="5") | {"pg_id": 1} for sequence in (1, 2)]
    groups = {"pg_config": {"0": {}, "5": {}}, "pg_status": {"0": status(40, 40), "1": status(2, 1)}}
    assert open_in(*entries, **groups) == [[(2, "all_reduce", 4)]]
    records = flight_recorder.read(dump(*entries, **groups, comm_lib_version="2.27.5"), 0)
    assert [record.last_sequence for record in records] == [2, 40]
    transfer = entry(2, "send 0->1", 9, done=True, group="5") | {"pg_id": 1, "p2p_seq_id": 1}
    assert len(open_in(*entries, transfer, **groups)[0]) == 2  # the status may hold the transfer's number


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        (["step 1", WATCHDOG, "frame #0: c10::Error", ""], [Timeout("nccl", 600, 5, "all_gather", 12, (1, 8), 1)]),
        (["[rank0]: Traceback (most recent call last):", f"[rank0]: {GLOO}"], [Timeout("gloo", 5, 0)]),
        ([GLOO, "retrying"], []),
        ([GLOO, "\r  3%|#   | 3/100"], []),
        ([WATCHDOG, "[rank5]: step 2"], []),
        ([WATCHDOG, "[rank0]:[W101 socket.cpp:1] a new attempt warns"], []),
    ],
)
def test_only_timeouts_that_end_a_log_count(lines, found):
    assert final_timeouts("\n".join(lines)) == found


def test_ras_ranks_are_named_by_their_global_numbers():
    """The two hosts use the same PIDs, and a subgroup numbers its ranks from 0."""
    world = [(host, pid, {}) for host in ("10.0.0.1", "10.0.0.2") for pid in (7, 8)]
    answer = status(communicator(world[2:], "0xa"), communicator(world, "0xb"))
    assert list(ras.read(answer, {7: "2", 8: "3"}, 4)[0].launches) == ["2", "3"]
    assert list(ras.read(answer, {7: "0", 8: "1"}, 4)[0].launches) == ["2", "3"]


def test_ras_ranks_that_cannot_be_numbered_keep_their_pid():
    answer = status(communicator([("10.0.0.1", 7, {}), ("10.0.0.2", 9, {}), ("free text", 10, {})]))
    assert list(ras.read(answer, {7: "4"}, 8)[0].launches) == ["4", "pid 9 on 10.0.0.2", "pid 10 on another host"]


def test_the_missing_rank_of_nccl_2_28_is_read_without_its_comma():
    answer = status(communicator([("10.0.0.1", 7, {})], missing=[("10.0.0.2", 8)]))
    answer = answer.replace(b'"pid": 8, ', b'"pid": 8,\n          "nvml_dev": 1\n          ')
    assert b"nvml_dev" in answer and ras.read(answer, {7: "0"}, 2)[0].unresponsive == ["1"]


def test_ras_text_of_a_subgroup_names_a_rank_only_where_its_pid_is_surely_ours():
    answer = text_status([("10.0.0.1", pid, {"AllReduce": 5 - (pid == 9)}) for pid in (7, 8, 9)])
    local = {6: "0", 7: "1", 8: "2", 9: "3"}
    assert ras_text.read_live(answer, local, 4)[0].launches["3"] == {"all_reduce": 4}
    assert ras_text.read_live(answer, local, 8)[0].launches["pid 9 on 10.0.0.1"] == {"all_reduce": 4}
    with pytest.raises(Unreadable):
        ras_text.read_live(answer.partition(b"Warnings")[0], local, 4)


@pytest.mark.parametrize("answer", [b"", b"[]", b"\xff", b"{", status(communicator([("10.0.0.1", 99, {})]))])
def test_answer_that_is_garbled_or_another_jobs_is_refused(answer):
    with pytest.raises(Unreadable):
        ras.read(answer, {7: "0"}, 1)
