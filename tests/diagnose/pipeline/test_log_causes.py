"""Logs in which a victim, a wait or an error is easily taken for something else."""

from random import Random

import pytest

from hangdoc.diagnose import signatures
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.report import terminal
from tests.support.pastes import BACKWARD, C10D, TOP, call, py_spy, snapshot_of, steps, traceback, watchdog, watchdogs

LOADS = [("get", "queue.py", 3), ("_try_get_data", "torch/utils/data/dataloader.py", 8), TOP]
TAKES = [("get", "queue.py", 3), ("take", "fit.py", 20), TOP]
DESYNC = "[0] Timeout at collective: ALLREDUCE, #400\n - To our best knowledge, {}\n"
NOT_JOINED = DESYNC.format("\n [1] finished collective #399, but didn't join collective #400")
STATUS = "[rank{0}]:[E203 x.cpp:1] [PG ID {1} PG GUID {1} Rank {2}] Timeout at NCCL work: {3}, last enqueued\n"
HEARD = (
    "[rank{0}]:[E203 x.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank {0}] Received a dump signal due to a collective "
    "timeout from  rank 0 and will dump. Last enqueued NCCL work: {1}, last completed NCCL work: 399.This may be\n"
)
LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2031-02-03T{}:07 DUE TO TIME LIMIT ***\n"
ENDED = "2031-02-03 10:03:20 Training completed.\n"
NOTICE = (
    "(EngineCore pid=5) INFO 02-03 10:0{}:00 [shm_broadcast.py:1] "
    "No available shared memory broadcast block found in 60 seconds.\n"
)
COMPILES = "(Worker_TP0 pid=6) INFO 02-03 10:02:30 [backends.py:1] Compiling a graph takes 70 s\n"
RETRIES = "n1:5:6 [0] NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4100> with status=12 opcode=0 len=0\n"
BATON = "[aiter] waiting for baton release at /build/lock_rope\n"
MONITOR = "".join(f"2031-02-03 1{hour}:00:00 memory at {{}}\n" for hour in range(1, 5))
LAUNCHER = [("join", "torch/multiprocessing/spawn.py", 3), TOP]
NEW_GROUP = [("_new_process_group_helper", C10D, 2), *call("new_group")]
POLLS = [("acquire_read", "vllm/distributed/device_communicators/shm_broadcast.py", 5), TOP]
SAVER = f'Thread 9 (idle): "saver"\n    barrier ({C10D}:4)\n    save (fit.py:8)\n    _bootstrap (threading.py:9)\n'


def stamped(count=4, rank=None):
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}2031-02-03 10:0{at}:11 step {at + 1} loss 2.{at}5\n" for at in range(count))


def in_group(rank, group, member, sequence):
    return watchdog(rank, sequence, member=member) + STATUS.format(rank, group, member, sequence)


def died_in(header, prefix=""):
    return f"{prefix}{header}\n" + traceback([("fill", "fit.py", 12)], "ValueError: no", prefix)


# The text, the verdict, the first finding and its suspects, and what the report says and does not.
CASES = {
    "a victim that ran ahead": (watchdogs([0, 1, 3]) + "rank 1:\n" + py_spy(LOADS), "hung", "unknown", ["2"]),
    "the silent rank's stack": (watchdogs([0, 1, 3]) + "rank 2:\n" + py_spy(LOADS), "hung", "dataloader-stall", ["2"]),
    "a gap in one host's log": ("world_size=32\n" + watchdogs([8, 9, 11, 12, 13, 14, 15]), "hung", "unknown", ["10"]),
    "the last rank of a host": (watchdogs(range(7)), "hung", "unknown", ["7"]),
    "heard while it waited": (watchdog(0) + HEARD.format(1, 400) + HEARD.format(2, 399), "hung", "unknown", ["2"]),
    "issued and not started": (watchdogs([0, 1, 2]) + NOT_JOINED, "hung", "stuck-kernel", ["1"], "never started"),
    "never joined": (
        watchdog(0, 1) + DESYNC.format("ranks [3] are the lagging ranks that caused this timeout.").replace("400", "1"),
        *("hung", "unknown", ["3"], "", "P2P"),
    ),
    "all joined": (
        watchdog(0) + DESYNC.format("\n [0, 1, 2] joined but didn't finish collective #400"),
        *("hung", "transport-stall", [], "", "P2P"),
    ),
    "a network error": (steps(9) + RETRIES + watchdogs([1, 2]), "hung", "transport-stall", [], "InfiniBand", "P2P"),
    "one that was outlived": (RETRIES + steps(30) + watchdogs([0, 1, 3]), "hung", "unknown", ["2"]),
    "one that came of the timeout": (watchdogs([0, 1, 3]) + RETRIES, "hung", "unknown", ["2"]),
    "a card out of reach": (
        watchdogs([0, 1, 3]) + "Unable to determine the device handle for GPU2: 0000:3b:00.0: Unknown Error",
        *("hung", "device-fault", ["2"], "0000:3b:00", "out of batches"),
    ),
    "a bar of the start-up": (
        "100%|#| 50/50 [00:09<00:00, 5it/s]\n" + watchdogs([0, 1, 3], 1),
        *("hung", "unknown", ["2"], "", "uneven"),
    ),
    "a save at the start": ("Saving model to out\n" + watchdogs([1, 2, 3], 1), "hung", "busy-rank", ["0"]),
    "a gather after the end": (
        steps(3) + ENDED + watchdog(0, 400, "_ALLGATHER_BASE", (4000, 8000)),
        *("hung", "rank-conditional-collective", ["0"], "", "out of batches"),
    ),
    "an error of any name": (
        traceback(BACKWARD, "jit.CompileFailed: no", "[rank2]: ") + watchdogs([0, 1, 3]),
        *("hung", "rank-died", ["2"], "CompileFailed"),
    ),
    "a rank that was killed": ("rank : 5 (local_rank: 1)\n exitcode : -9 (pid: 7)", "failed", "rank-died", ["5"]),
    "a library's own timeout": (
        traceback([("dispatch", "deep_ep/buffer.py", 3), TOP], "RuntimeError: DeepEP error: CPU recv timeout"),
        *("hung", "unknown", [], "DeepEP", "no hang"),
    ),
    "FSDP's check": (
        traceback(BACKWARD, "RuntimeError: Forward order differs across ranks: rank 0 is all-gathering 1 parameters"),
        *("failed", "fsdp-divergent-module", [], "", "no hang"),
    ),
    "a later group's store": (
        "The client socket has timed out after 9s while trying to connect to (10.0.0.2, 41).\n" + watchdog(3),
        *("hung", "rendezvous-incomplete", []),
    ),
    "silent until the limit": (stamped() + LIMIT.format("13:41"), "hung", "unknown", [], "3.6 h"),
    "cut off at work": (stamped() + LIMIT.format("10:04"), "failed", None, None, "not hung"),
    "perhaps another time zone": (stamped() + LIMIT.format("12:04"), "inconclusive", None, None),
    "in a save at the limit": (
        stamped() + "2031-02-03 10:03:20 Saving model to out\n" + LIMIT.format("10:21"),
        *("inconclusive", None, None, "quiet work"),
    ),
    "there after the end": (stamped() + ENDED + LIMIT.format("13:41"), "hung", "teardown-hang", [], "time limit"),
    "Ctrl-C after the end": (ENDED + traceback(LAUNCHER, "KeyboardInterrupt"), "inconclusive", "teardown-hang", []),
    "the first to fall silent": (
        stamped(4, 1) + stamped(9, 0) + stamped(9, 2) + LIMIT.format("13:41"),
        *("hung", "unknown", ["1"], "5 min before"),
    ),
    "an engine that waits": (NOTICE.format(1) + NOTICE.format(2) + NOTICE.format(3), "waiting", "engine-stall", []),
    "one that compiles": (NOTICE.format(1) + NOTICE.format(2) + COMPILES, "inconclusive", None, None),
    "a lock that a log names": (BATON, "inconclusive", "stale-lock", [], "rm /build/lock_rope"),
    "one that was released": (BATON + COMPILES, "inconclusive", None, None),
    "only a monitor goes on": (stamped() + MONITOR.format(*[50] * 4), "hung", "unknown", []),
    "work that counts up": (stamped() + MONITOR.format(*range(4)), "progressing", None, None),
    "Ctrl-C at work": (
        stamped() + "2031-02-03 10:03:30 Received 2 death signal\n" + traceback(BACKWARD, "KeyboardInterrupt"),
        *("failed", None, None, "not hung"),
    ),
    "a rank that stops within a step": (
        "".join(stamped(4, rank) + f"[rank{rank}]: 2031-02-03 10:03:25 loaded\n" * (rank != 2) for rank in range(4))
        + LIMIT.format("13:41"),
        *("hung", "unknown", ["2"]),
    ),
    "ranks that never began to join": (
        "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/3\nInitializing distributed: GLOBAL_RANK: 2, MEMBER: 3/3",
        *("inconclusive", "rendezvous-incomplete", ["1"]),
    ),
    "the main process goes first": (
        py_spy([("barrier", C10D, 2), ("main_process_first", "fit.py", 3), ("__enter__", "contextlib.py", 4), TOP], 1),
        *("inconclusive", "busy-rank", ["0"]),
    ),
    "a bar drawn again after the end": (
        steps(3) + ENDED + steps(1, 4) + watchdog(0, 400, "_ALLGATHER_BASE", (4000, 8000)),
        *("hung", "rank-conditional-collective", ["0"]),
    ),
    "a worker between steps": (py_spy(POLLS, 0) + py_spy(call("all_gather"), 1), "waiting", "engine-stall", ["0"]),
    "a dead thread": (
        died_in("Exception in thread loader:", "[rank1]: ") + py_spy(BACKWARD, 0) + py_spy(TAKES, 1),
        *("waiting", "thread-deadlock", ["1"], "died of ValueError"),
    ),
    "a dead child": (
        died_in("Process Process-1:") + watchdog(0) + HEARD.format(1, 399),
        *("hung", "blocking-io", ["1"], "died of ValueError"),
    ),
    "a thread that nobody missed": (died_in("Exception in thread stats:") + steps(30), "progressing", None, None),
    "an iterator's queue": (
        py_spy(BACKWARD, 0) + py_spy([TAKES[0], ("__next__", "feed.py", 4), TOP], 1),
        *("waiting", "dataloader-stall", ["1"]),
    ),
    "two threads": (
        py_spy(BACKWARD, 0) + SAVER + py_spy(BACKWARD, 1),
        *("inconclusive", "collective-mismatch", ["0"], "second thread"),
    ),
    "groups in other orders": (
        in_group(0, 1, 0, 30) + in_group(1, 2, 1, 20),
        *("hung", "collective-mismatch", ["0", "1"], "different orders"),
    ),
    "groups that each have all members": (
        "".join(in_group(rank, 1 + rank // 2, rank % 2, 30) for rank in range(4)),
        *("hung", "unknown", [], "", "orders"),
    ),
    "a group's first call": (
        steps(9) + in_group(2, 5, 0, 1) + in_group(3, 5, 1, 1),
        *("hung", "rank-conditional-collective", ["2", "3"], "new_group", "P2P"),
    ),
    "new_group() on some ranks": (
        py_spy(NEW_GROUP, 0) + py_spy(NEW_GROUP, 1) + py_spy(call("barrier"), 2),
        *("inconclusive", "collective-mismatch", ["2"], "new_group"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_answer(name):
    text, verdict, id, suspects, says, lacks = [*CASES[name], "", ""][:6]
    found = diagnose(snapshot_of(text))
    first = (found.findings[0].id, found.findings[0].suspect_ids) if found.findings else (None, None)
    assert (found.verdict, *first) == (verdict, id, suspects)
    report = " ".join(terminal.render(found, verbose=True).split())
    assert says in report and not (lacks and lacks in report) and "fault in hangdoc" not in report


def test_shuffling_the_signatures_changes_nothing(monkeypatch):
    def reports():
        return [terminal.render(diagnose(snapshot_of(text))) for text, *_ in CASES.values()]

    expected, usual = reports(), signatures.FOR_FILES
    monkeypatch.setattr(signatures, "FOR_FILES", Random(0).sample(usual, len(usual)))
    assert reports() == expected


def test_a_ranks_oldest_call_counts_where_it_timed_out_in_several_groups():
    younger = watchdogs(range(2), 1, "ALLREDUCE", (1, 1))
    older = (in_group(0, 1, 0, 30) + in_group(1, 1, 1, 30)).replace("600020", "600900")
    assert "as call 30" in diagnose(snapshot_of(younger + older)).findings[0].summary


def test_the_stack_that_the_watchdog_logs_is_its_ranks():
    stack = f"#0 barrier from /env/site-packages/{C10D}:5\n#1 main from /job/fit.py:8\n#2 run from <frozen runpy>:9\n"
    heading = "[rank1]:[E203 x.cpp:1] Stack trace of the failed collective: \n"
    [group] = diagnose(snapshot_of(watchdog(1) + heading + stack)).groups
    assert (group.ids, len(group.frames)) == (["1"], 3)
