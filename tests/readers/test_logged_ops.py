import pytest

from hangdoc.evidence.files import LogFile
from hangdoc.readers import logged_ops
from hangdoc.readers.cleanup import Squeezed, clean

WORLD = "[PG ID 0 PG GUID 0(default_pg) Rank {}] "
TENSOR = "[PG ID 4 PG GUID 17(TENSOR_MODEL_PARALLEL_GROUP) Rank {}] "
FAILED = (
    " failure detected by watchdog at work sequence id: 9 PG status: last enqueued work: 12, last completed work: 8"
)
HEARD = (
    "Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the debug info. "
    "Last enqueued NCCL work: {}, last completed NCCL work: {}.This is most likely caused by"
)
REPORT = """
\t - [{}] Timeout at collective: ALLREDUCE, #9
\t - To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:
\t     [2] finished collective #7, but didn't join collective #8 (count from 1)
\t - Snapshot of ranks' latest states:
\t   #7 finished ranks:
\t     [2] finished BROADCAST
\t   #9 started ranks:
\t     [3] started _ALLGATHER_BASE
\t     [0, 1] started ALLREDUCE
"""


def timeout(member, operation="ALLREDUCE", elements=4, backend="NCCL"):
    return (
        f"[Rank {member}] Watchdog caught collective operation timeout: Work{backend}(SeqNum=9, OpType={operation}, "
        f"NumelIn={elements}, NumelOut={elements}, Timeout(ms)=600000) ran for 600010 milliseconds before timing out."
    )


def by(rank, text):
    return f"[rank{rank}]:[E102 03:04:05.000000001 ProcessGroupNCCL.cpp:1] {text}"


def read(*lines, rank=None):
    transcript = LogFile("log")
    logged_ops.read(Squeezed(clean("\n".join(lines))), rank, transcript)
    return transcript


def counts(transcript):
    return {each.id: (each.issued, each.started, each.completed) for each in transcript.statuses}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (timeout(1), ("1", "all_reduce", 9, 4, 600)),
        (timeout(1, backend="HCCL"), ("1", "all_reduce", 9, 4, 600)),
        (timeout(1, "RECV"), ("1", "recv", 9, None, 600)),
        (timeout(1, "COALESCED", 2**64 - 1), ("1", None, 9, None, 600)),
        (
            "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(OpType=BROADCAST, Timeout(ms)=5000)",
            ("1", "broadcast", None, None, 5),
        ),
        (
            "[Rank 1] Caught collective operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE, TensorShape=[2, 4], "
            "Timeout(ms)=5000) ran for",
            ("1", "all_reduce", 3, None, 5),
        ),
        (
            "[Rank 1] Work WorkNCCL(SeqNum=3, OpType=SEND, NumelIn=1, NumelOut=1, Timeout(ms)=5000) timed out",
            ("1", "send", 3, None, 5),
        ),
        ("[E102 WorkNCCL.cpp:1] [TC][rank=1][name=0] Operation timed out after 5000 ms", ("1", None, None, None, 5)),
        ("[rank1]:[E102 ProcessGroupXCCL.cpp:1] Work timed out after 5000 milliseconds.", ("1", None, None, None, 5)),
    ],
)
def test_timeouts_of_each_version_and_backend(line, expected):
    [call] = read(line).ops
    assert (call.id, call.operation, call.sequence, call.elements, call.seconds) == expected
    assert call.is_batch == ("COALESCED" in line)


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("[Rank 1] ", ("", False, "")),
        ("[PG 0 Rank 1] ", ("", True, "")),
        ("[PG 3 Rank 1] ", ("3", False, "")),
        ("[PG 3 (mesh_dp) Rank 1] ", ("3", False, "mesh_dp")),
        ("[PG ID 2 PG GUID 3 Rank 1] ", ("3", False, "")),
        ("[PG ID 0 PG GUID 3(undefined) Rank 1] ", ("3", False, "")),
        ("[PG ID 2 PG GUID 3(Bob's own, 2) Rank 1] ", ("3", False, "")),
        (f"[PG ID 2 PG GUID {'5e' * 20} Rank 1] ", ("5e" * 20, False, "")),
        (WORLD.format(1), ("", True, "")),
        (TENSOR.format(1), ("17", False, "TENSOR_MODEL_PARALLEL_GROUP")),
    ],
)
def test_the_group_is_that_of_the_status_line(prefix, expected):
    transcript = read(by(1, timeout(1)), by(1, prefix + FAILED))
    [call], [status] = transcript.ops, transcript.statuses
    assert (call.group, call.is_world, call.purpose, call.operation) == (*expected, "all_reduce")
    assert (status.group, status.issued, status.completed) == (expected[0], 12, 8)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Timeout at NCCL work: 9, last enqueued NCCL work: 12, last completed NCCL work: 8.", (12, None, 8)),
        ("Timeout at NCCL work: 1, last enqueued NCCL work: 1, last completed NCCL work: 76280750235.", (1, None, 0)),
        (
            "Exception (either an error or timeout) detected by watchdog at work: 1, last enqueued NCCL work: 1, "
            "last completed NCCL work: -1.",
            (1, None, 0),
        ),
        (FAILED + "\n45%|####", (12, None, 8)),
        (FAILED.replace(", last c", ", last started work: 9, last c"), (12, 9, 8)),
        (FAILED.replace(", last c", ", last started work: -1, last c"), (12, None, 8)),
        (HEARD.format(8, 8), (8, None, 8)),
        (HEARD.format(2**64 - 1, 2**64 - 1), (0, None, 0)),
        (
            "Received a global dump signal from rank 0, and will start to dump the debug info. "
            "Last enqueued HCCL work: 8, last completed HCCL work: 7.",
            (8, None, 7),
        ),
    ],
)
def test_counts_in_each_wording(line, expected):
    transcript = read(by(1, WORLD.format(1) + line))
    assert counts(transcript) == {"1": expected}
    assert bool(transcript.ops) != line.startswith("Received")


def test_a_transfers_numbers_are_no_status():
    assert read(by(1, timeout(1, "SEND")), by(1, WORLD.format(1) + FAILED)).statuses == []


def test_a_rank_has_a_status_in_each_group():
    transcript = read(by(5, timeout(1)), by(5, TENSOR.format(1) + FAILED), by(5, WORLD.format(5) + HEARD.format(3, 3)))
    assert [(each.id, each.group, each.issued) for each in transcript.statuses] == [("5", "?17", 12), ("5", "", 3)]


def test_a_group_that_one_member_shows_to_be_a_part_is_so_for_all():
    transcript = read(by(0, TENSOR.format(0) + FAILED), by(8, TENSOR.format(1) + FAILED))
    assert {each.group for each in transcript.ops + transcript.statuses} == {"?17"}


def test_the_exception_that_quotes_a_timeout_is_no_other_ranks():
    quoted = "  what():  " + TENSOR.format(1) + "Process group watchdog thread terminated with exception: " + timeout(1)
    [call] = read(by(5, timeout(1)), quoted).ops
    assert (call.id, call.member, call.is_stated) == ("5", 1, True)


def test_a_files_name_gives_the_rank_unless_several_write_to_it():
    assert [(each.id, each.group, each.is_stated) for each in read(timeout(1), rank=5).ops] == [("5", "?", True)]
    assert [(each.id, each.is_stated) for each in read(timeout(1), timeout(2), rank=5).ops] == [
        ("1", False),
        ("2", False),
    ]


@pytest.mark.parametrize(("frame", "operation"), [("all_gather_into_tensor", "all_gather"), ("wrapper", None)])
def test_gloos_timeout_is_of_the_call_in_its_traceback(frame, operation):
    [call] = read(
        f'[rank1]:   File "/lib/torch/distributed/distributed_c10d.py", line 9, in {frame}',
        '[rank0]:   File "/lib/torch/distributed/distributed_c10d.py", line 9, in barrier',
        "[rank1]:     work.wait()",
        "[rank1]: RuntimeError: [unbound_buffer.cc:78] Timed out waiting 5000ms for recv operation to complete",
    ).ops
    assert (call.id, call.operation) == ("1", operation)


@pytest.mark.parametrize("tab", ["\t", "    ", ""])
@pytest.mark.parametrize("heading", [by(1, WORLD.format(1)), by(1, "Rank 1"), timeout(1)])
def test_desync_report_is_read_whole(heading, tab):
    transcript = read(by(1, timeout(1)), heading + REPORT.format(1).replace("\t", tab))
    assert {each.id: (each.started, each.completed, each.operation) for each in transcript.statuses} == {
        "0": (9, 8, "all_reduce"),
        "1": (9, 8, "all_reduce"),
        "2": (7, 7, "broadcast"),
        "3": (9, 8, "all_gather"),
    }
    assert [each.id for each in transcript.ops] == ["1"]


def test_desync_report_names_only_the_absent_where_there_are_any():
    transcript = read(
        "\t - [0] Timeout at collective: BROADCAST, #1",
        "\t - To our best knowledge, ranks [2, 3] are the lagging ranks that caused this timeout. They never joined",
    )
    assert counts(transcript) == {"0": (None, 1, 0), "2": (None, 0, 0), "3": (None, 0, 0)}
    assert [(each.id, each.operation, each.sequence) for each in transcript.ops] == [("0", "broadcast", 1)]


def test_desync_summary_alone():
    text = "[0, 1] joined but didn't finish collective #9\n[2] finished collective #9, but didn't join collective #10"
    assert counts(read(text)) == {"0": (None, 9, 8), "1": (None, 9, 8), "2": (None, 9, 9)}


def test_desync_report_of_a_part_gives_ranks_of_the_job_only_where_they_are_known():
    transcript = read(
        *(by(4, TENSOR.format(0) + FAILED), by(5, timeout(1))),
        *(by(5, "Rank 1") + REPORT.format(1), by(5, TENSOR.format(1) + FAILED)),
    )
    assert counts(transcript) == {
        "4": (12, 9, 8),
        "5": (12, 9, 8),
        "member 2 of group 17": (None, 7, 7),
        "member 3 of group 17": (None, 9, 8),
    }
    assert {each.group for each in transcript.statuses} == {"?17"}
