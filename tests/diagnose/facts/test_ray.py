"""Snapshots recorded from the real Ray by tests/frameworks/, and constructed ones for what did not run there."""

import pytest
from msgspec.structs import replace

from hangdoc.evidence.ray import RayGroup, RayView, runs_a_task
from hangdoc.evidence.snapshot import Frame, MissingRanks
from hangdoc.evidence.values import Value
from tests.frameworks.ray.answers import ANSWERS, check
from tests.support.constructed import c10d, job, library, own, recorded, report_of

IDLE = [library("ray/_private/worker.py", "main_loop"), library("ray/_private/workers/default_worker.py", "<module>")]
CALL = [own("update", 3), *IDLE]
GETS = [library("ray/_private/worker.py", "get_objects"), library("ray/_private/worker.py", "get")]
REDUCES = [c10d("all_reduce"), *CALL]
OWN, SHARED = RayView(1, owns_its_cluster=True), RayView(1)
DRIVER = replace(OWN, of_the_driver=True, other_groups=[RayGroup(2, 2, idle=True)])
TRAINING_THREAD = library("ray/train/v2/_internal/thread_runner.py", "_run_target")
STUCK = [own("fit", 9), *IDLE]
AWAITS = [Frame("run", "/env/lib/python3.11/asyncio/runners.py", 1, "asyncio/runners.py"), *CALL]


@pytest.mark.parametrize("name", ANSWERS)
def test_right_answer(name):
    check(name, report_of(recorded(f"ray-{name}")))


def test_rank_that_waits_for_an_actor_is_not_hung():
    report = report_of(recorded("ray-judge"))
    assert (report["verdict"], [rank["state"] for rank in report["ranks"]]) == ("waiting", ["collective", "ray"])


@pytest.mark.parametrize("doubt", ["unseen", "gpu", "starting"])
def test_returned_worker_is_no_proof_with(doubt):
    snapshot = recorded("ray-short")
    if doubt == "gpu":
        snapshot.ranks[0].uses_cuda = True
    elif doubt == "starting":
        snapshot.stacks["starting"] = [TRAINING_THREAD]
        for sample in snapshot.ranks[1].samples:
            sample.threads.append(replace(sample.threads[0], stack="starting", main=False))
    else:
        snapshot.world_size, snapshot.missing = 3, [MissingRanks([2], "out-of-sight")]
    assert report_of(snapshot)["verdict"] == "waiting"


def test_process_group_that_may_hold_other_workers_proves_nothing():
    """Rank 0 sends the weights to another worker group, and the others wait for it in the meantime."""
    snapshot = recorded("ray-save")
    (thread,) = (each for each in snapshot.ranks[0].samples[-1].threads if each.main)
    thread.locals[0]["group"] = Value("object", "ProcessGroup", members=[0, 1, 2])
    report = report_of(snapshot)
    assert (report["verdict"], [each["confidence"] for each in report["findings"]]) == ("waiting", ["medium"])


@pytest.mark.parametrize(
    ("stacks", "view", "stall", "is_hung"),
    [
        ([REDUCES, REDUCES], SHARED, None, True),
        ([REDUCES, REDUCES], replace(OWN, others_quiet_seconds=5), 60, False),
        ([IDLE, IDLE], OWN, 60, False),
        ([REDUCES, IDLE], OWN, None, True),
        ([REDUCES, IDLE], SHARED, None, False),
        ([REDUCES, GETS + CALL], SHARED, None, False),
        ([REDUCES, GETS + CALL], SHARED, 60, True),
        ([[*GETS, own("<module>", 1)]], None, 60, False),
        ([GETS, GETS + CALL, IDLE], DRIVER, 60, False),
        ([GETS, [*GETS, own("train", 5), TRAINING_THREAD], IDLE], DRIVER, 60, False),
        ([GETS, AWAITS], DRIVER, 60, False),
        ([GETS, STUCK], DRIVER, None, True),
        ([GETS, STUCK], replace(DRIVER, owns_its_cluster=False), None, False),
        ([GETS, STUCK], replace(DRIVER, other_groups=[]), None, False),
    ],
)
def test_when_a_long_rest_is_a_hang(stacks, view, stall, is_hung):
    snapshot = replace(job(*stacks, seconds=700), ray=view, stall_seconds=stall)
    assert (report_of(snapshot)["verdict"] == "hung") == is_hung


def test_upload_inside_ray_is_work():
    snapshot = job(REDUCES, [library("ray/train/v2/_internal/execution/storage.py", "persist"), *CALL], seconds=700)
    for sample in snapshot.ranks[1].samples:
        sample.io_bytes = int(sample.time * 10**6)
    assert report_of(replace(snapshot, ray=OWN))["verdict"] == "waiting"


@pytest.mark.parametrize(
    ("files", "name", "is_a_task"),
    [
        ("ray/train/v2/worker.py ray/_private/workers/default_worker.py", "MainThread", False),
        ("train.py ray/_private/function_manager.py", "Dummy-1", True),
        ("selectors.py asyncio/base_events.py threading.py", "AsyncIO Thread: default", False),
        ("train.py asyncio/base_events.py threading.py", "AsyncIO Thread: default", True),
        ("tqdm/_monitor.py threading.py", "Thread-1", False),
        ("torch/autograd/graph.py train.py threading.py", "Thread-2", True),
    ],
)
def test_which_thread_runs_the_job(files, name, is_a_task):
    assert runs_a_task(files.split(), name) == is_a_task
