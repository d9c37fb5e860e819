"""Logs that tell of more than one run, or of trouble that the job outlived."""

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from tests.support.pastes import FETCH, TOP, answer, call, py_spy, snapshot_of, traceback, watchdogs

LAUNCH = "W0203 {}:00.0 11 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment variable for each\n"
KILLED = "E0203 09:20:00.5 11 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 102) of binary: python\n"
DONE = "{'train_runtime': 400.1, 'epoch': 1.0}\n"
LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2031-02-03T18:00:07 DUE TO TIME LIMIT ***\n"
RAISES = traceback([("loop", "fit.py", 40), TOP], "ValueError: no such class", "[rank1]: ")
EXIT = "[rank0]:[W203 09:10:00.1 x.cpp:1] WARNING: destroy_process_group() was not called before program exit\n"
STORE = "[rank1]:[W203 socket.cpp:489] waitForInput: socket SocketImpl(fd=7, addr=[a]:1) timed out after 1800000ms\n"
LOADS = [("get", "queue.py", 3), ("_try_get_data", "torch/utils/data/dataloader.py", 8), TOP]


def run(minute):
    return LAUNCH.format(minute) + "".join(
        f"2031-02-03 {minute}:{n:02} step {n}/900 loss 2.{n}\n" for n in range(1, 31)
    )


CASES = {
    "restarted after a hang": (run("09:00") + watchdogs([0, 1, 3]) + run("10:05") + DONE, "finished"),
    "restarted after a kill": (run("09:00") + KILLED + run("09:25"), "progressing"),
    "two hangs": (run("09:00") + watchdogs([0, 1, 3]) + run("10:05") + watchdogs([0, 2, 3]), "hung", "unknown", ["1"]),
    "an earlier script's exit": (run("09:00") + EXIT + run("09:25") + watchdogs([0, 1, 3]), "hung", "unknown", ["2"]),
    "another host's log beneath": (
        run("09:00") + watchdogs([0, 1]) + run("09:00") + watchdogs([3]),
        "hung",
        "unknown",
        ["2"],
    ),
    "a rank raises and the job stays": (run("09:00") + RAISES + LIMIT, "hung", "rank-died", ["1"]),
    "one rank exits in mid-run": (
        run("09:00") + "Process 101 exits successfully.\n",
        "inconclusive",
        "uneven-steps",
        [],
    ),
    "a warning after the end": (
        run("09:00") + DONE + "The node 'n2' has failed to shutdown the rendezvous\n",
        "finished",
    ),
    "an abort without a traceback": (
        run("09:00") + "terminate called after throwing an instance of 'c10::Error'\n",
        "failed",
    ),
    "the store times out on a slow rank": (
        "Map: 92%|# | 92/100 [29:58<02:05, 41 examples/s]\n" + STORE,
        "failed",
        "busy-rank",
        [],
    ),
    "another host's rank failed first": (
        "  rank      : 4 (local_rank: 0)\n  exitcode  : 1 (pid: 41)\n" + watchdogs(range(4)),
        *("hung", "rank-died", ["4"]),
    ),
    "a rank failed by its timeout": (
        watchdogs([0, 1, 3]) + "  rank      : 3 (local_rank: 3)\n  exitcode  : 1 (pid: 41)\n",
        *("hung", "unknown", ["2"]),
    ),
    "a mismatch under ZeRO-3, cut short": (
        traceback(
            [*FETCH, ("forward", "fit.py", 9), TOP], "RuntimeError: Detected mismatch between collectives on ranks."
        ),
        *("failed", "zero3-divergent-module", []),
    ),
    "fr_trace": (
        "Not all ranks joining collective, sequence number: 7\nmissing ranks: {1, 3}\n",
        "hung",
        "unknown",
        ["1", "3"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_answer(name):
    text, *expected = CASES[name]
    assert list(answer(text)) == expected


def test_the_report_says_from_where_a_log_is_judged():
    notes = diagnose(snapshot_of(CASES["restarted after a kill"][0])).notes
    assert any("from line 33 on" in note for note in notes)


def test_one_dump_of_a_rank_in_its_loader_may_be_of_a_healthy_job():
    text = py_spy(LOADS, 0) + py_spy(call("all_reduce"), 1)
    firsts = [diagnose(snapshot_of(text + more)).findings[0] for more in ("", watchdogs([1]))]
    assert [(each.id, each.confidence) for each in firsts] == [
        ("dataloader-stall", "low"),
        ("dataloader-stall", "medium"),
    ]


@pytest.mark.parametrize(("day", "first"), [("Mon Feb  3", "device-fault"), ("Fri Jan  3", "unknown")])
def test_an_xid_counts_unless_it_is_from_long_before_the_last_step(day, first):
    dmesg = f"[{day} 09:00:40 2031] NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus.\n"
    assert answer(run("09:00") + watchdogs([0, 1, 3]), dmesg)[1] == first
