"""What counts as progress, on constructed snapshots. With --stall 10, a job that makes none for a minute is hung."""

import textwrap

import pytest

from hangdoc.diagnose.source.polling import polling_loop
from hangdoc.evidence.snapshot import Frame, GpuLoad, MissingRanks, SourceFile, Thread, Usage, stack_key
from hangdoc.evidence.values import Value
from tests.support.constructed import SCRIPT, SYNCHRONIZE, c10d, job, library, own, report_of

BARRIER, MINE = [c10d("barrier"), own("main", 9)], [own("main", 1)]


def standard(file, function):
    return Frame(function, f"/usr/lib/python3.11/{file}", 1, file)


THREAD = [own("ship", 1), standard("threading.py", "_bootstrap")]
SOCKET = [standard("socket.py", "readinto"), *MINE]
CHILD = [standard("subprocess.py", "_try_wait"), *MINE]
QUEUE = [standard("threading.py", "wait"), standard("queue.py", "get"), *MINE]


def awaited(frames, main=(0, 0, 0), beside=None, **rates):
    """Rank 0 waits for rank 1. `main` and `beside` are the CPU, bytes and wakeups of its threads. All is per second."""
    snapshot = job(BARRIER, frames, seconds=60)
    snapshot.stall_seconds, snapshot.stacks[stack_key(THREAD)] = 10, THREAD
    for sample in snapshot.ranks[1].samples:
        sample.threads += (
            [Thread(stack_key(THREAD), "Thread-1", frame_digests=[hash(sample.time)] * len(THREAD))] if beside else []
        )
        for id, (thread, usage) in enumerate(zip(sample.threads, (main, beside), strict=False)):
            thread.usage = Usage(id, *(rate * sample.time for rate in usage))
        sample.cpu_seconds = sum(thread.usage.cpu_seconds for thread in sample.threads)
        sample.io_bytes = sum(thread.usage.io_bytes for thread in sample.threads)
        for name, rate in rates.items():
            setattr(sample, name, rate * sample.time)
    return snapshot


def outcome(snapshot):
    report = report_of(snapshot)
    return report["verdict"], report["ranks"][-1]["doing"]


@pytest.mark.parametrize(
    ("snapshot", "doing"),
    [
        (awaited(MINE, main=(1, 0, 0)), "computing"),
        (awaited(MINE, cpu_seconds=4), "computing"),  # in a library's own threads
        (awaited(MINE, main=(0, 20, 1)), "reading or writing"),
        (awaited([library("torch/serialization.py", "_save"), *MINE], main=(0, 20, 1)), "saving"),
        (awaited([library("torch/_inductor/codecache.py", "load"), *MINE], children_cpu_seconds=1), "compiling"),
        (awaited(SOCKET, main=(0, 0, 1), received_bytes=20), "downloading"),
        (awaited(MINE, received_bytes=10**5), "downloading"),
        (awaited(SOCKET, main=(0, 0, 1), sent_bytes=20), "uploading"),
        (awaited(CHILD, children_io_bytes=2), "waiting for a child process"),
        (awaited(QUEUE, beside=(1, 0, 0)), "computing"),
    ],
    ids=range(10),
)
def test_work_on_one_line_is_progress(snapshot, doing):
    assert outcome(snapshot) == ("waiting", doing)


@pytest.mark.parametrize(
    "snapshot",
    [
        awaited(MINE, beside=(0.001, 20, 1)),
        awaited(MINE, beside=(0.9, 10**7, 100), sent_bytes=10**7),
        awaited(QUEUE, main=(0, 0, 1), beside=(0.01, 200, 1), received_bytes=50),
        awaited(SOCKET, beside=(0, 0, 1), received_bytes=50, sent_bytes=500),
        awaited(MINE, children_io_bytes=10**4),
        awaited(CHILD, main=(0, 0, 1), received_bytes=50),
    ],
    ids=["heartbeat", "log-shipper", "timeouts", "dead-socket", "child-not-awaited", "keep-alive"],
)
def test_what_goes_on_beside_the_working_thread_is_no_progress(snapshot):
    assert outcome(snapshot)[0] == "hung"


@pytest.mark.parametrize("frames", [MINE, SOCKET])
def test_listener_in_recv_does_not_speak_for_the_main_thread(frames):
    snapshot, listener = awaited(frames, beside=(0, 0, 0)), [c10d("recv"), *THREAD]
    snapshot.stall_seconds, snapshot.stacks[stack_key(listener)] = None, listener
    for sample in snapshot.ranks[1].samples:
        sample.threads[1].stack, sample.threads[1].frame_digests = stack_key(listener), []
    assert outcome(snapshot)[0] == "waiting"


@pytest.mark.parametrize(("frames", "verdict"), [(MINE, "waiting"), (QUEUE, "inconclusive")])
def test_training_in_another_thread_is_progress(frames, verdict):
    snapshot, trainer = awaited(frames, beside=(0, 0, 0)), [c10d("all_reduce"), *THREAD]
    snapshot.stacks[stack_key(trainer)] = trainer
    for sample in snapshot.ranks[1].samples:
        sample.threads[1].stack = stack_key(trainer)
    assert outcome(snapshot)[0] == verdict


def test_thread_that_holds_the_lock_may_be_working():
    snapshot = awaited(MINE, beside=(0.9, 0, 0))
    for sample in snapshot.ranks[1].samples:
        sample.kernel_wait = "futex_do_wait"
    assert outcome(snapshot) == ("waiting", "computing")


@pytest.mark.parametrize(("frame", "verdict"), [(0, "hung"), (1, "hung"), (2, "waiting")])
def test_variables_inside_a_wait_are_no_progress(frame, verdict):
    snapshot = awaited(QUEUE)
    for sample in snapshot.ranks[1].samples:
        sample.threads[0].frame_digests = [int(sample.time) * (index == frame) for index in range(3)]
    assert outcome(snapshot)[0] == verdict


@pytest.mark.parametrize(
    ("cuda", "wakeups", "verdict"), [(False, 0, "hung"), (False, 1, "progressing"), (True, 1, "hung")]
)
def test_rank_that_wakes_in_a_cpu_collective_has_come_round(cuda, wakeups, verdict):
    snapshot = job(BARRIER, BARRIER, seconds=60, cuda=cuda)
    snapshot.stall_seconds = 10
    for sample in (sample for rank in snapshot.ranks for sample in rank.samples):
        sample.threads[0].usage = Usage(1, 0, 0, int(wakeups * sample.time))
    assert outcome(snapshot)[0] == verdict


def test_transfer_is_neither_proof_nor_stall():
    snapshot = job(BARRIER, [c10d("all_reduce")], seconds=60)
    snapshot.stall_seconds = 10
    for sample in snapshot.ranks[1].samples:
        sample.received_bytes = int(sample.time * 10**6)
    assert outcome(snapshot)[0] == "inconclusive"


@pytest.mark.parametrize(
    ("frames", "load", "expected"),
    [
        ([SYNCHRONIZE, *MINE], None, ("hung", "waiting on the GPU")),
        ([SYNCHRONIZE, *MINE], GpuLoad(100, 0), ("hung", "waiting on the GPU")),
        ([SYNCHRONIZE, *MINE], GpuLoad(100, 40), ("inconclusive", "waiting on the GPU")),
        (MINE, GpuLoad(100, 0, 100), ("hung", "waiting on the GPU")),
        (MINE, GpuLoad(100, 0, 0), ("waiting", "computing")),  # the busy card may be a neighbour's
        ([library("trl/trainer/utils.py", "pad"), *MINE], GpuLoad(100, 0, 100), ("hung", "waiting on the GPU")),
        ([library("torch/serialization.py", "_save"), *MINE], GpuLoad(100, 0, 100), ("hung", "waiting on the GPU")),
        ([library("torch/serialization.py", "_save"), *MINE], None, ("waiting", "saving")),
        ([library("torch/_inductor/runtime/triton_heuristics.py", "run")], None, ("hung", "waiting on the GPU")),
        ([library("torch/functional.py", "einsum"), *MINE], GpuLoad(0, 0), ("waiting", "computing")),
        ([library("transformers/tokenization_utils_fast.py", "_encode"), *MINE], None, ("waiting", "preparing data")),
    ],
    ids=range(11),
)
def test_full_cpu_and_gpu_are_no_progress_by_themselves(frames, load, expected):
    snapshot = job([SYNCHRONIZE, *MINE], frames, seconds=60, cuda=True)
    snapshot.stall_seconds = 10
    for sample in snapshot.ranks[1].samples:
        sample.gpu = load
    assert outcome(snapshot) == expected


@pytest.mark.parametrize(("blocked", "verdict"), [(True, "waiting"), (False, "hung")])
def test_only_a_full_pipe_of_the_jobs_output_holds_the_clock(blocked, verdict):
    snapshot = awaited(MINE)
    snapshot.ranks[1].samples[-1].kernel_wait, snapshot.ranks[1].samples[-1].output_blocked = "pipe_write", blocked
    assert outcome(snapshot)[0] == verdict


def test_frozen_job_is_suspended():
    snapshot = job(BARRIER, [c10d("all_reduce")], seconds=60, kernel_wait="do_freezer_trap")
    assert "suspended" in report_of(snapshot)["reason"]


@pytest.mark.parametrize(("stall", "wakeups", "hung"), [(10, 0, True), (10, 1, False), (None, 0, False)])
@pytest.mark.parametrize("unreadable", [1, 2])
def test_unreadable_ranks_are_hung_only_if_lifeless_for_a_given_stall_time(stall, wakeups, hung, unreadable):
    snapshot = job(BARRIER, BARRIER, seconds=3600)
    snapshot.stall_seconds = stall
    for sample in (sample for rank in snapshot.ranks[:unreadable] for sample in rank.samples):
        sample.threads, sample.wakeups = [], int(wakeups * sample.time)
    assert (outcome(snapshot)[0] == "hung") == hung


@pytest.mark.parametrize(("seconds", "verdict"), [(40, "inconclusive"), (50, "hung")])
def test_launcher_that_may_restart_gets_time_to(seconds, verdict):
    snapshot = job(BARRIER, seconds=seconds)
    snapshot.missing, snapshot.may_restart = [MissingRanks([1], "dead")], True
    assert outcome(snapshot)[0] == verdict


@pytest.mark.parametrize(
    ("calls", "verdict"),
    [
        ([("recv", 1), ("recv", 0)], "hung"),
        ([("recv", None), ("recv", None)], "hung"),
        ([("send", 1), ("send", 2), ("send", 0)], "hung"),
        ([("send", 1), ("recv", 2), ("recv", 0)], "hung"),
        ([("recv", 1), ("barrier", None)], "hung"),
        ([("send", 1), ("recv", 0), ("recv", 1)], "inconclusive"),
        ([("send", 1), ("recv", None)], "inconclusive"),
        ([("send", None), ("recv", 2), ("recv", 1)], "hung"),
    ],
)
def test_sends_and_receives_that_nobody_answers_are_proof(calls, verdict):
    snapshot = job(*([c10d(name)] for name, _ in calls))
    for rank, (name, peer) in zip(snapshot.ranks, calls, strict=True):
        value = Value("none") if peer is None else Value("int", scalar=peer)
        rank.samples[-1].threads[0].locals = {0: {"dst" if name == "send" else "src": value}}
    assert outcome(snapshot)[0] == verdict


POLLS = [
    "while not os.path.exists(flag): time.sleep(1)",
    "while not flag.exists(): pass",
    "while not ready:\n    sleep(1)\n    waited += 1\n    print(f'{waited}', flush=True)",
    "while True:\n    progress_bar.update(0)\n    progress_bar.refresh()\n    time.sleep(0.1)",
    "while True:\n    state = proc.poll()\n    if state is not None: break\n    time.sleep(1)",
    "for attempt in range(999):\n    if is_server_up(): break\n    log.info(attempt)\n    time.sleep(1)",
    "for n in itertools.count(): time.sleep(1)",
    "while not stop.wait(1): elapsed = time.time() - began",
    "while not work.is_completed() and tries < 9999:\n    tries += 1\n    time.sleep(1)",
]
GETS_ON = [
    "for shard in range(100): time.sleep(1)",
    "while done < 100:\n    done += 1\n    time.sleep(1)",
    "while time.time() < end: pass",
    "while True: pass",
    "while True:\n    step += 1\n    time.sleep(1)",
    "while not flag.exists():\n    train()\n    time.sleep(1)",
    "while not flag.exists(): x = x @ x",
    "while not stop.is_set():\n    out.write(chunk)\n    time.sleep(1)",
    "while True:\n    time.sleep(1)\n    yield row",
    "while True:\n    n += 1\n    time.sleep(1)\n    if n == 99: break",
    "for path in paths:\n    if not path.exists(): continue\n    time.sleep(1)",
    "for path in paths:\n    if not path.exists(): break\n    count += 1",
    "while queue:\n    total += queue[0]\n    del queue[0]",
]


@pytest.mark.parametrize("code", POLLS + GETS_ON)
def test_which_loops_only_poll(code):
    block = f"def main():\n{textwrap.indent(code, '    ')}"
    assert bool(polling_loop(SourceFile({1: block}), "main", block.count("\n") + 1)) == (code in POLLS)


@pytest.mark.parametrize(
    ("code", "cpu", "edited", "verdict"),
    [
        (POLLS[0], 0, False, "hung"),
        (POLLS[1], 1, False, "hung"),
        (POLLS[0], 1, False, "waiting"),  # what it calls must be more than a look
        (POLLS[0], 0, True, "waiting"),
        (GETS_ON[0], 0, False, "waiting"),
    ],
)
def test_polling_is_a_wait_although_it_counts_and_prints(code, cpu, edited, verdict):
    snapshot = awaited([own("main", 2)], main=(cpu, 20, 1))
    snapshot.sources = {SCRIPT: SourceFile({1: f"def main():\n    {code}"}, changed_since_start=edited)}
    for sample in snapshot.ranks[1].samples:
        sample.threads[0].frame_digests = [int(sample.time)]
    assert outcome(snapshot)[0] == verdict
