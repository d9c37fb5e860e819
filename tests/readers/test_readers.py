import os
import pickle
import random
import time

import pytest

from hangdoc.evidence.outside import Timeout
from hangdoc.readers import Unreadable, flight_recorder, plain_pickle, ras
from hangdoc.readers.timeouts import final_timeouts
from tests.support.mock_channels import communicator, dump, entry, here, status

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


@pytest.mark.parametrize("answer", [b"", b"[]", b"\xff", b"{", status(communicator([("10.0.0.1", 99, {})]))])
def test_answer_that_is_garbled_or_another_jobs_is_refused(answer):
    with pytest.raises(Unreadable):
        ras.read(answer, {7: "0"}, 1)
