"""Which threads may still make the call that a rank waits for, on constructed snapshots."""

import textwrap

import pytest

from hangdoc.evidence.snapshot import Frame, Sibling, SourceFile, Thread, Usage, stack_key
from hangdoc.evidence.values import Value
from tests.support.constructed import SCRIPT, c10d, job, library, own, report_of

BOOTSTRAP = [Frame(name, "/usr/lib/python3.11/threading.py", 1, "threading.py") for name in ("run", "_bootstrap")]
WAIT = Frame("wait", "/usr/lib/python3.11/threading.py", 1, "threading.py")
OWN = [own("beside", 2), *BOOTSTRAP]
SECOND_GROUP = Value("object", "ProcessGroup", members=[0, 1], group="1")


def with_a_thread(frames, body="time.sleep(1)", group=SECOND_GROUP, seconds=2.0):
    """Rank 0 reduces over `group`. Rank 1 is in a barrier of the world, and has one more thread."""
    snapshot = job([c10d("all_reduce")], [c10d("barrier")], seconds=seconds)
    for rank, given in zip(snapshot.ranks, ({"group": group} if group else {}, {}), strict=True):
        rank.samples[-1].threads[0].locals = {0: {"async_op": Value("bool", scalar=False), **given}}
    helpers = "def note():\n    print(1)\ndef sync():\n    dist.all_reduce(total)"
    snapshot.sources = {SCRIPT: SourceFile({1: f"def beside():\n{textwrap.indent(body, '    ')}\n{helpers}"})}
    snapshot.stacks[stack_key(frames)] = frames
    for sample in snapshot.ranks[1].samples:
        sample.threads.append(Thread(stack_key(frames), "Thread-1"))
    return snapshot


@pytest.mark.parametrize(
    ("frames", "body", "verdict"),
    [
        (OWN, "time.sleep(30)\ndist.all_reduce(total, group=second)", "waiting"),
        (OWN, "time.sleep(30)\nsync()", "waiting"),
        (OWN, "task = tasks.get()\ntask()", "waiting"),
        (OWN, "time.sleep(30)\nself.engine.push_weights()", "waiting"),
        ([WAIT, WAIT, *BOOTSTRAP], "pass", "waiting"),
        ([WAIT, WAIT, *OWN], "ready.wait(30)\nsync()", "waiting"),
        ([WAIT, WAIT, *OWN], "while not stop.wait(1):\n    note()", "hung"),
        ([library("torch/distributed/checkpoint/filesystem.py", "_write_item"), *BOOTSTRAP], "pass", "waiting"),
        ([Frame("beside", "/job/unread.py", 2), *BOOTSTRAP], "pass", "waiting"),
        (OWN, "while not stop.wait(1):\n    log.info(os.getpid())\n    note()", "hung"),
        ([WAIT, WAIT, library("tqdm/_monitor.py", "run"), BOOTSTRAP[1]], "pass", "hung"),
        ([library("torch/utils/data/_utils/pin_memory.py", "do_one_step"), *BOOTSTRAP], "pass", "hung"),
    ],
    ids=[
        "call",
        "helper",
        "task",
        "method",
        "timer",
        "event",
        "beat-on-event",
        "async-save",
        "no-source",
        "heartbeat",
        "tqdm",
        "pin-memory",
    ],
)
def test_thread_that_may_make_the_call_leaves_no_proof(frames, body, verdict):
    report = report_of(with_a_thread(frames, body))
    assert report["verdict"] == verdict
    assert [(each["id"], each["confidence"]) for each in report["findings"]] == [("collective-mismatch", "medium")]


def test_no_thread_can_mend_calls_that_differ_in_one_group():
    assert report_of(with_a_thread(OWN, "sync()", group=None))["verdict"] == "hung"


@pytest.mark.parametrize(("cpu", "verdict"), [(0, "hung"), (1, "waiting")])
def test_stall_time_waits_for_such_a_thread_while_it_computes(cpu, verdict):
    snapshot = with_a_thread(OWN, "prepare()\nsync()", seconds=60)
    snapshot.stall_seconds = 10
    for sample in snapshot.ranks[1].samples:
        sample.threads[1].usage = Usage(2, cpu * sample.time)
    assert report_of(snapshot)["verdict"] == verdict


@pytest.mark.parametrize(("stall", "verdict"), [(None, "waiting"), (10, "hung")])
def test_call_to_outsiders_is_a_hang_only_by_a_given_stall_time(stall, verdict):
    snapshot = with_a_thread(OWN, group=Value("object", "ProcessGroupGloo", foreign=True), seconds=3600)
    snapshot.stall_seconds = stall
    report = report_of(snapshot)
    assert (report["verdict"], report["findings"][0]["suspect_ranks"]) == (verdict, [])


@pytest.mark.parametrize(
    ("frames", "sibling", "verdict"),
    [
        ([own("main", 1)], Sibling(7, 2, False), "waiting"),
        ([own("main", 1)], Sibling(7, 11, False), "hung"),
        ([own("main", 1)], Sibling(7, 2, True), "hung"),  # another job, and this rank polls for nothing
        ([c10d("barrier")], Sibling(7, 2, False), "hung"),  # no wait leads out of the job
    ],
)
def test_work_beside_the_job_counts_where_a_wait_may_lead_to_it(frames, sibling, verdict):
    snapshot = job([c10d("barrier")], frames, seconds=60)
    snapshot.stall_seconds, snapshot.siblings = 10, [sibling]
    assert report_of(snapshot)["verdict"] == verdict
