"""What is concluded from logs and pasted stacks, and what is not."""

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.readers.collection import Collection
from tests.support.mock_channels import communicator, dump, entry, status
from tests.support.pastes import (
    BACKWARD,
    FETCH,
    TOP,
    answer,
    call,
    nccl_log,
    py_spy,
    snapshot_of,
    steps,
    traceback,
    watchdog,
    watchdogs,
    with_locals,
)

ZERO3 = '{"zero_optimization": {"stage": 3}}\n'
GATHERS = watchdogs([0, 1, 2], 400, "_ALLGATHER_BASE", (2000, 8000)) + watchdog(3, 400, "_ALLGATHER_BASE", (500, 2000))
BARRIERS = watchdogs([1, 2, 3], 400, "ALLREDUCE", (1, 1))
OOM = traceback(BACKWARD, "torch.OutOfMemoryError: CUDA out of memory.", "[rank2]: ")
LAUNCH = "torchrun --nproc-per-node 2 fit.py\n"
ROOT = "Using /cache as PyTorch extensions root...\n"
BUILD = ROOT + "Building extension module adam...\n"
TRACE = "Invalidate trace cache @ step 4: expected module 8, but got module 20\n"
HEARTBEAT = "[rank1]:[E203 x.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n"
EXIT = "[rank0]:[W203 x.cpp:1] WARNING: destroy_process_group() was not called before program exit\n"
PRINTS = "Rank {} is running collective: CollectiveFingerPrint(SequenceNumber=7, OpType=ALLREDUCE, TensorShape=[{}], x)"
MISMATCH = f"RuntimeError: Detected mismatch between collectives on ranks. {PRINTS}, but {PRINTS}"
RAS = """Job summary
#0-0 (ab12) MISMATCH
  Communicator ranks have different AllReduce operation counts
  3 ranks have launched up to operation 12
  Rank 2 has launched up to operation 11 -- GPU 2 managed by process 9 on node 10.0.0.1
"""
RAS_JSON = status(communicator([("10.0.0.1", pid, {"AllReduce": 5 - (pid == 8)}) for pid in (7, 8, 9)])).decode()
PS = "ann 700 99 1 5 5 ? Rl 10:00 9:01 python fit.py\nann 701 0 1 5 5 ? {} 10:00 9:01 python fit.py\n"
HEARD = (
    "[rank{}]:[E203 x.cpp:1] Received a dump signal due to a collective timeout from {} and will dump. "
    "Last enqueued NCCL work: 6, last completed NCCL work: 6.This may be\n"
)
IN_GROUP_3 = "[rank1]:[E203 x.cpp:1] [PG ID 3 PG GUID 3 Rank 1] Timeout at NCCL work: 400, last enqueued\n"
XID = "[Tue Mar  4 10:00:01 2025] NVRM: Xid (PCI:0000:3b:00): {}\n"
ECC = traceback(BACKWARD, "RuntimeError: CUDA error: uncorrectable ECC error encountered", "[rank2]: ")
TENSOR = "<Tensor at 0x7f01>"
EPILOGUE = [
    ("__reduce_and_partition_ipg_grads", "deepspeed/runtime/zero/stage3.py", 2),
    ("independent_gradient_partition_epilogue", "deepspeed/runtime/zero/stage3.py", 1),
    ("backward", "deepspeed/runtime/engine.py", 4),
    TOP,
]
LAUNCHER = [("_invoke_run", "torch/distributed/elastic/agent/server/api.py", 3), TOP]
USUAL, OTHER = ["AllReduce 64"] * 3, ["AllReduce 64", "Broadcast 64", "AllReduce 64"]
RAS_GROUPS = "Job summary\n    0   1   1   8   8   8   RUNNING  OK\n    1   2   1   4   4   8   RUNNING  MISMATCH\n"


def stacks(*each):
    return "".join(py_spy(frames, rank) for rank, frames in enumerate(each))


def gathering(line):
    return [*FETCH, ("forward", "net.py", line), TOP]


def at_steps(in_backward, in_barrier):
    barrier = with_locals(py_spy(call("barrier"), 1), 50, step=in_barrier)
    return with_locals(py_spy(BACKWARD, 0), 40, step=in_backward) + barrier


def receives(rank, source):
    return with_locals(py_spy(call("recv"), rank), 11, src=source)


CASES = {
    "sizes under ZeRO-3": (ZERO3 + GATHERS, "hung", "zero3-divergent-module", ["3"]),
    "stage in quotes": (ZERO3.replace("3", '"3"') + GATHERS, "hung", "zero3-divergent-module", ["3"]),
    "sizes under FSDP": ("distributed_type: FSDP\n" + GATHERS, "hung", "fsdp-divergent-module", ["3"]),
    "sizes alone": (GATHERS, "hung", "collective-mismatch", ["3"]),
    "other groups": (watchdog(0) + watchdog(5, operation="BROADCAST", member=1), "hung", "unknown", []),
    "silent rank": (watchdogs([0, 1, 3]), "hung", "unknown", ["2"]),
    "cut short": (watchdogs([3, 6]), "hung", "unknown", []),
    "everyone": (watchdogs(range(4)), "hung", "transport-stall", []),
    "first call": (watchdog(1, 1), "hung", "transport-stall", []),
    "save": ("Saving model to out\n" + watchdogs([1, 2, 3]), "hung", "rank-conditional-collective", ["0"]),
    "save long ago": ("Saving model to out\n" + steps(30) + watchdogs([1, 2, 3]), "hung", "unknown", ["0"]),
    "slow work": ("Map: 50%|# | 5/10 [09:50<09:50, 99s/it]\n" + BARRIERS, "hung", "busy-rank", ["0"]),
    "last batch": ("99%|#| 99/100 [01:00<00:01, 1it/s]\n" + watchdogs([0, 1, 3]), "hung", "uneven-steps", ["2"]),
    "left early": (EXIT + watchdogs([1, 2]), "hung", "uneven-steps", ["0"]),
    "exit after it": (watchdogs([1, 2]) + EXIT, "hung", "unknown", ["0"]),
    "in teardown": (stacks(call("destroy_process_group")), "inconclusive", "teardown-hang", ["0"]),
    "download": ("a.bin: 9%|#| 1.1G/9.9G [00:20<59:50, 9MB/s]\n" + BARRIERS, "hung", "busy-rank", ["0"]),
    "late to the first": (traceback(call("barrier"), "RuntimeError: Socket Timeout"), "hung", "busy-rank", []),
    "peer gone": (traceback(BACKWARD, "RuntimeError: Connection closed by peer"), "failed", "rank-died", []),
    "built by two": (BUILD + "Time to load adam op: 9.1 seconds\n" * 2, "inconclusive", "transport-stall", []),
    "outlived": (watchdogs([0, 1]) + steps(30), "inconclusive"),
    "crash": (steps(3) + OOM, "failed"),
    "crash waited for": (OOM + watchdogs([0, 1, 3]), "hung", "rank-died", ["2"]),
    "NCCL's own error": (traceback(call("barrier"), "torch.distributed.DistBackendError: NCCL error"), "failed"),
    "healthy": (steps(1) + TRACE + steps(1, 2) + TRACE, "progressing"),
    "left the order": (steps(3) + TRACE, "inconclusive", "zero3-divergent-module", []),
    "finished": (steps(3) + "{'train_runtime': 5}\n" + EXIT, "finished"),
    "no exit": (steps(3) + EXIT + HEARTBEAT, "failed", "teardown-hang", []),
    "heartbeat": (steps(3) + HEARTBEAT, "failed", "unknown", []),
    "barrier": (
        "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 9 ms",
        "hung",
        "unknown",
        ["1", "3"],
    ),
    "desync": (
        "[0, 1] joined but didn't finish collective #9\n[2] finished collective #8, but didn't join collective #9",
        *("hung", "unknown", ["2"]),
    ),
    "buckets": (traceback(BACKWARD, MISMATCH.format(1, 9000, 0, 4000)), "failed", "unused-parameters", ["0"]),
    "store": (
        "DistStoreError: Timed out after 9 seconds waiting for clients. 1/2 clients joined.",
        "failed",
        "rendezvous-incomplete",
        [],
    ),
    "network": (
        "a:1:2 [0] NCCL WARN socketStartConnect: Connect to 10.0.0.2 failed",
        "inconclusive",
        "transport-stall",
        [],
    ),
    "built": (LAUNCH + BUILD + "Loading extension module adam...\n", "inconclusive", "transport-stall", []),
    "built on one GPU": (BUILD + "Loading extension module adam...\n", "inconclusive"),
    "building": (LAUNCH + BUILD, "inconclusive", "compile-stall", []),
    "no build": (LAUNCH + ROOT, "inconclusive", "stale-lock", []),
    "RAS": (RAS, "inconclusive", "unknown", ["2"]),
    "RAS as JSON": (RAS_JSON, "inconclusive", "unknown", ["1"]),
    "one stack": (py_spy(call("all_reduce")), "inconclusive", "unknown", []),
    "modules": (stacks(gathering(5), gathering(9), gathering(5)), "inconclusive", "zero3-divergent-module", ["1"]),
    "saves alone": (
        stacks(call("barrier", "save_all"), BACKWARD, BACKWARD),
        "inconclusive",
        "rank-conditional-collective",
        ["0"],
    ),
    "ran out": (stacks(BACKWARD, call("barrier"), call("barrier")), "inconclusive", "uneven-steps", ["1", "2"]),
    "all send": (stacks(call("send"), call("send")), "inconclusive", "p2p-deadlock", ["0", "1"]),
    "socket": (stacks(BACKWARD, [("readinto", "socket.py", 3), TOP]), "waiting", "blocking-io", ["1"]),
    "pdb": (stacks(BACKWARD, [("interaction", "pdb.py", 3), TOP]), "waiting", "debugger-prompt", ["1"]),
    "state D": (PS.format("Dl"), "inconclusive", "blocking-io", ["pid 701"]),
    "state T": (stacks(BACKWARD) + PS.format("Tl"), "inconclusive", "rank-stopped", ["pid 701"]),
    "mutex": (
        "#0  0x01 in __lll_lock_wait () from libc.so.6\n#1  0x02 in f (a=1) at f.c:3",
        "inconclusive",
        "thread-deadlock",
        ["stack 1"],
    ),
    "same step": (at_steps(7, 7), "inconclusive", "unused-parameters", ["1"]),
    "a step behind": (at_steps(8, 7), "inconclusive", "uneven-steps", ["1"]),
    "step's hook": (stacks(BACKWARD, call("barrier", "on_step_end")), "inconclusive", "unused-parameters", ["1"]),
    "no tensor": (
        with_locals(py_spy(gathering(5), 0), 5, sound=TENSOR) + with_locals(py_spy(gathering(9), 1), 9, sound=None),
        *("inconclusive", "zero3-divergent-module", ["1"]),
    ),
    "most lag": (stacks(gathering(5), EPILOGUE, gathering(5)), "inconclusive", "zero3-divergent-module", ["0", "2"]),
    "detour": (
        stacks(call("all_reduce", line=45), call("barrier")),
        *("inconclusive", "rank-conditional-collective", ["0"]),
    ),
    "cycle": (receives(0, 1) + receives(1, 0) + receives(2, 0), "inconclusive", "p2p-deadlock", ["0", "1"]),
    "slow stage": (receives(0, 2) + py_spy([TOP], 1) + receives(2, 1), "waiting", "unknown", ["1"]),
    "late to join": (stacks(call("init_process_group"), [TOP]), "waiting", "unknown", ["1"]),
    "lock in the source": (
        py_spy(BACKWARD, 0) + traceback([TOP], "KeyboardInterrupt", "[rank1]: ").replace("go_on()", "with self.lock:"),
        *("waiting", "thread-deadlock", ["1"]),
    ),
    "heard of it": (watchdog(1) + HEARD.format(4, " rank 1"), "hung", "unknown", ["4"]),
    "told itself": (watchdog(1) + HEARD.format(4, "this local rank"), "hung", "unknown", []),
    "heard of another group": (watchdog(1) + IN_GROUP_3 + HEARD.format(4, " rank 1"), "hung", "unknown", []),
    "folded by Ray": (watchdogs([0, 1, 3]) + "x [repeated 4x across cluster]", "hung", "unknown", []),
    "absent, and others ahead": (
        watchdog(0) + watchdog(1, 402, "BROADCAST") + "[2] finished collective #8, but didn't join collective #9",
        *("hung", "unknown", ["2"]),
    ),
    "one fingerprint": (
        "RuntimeError: Rank 0 is running inconsistent collective: CollectiveFingerPrint(OpType=BROADCAST",
        *("failed", "collective-mismatch", []),
    ),
    "NCCL's sizes": (
        "a:1:2 [0] NCCL WARN NET/IB : req 0/1 collective mismatch error, local size 8 remote size 4",
        *("failed", "collective-mismatch", []),
    ),
    **{
        f"NCCL 2.29: {text}": (f"a:1:2 [0] NCCL WARN ncclOsSocket{text}", "inconclusive", "transport-stall", [])
        for text in (
            "PollConnect: connect to 10.0.0.2<4100> returned Connection refused, exceeded error retry count after 35",
            "PollConnect to 10.0.0.2<4100> failed with error Invalid argument",
            "StartConnect: connect to 10.0.0.2<4100> failed : Network is unreachable",
            "TryAccept: exceeded error retry count after 34 attempts, Network is down",
            "TryAccept: Accept failed: Too many open files",
            "ProgressOpt: Call to recv from 10.0.0.2<4100> failed : Connection timed out",
        )
    },
    "card off the bus": (BARRIERS + XID.format("79, GPU has fallen off the bus."), "hung", "device-fault", ["0"]),
    "dmesg alone": ("[ 91.5] NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", "inconclusive", "device-fault", []),
    "quoted fault": ("health check: GPU has fallen off the bus", "inconclusive", "device-fault", []),
    "ECC error": (ECC + watchdogs([0, 1, 3]), "hung", "device-fault", ["2"]),
    "ECC error and a peer's link": (
        ECC + ECC.replace("ECC", "NVLink").replace("k2", "k1"),
        "failed",
        "device-fault",
        ["2"],
    ),
    "link error": (watchdogs(range(4)) + XID.format("74, NVLink: fatal error"), "hung", "device-fault", []),
    "link error beside a mismatch": (ZERO3 + GATHERS + XID.format("74, x"), "hung", "zero3-divergent-module", ["3"]),
    "Xid of the code": (XID.format("31, pid=7, name=python, Ch 08"), "inconclusive"),
    "nonfatal link error": (XID.format("145, pid=7, name=python, RLW_RXPIPE Nonfatal XC0"), "inconclusive"),
    "Xid that was outlived": (XID.format("48, pid=7") + steps(8), "progressing"),
    "will retry": ("a:1:2 [0] NCCL WARN Call to connect returned Connection refused, retrying", "inconclusive"),
    "CUDA's error": (LAUNCH + "Process group watchdog thread terminated with exception: CUDA error: x", "failed"),
    "exit barrier": ("Error waiting on exit barrier\nRuntimeError: Socket Timeout", "failed", "busy-rank", []),
    "store gone": (
        "The node 'a' has failed to send a keep-alive heartbeat due to an error of type RendezvousConnectionError.",
        *("failed", "rank-died", []),
    ),
    "Ctrl-C in the launcher": (steps(3) + traceback(LAUNCHER, "KeyboardInterrupt"), "inconclusive"),
    "calls differ": (nccl_log(0, USUAL) + nccl_log(1, OTHER), "inconclusive", "collective-mismatch", ["0", "1"]),
    "calls differ in an excerpt": (
        "".join(nccl_log(at, each, [9, 10, 11], 4, False) for at, each in enumerate([USUAL, USUAL, OTHER])),
        *("inconclusive", "collective-mismatch", ["pid 72"]),
    ),
    "calls agree": (nccl_log(0, OTHER) + nccl_log(1, OTHER[:2]) + steps(3), "progressing"),
    "calls with no count": (
        nccl_log(0, OTHER, made=False) + nccl_log(1, OTHER[1:], made=False) + steps(3),
        "progressing",
    ),
    "calls of two groups": (
        "".join(nccl_log(at, each, [9, 10, 11], 2, False) for at, each in enumerate([USUAL, USUAL, OTHER])) + steps(3),
        "progressing",
    ),
    "RAS of a subgroup": (
        RAS.replace("Job summary\n#0", RAS_GROUPS + "#1"),
        *("inconclusive", "unknown", ["pid 9 on 10.0.0.1"]),
    ),
    "prose": ("My job hangs at step 3 and NCCL times out. Is it ZeRO-3?\n" + ZERO3, "inconclusive"),
}


@pytest.mark.parametrize("name", CASES)
def test_answer(name):
    text, *expected = CASES[name]
    assert list(answer(text)) == expected


@pytest.mark.parametrize("log", [ZERO3 + GATHERS, BARRIERS, BARRIERS + HEARD.format(0, "rank 1")])
def test_hccl_is_read_as_nccl_is(log):
    on_ascend = log.replace("NCCL", "HCCL")
    assert snapshot_of(on_ascend) == snapshot_of(log) and answer(on_ascend)[0] == "hung"


def test_remedy_that_is_in_place_is_not_advised():
    def titles(text):
        return " ".join(fix.title for fix in diagnose(snapshot_of(text, GATHERS)).findings[0].fixes)

    assert "leaf" in titles(ZERO3)
    assert "leaf" not in titles(ZERO3 + "set_z3_leaf_modules(net, [Block])")


def test_no_rank_is_silent_in_a_log_whose_timeouts_were_not_all_read():
    collection = Collection()
    collection.add_text("log", watchdogs([0, 1, 3]), skimmed=True, lost_trouble=True)
    assert diagnose(collection.snapshot()).findings[0].suspect_ids == []


def test_recorders_name_the_ranks_that_left_their_own_order_although_they_are_most():
    collection = Collection()
    for rank, last in enumerate(["all_reduce", "broadcast", "all_reduce"]):
        done = [
            entry(at, name, 9, done=True) for at, name in enumerate(["all_gather", "broadcast", "all_reduce"] * 3, 1)
        ]
        calls = [*done, entry(10, "all_gather", 9, done=True), entry(11, last, 9)]
        collection.add_recorder_dump(f"rank{rank}_try_1.pkl", dump(*calls))
    finding = diagnose(collection.snapshot()).findings[0]
    assert finding.suspect_ids == ["0", "2"] and "At call 11, ranks 0,2 left" in " ".join(finding.evidence)


def test_many_processes_without_ranks_fit_a_sentence():
    text = "".join(py_spy(call("barrier"), pid=pid) for pid in range(1, 21))
    assert "pid 3, and 17 more are" in diagnose(snapshot_of(text)).findings[0].summary


def test_frames_outweigh_settings():
    table = (
        " 90.00% 90.00% 1.0s 1.0s forward (moe.py)\n 0.00% 90.00% 0.0s 1.0s forward (torch/nn/parallel/distributed.py)"
    )
    found = diagnose(snapshot_of(table, ZERO3 + "ddp_timeout: 9000000"))
    assert [finding.id for finding in found.findings] == ["unknown"]
    assert "frames are of DDP" in found.notes[-2] and "ddp_timeout is 9000000 s" in found.notes[-1]
