"""Inference engines and weight sync, on what was recorded of the real frameworks, and on GPU shapes made from that."""

import pytest

from hangdoc.diagnose.pipeline.ending import allowed_in
from hangdoc.evidence.snapshot import GpuLoad, Sibling, stack_key
from tests.frameworks import engines
from tests.support.constructed import SYNCHRONIZE, library, recorded, report_of

SPINNING = GpuLoad(100, 0, 100)


@pytest.mark.parametrize("name", engines.ANSWERS)
def test_recording(name):
    engines.check(name, report_of(recorded(f"rl-{name}")))


@pytest.mark.parametrize("name", engines.PASTES)
def test_paste(name):
    engines.check_paste(name, engines.PASTED / f"{name}.txt.xz")


def lasting(name, seconds):
    """As if its first sample had been taken so long ago."""
    snapshot = recorded(f"rl-{name}")
    for rank in snapshot.ranks:
        del rank.samples[:-3]
        rank.samples[0].time = rank.samples[-1].time - seconds
    return snapshot


def put_beneath(snapshot, rank, frames, keeps):
    """Other innermost frames, beneath the innermost one of that name. The rank then spins."""
    for sample in rank.samples:
        main = next(thread for thread in sample.threads if thread.main)
        own = snapshot.stacks[main.stack]
        cut = next(index for index, frame in enumerate(own) if frame.function == keeps)
        whole = [*frames, *own[cut:]]
        snapshot.stacks[key := stack_key(whole)] = whole
        main.stack, main.locals, main.frame_digests = key, {}, [0] * len(frames) + main.frame_digests[cut:]
        sample.state, sample.kernel_wait, sample.cpu_seconds, sample.calls = "R", "", sample.time, {}
    rank.process_groups = []


def on_a_gpu(rank, load):
    rank.uses_cuda = True
    for sample in rank.samples:
        sample.gpu = load


def first(snapshot):
    finding = report_of(snapshot)["findings"][0]
    return finding["id"], finding["confidence"], finding["suspect_ranks"]


@pytest.mark.parametrize("name", ["vllm-idle", "sglang-idle"])
@pytest.mark.parametrize("stall", [None, 1])
def test_idle_engine_is_healthy_for_ever(name, stall):
    snapshot = lasting(name, 10**6)
    snapshot.stall_seconds = stall
    report = report_of(snapshot)
    assert (report["verdict"], report["findings"], report["next_steps"]) == ("waiting", [], [])


@pytest.mark.parametrize("name", ["vllm-sleep", "sglang-sleep", "sglang-receiver", "trl-sync", "trl-generation"])
def test_report_comes_before_the_engines_limit(name):
    assert [report_of(lasting(name, seconds))["verdict"] for seconds in (260, 271)] == ["waiting", "hung"]


def test_engine_is_ended_by_its_limit_only_in_a_step():
    assert 30 < allowed_in(lasting("vllm-sleep", 271)) < 300 < allowed_in(lasting("sglang-receiver", 271))


def test_engine_that_waits_for_weights_is_hung_only_on_the_users_word_and_beside_a_still_trainer():
    snapshot = lasting("sglang-sender", 10**4)
    assert report_of(snapshot)["verdict"] == "waiting"
    snapshot.stall_seconds = 60
    assert report_of(snapshot)["verdict"] == "hung"
    snapshot.siblings = [Sibling(4121, 2.0, is_a_rank=True)]
    assert report_of(snapshot)["verdict"] == "waiting"


@pytest.mark.parametrize(
    ("frame", "verdict"),
    [
        (library("vllm/attention/layer.py", "forward"), "hung"),
        (library("triton/compiler/compiler.py", "compile"), "waiting"),
        (library("vllm/v1/worker/gpu_model_runner.py", "capture_model"), "waiting"),
        (library("vllm/model_executor/model_loader/default_loader.py", "load_weights"), "waiting"),
    ],
)
def test_whole_core_for_the_engines_limit_is_work_only_where_it_prepares(frame, verdict):
    snapshot = lasting("vllm-sleep", 280)
    put_beneath(snapshot, snapshot.ranks[1], [frame], "execute_model")
    for rank in snapshot.ranks:
        rank.samples[-1].engine.step_seconds = 280
    assert report_of(snapshot)["verdict"] == verdict


def test_worker_waits_on_its_gpu_once_nccls_call_has_returned():
    snapshot = recorded("rl-vllm-sleep")
    put_beneath(snapshot, snapshot.ranks[0], [SYNCHRONIZE], "execute_model")
    on_a_gpu(snapshot.ranks[0], SPINNING)
    on_a_gpu(snapshot.ranks[1], GpuLoad(0, 0))
    assert first(snapshot) == ("engine-stall", "high", [1])


def test_worker_that_has_run_on_to_its_queue_is_not_blamed():
    snapshot = recorded("rl-vllm-sleep")
    dequeue = library("vllm/distributed/device_communicators/shm_broadcast.py", "dequeue")
    put_beneath(snapshot, snapshot.ranks[1], [dequeue], "worker_busy_loop")
    for sample in snapshot.ranks[1].samples:
        sample.engine.in_hand, sample.engine.step = False, None
    assert first(snapshot) == ("engine-stall", "medium", [1])
    on_a_gpu(snapshot.ranks[1], SPINNING)
    assert first(snapshot) == ("unknown", "low", [0, 1])


@pytest.mark.parametrize("rests_in", ["packed_nccl_broadcast_producer", "sync_weights"])
def test_trainer_waits_on_its_gpu_once_its_send_has_returned(rests_in):
    snapshot = recorded("rl-trl-sync")
    put_beneath(snapshot, snapshot.ranks[0], [SYNCHRONIZE], rests_in)
    on_a_gpu(snapshot.ranks[0], SPINNING)
    assert first(snapshot) == ("engine-stall", "high", [])
