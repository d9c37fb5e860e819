"""What counts as a server's work. The GPU shapes are constructed, from the snapshot of a real job on the CPU."""

import textwrap

import pytest

from hangdoc.diagnose.facts.pauses import goes_on_for_ever, only_polls
from hangdoc.evidence.host import Companion, Sleeper
from hangdoc.evidence.snapshot import Snapshot, SourceFile, stack_key
from tests.frameworks.servers import answers
from tests.support.constructed import SCRIPT, library, own, recorded, report_of
from tests.support.servers import chain_of

SHARED_MEMORY = library("vllm/distributed/device_communicators/shm_broadcast.py", "acquire_read")
SCHEDULER = "sglang/srt/managers/scheduler.py"
SCHEDULES = library(SCHEDULER, "event_loop_overlap")
ATTENDS = library("vllm/attention/layer.py", "forward")
TAKES = """
    while True:
        try:
            request = inbox.recv(zmq.NOBLOCK)
        except zmq.Again:
            continue
        answer(request)
"""
ASKS = "while True:\n    if inbox.empty():\n        continue\n    answer(inbox.get())"


def at(code, line):
    return Snapshot([], sources={SCRIPT: SourceFile({1: textwrap.dedent(code).strip()})}), [own("<module>", line)]


@pytest.mark.parametrize(
    ("loop", "is_endless"),
    [
        ("while True", True),
        ("while not stop.is_set()", True),
        ("while state != STOPPED", True),
        ("for beat in range(10**9)", True),
        ("for beat in itertools.count()", True),
        ("for token in range(limit)", False),
        ("while len(tokens) < limit", False),
        ("while not finished", False),
        ("while pending", False),
    ],
)
def test_heartbeat_is_told_from_a_loop_that_will_end(loop, is_endless):
    assert goes_on_for_ever(*at(f"{loop}:\n    finished = step(pending.pop())\n    time.sleep(1)", 3)) == is_endless


@pytest.mark.parametrize(
    ("code", "idle"), [(TAKES, [1, 2, 3, 4, 5]), (ASKS, [1, 2, 3]), ("while True:\n    step()", [])]
)
def test_loop_that_looks_for_requests_is_idle_on_those_lines_alone(code, idle):
    lines = range(1, len(code.strip().splitlines()) + 1)
    assert [line for line in lines if only_polls(*at(code, line))] == idle


def past_the_stall_time(frames, **gpu):
    """The stuck server, with a child that uses a whole core in these frames."""
    snapshot = recorded("server-stuck")
    snapshot.stall_seconds = 1
    snapshot.stacks[key := stack_key(frames)] = frames
    for sample in snapshot.ranks[1].samples:
        for server in sample.companions[:1]:
            sample.companions.append(Companion(7, server.pid, sample.time, runs=True, waiters=server.waiters, **gpu))
            sample.sleepers.append(Sleeper(7, key, [0] * len(frames), 1, cpu_seconds=sample.time, runs=True))
    return report_of(snapshot)


@pytest.mark.parametrize(
    ("frames", "gpu", "verdict"),
    [
        ([SHARED_MEMORY], {}, "hung"),
        ([SHARED_MEMORY], {"gpu_memory_percent": 40}, "waiting"),
        ([library(SCHEDULER, "recv_requests"), SCHEDULES], {}, "hung"),
        ([library(SCHEDULER, "run_batch"), SCHEDULES], {}, "waiting"),
        ([ATTENDS], {}, "waiting"),
        ([ATTENDS], {"gpu_kernel_percent": 100}, "hung"),
        ([ATTENDS], {"gpu_kernel_percent": 100, "gpu_memory_percent": 40}, "waiting"),
    ],
)
def test_engine_that_spins_is_not_at_work(frames, gpu, verdict):
    assert past_the_stall_time(frames, **gpu)["verdict"] == verdict


def test_slow_server_holds_off_the_stall_time_only_while_it_gets_on():
    snapshot = recorded("server-slow")
    snapshot.stall_seconds = 1
    assert report_of(snapshot)["verdict"] == "waiting"
    for sample in snapshot.ranks[1].samples:
        for sleeper in sample.sleepers:
            sleeper.frame_digests = (
                [0] * len(sleeper.frame_digests) if sleeper.has_the_request else sleeper.frame_digests
            )
    report = report_of(snapshot)
    assert report["verdict"] == "hung" and chain_of(report).endswith("(reward_server.py) sleeps")


@pytest.mark.parametrize("trouble", answers.TROUBLES)
@pytest.mark.parametrize("kind", answers.RECORDED)
def test_recording_of_a_real_web_framework(kind, trouble):
    answers.check(kind, trouble, report_of(recorded(f"server-{kind}-{trouble}")))
