"""TRL's GRPO trainer with two ranks, beside vLLM's server and with an engine in each rank."""

import pytest

from tests.frameworks.engines import is_left_alone, look, pid_in, with_its_job
from tests.frameworks.vllm import jobs


@pytest.mark.parametrize(
    ("name", "fault", "place"),
    [("sync", "sleep", "sync"), ("generation", "sleep", "step"), ("lock", "stale_lock", "sync")],
)
def test_wait_is_traced_to_the_engines_line(name, fault, place):
    with (
        with_its_job("vllm") as box,
        jobs.server(box, JOB_FAULT=fault, JOB_FAULT_IN=place) as server,
        jobs.grpo(box, "server") as trainer,
    ):
        server.wait_for("fault:")
        look(box, f"trl-{name}", pid_in(trainer, "torchrun"))
        assert box.hangdoc("watch", "--stall", 6).returncode == 3


def test_slow_generation_is_left_alone():
    with (
        with_its_job("vllm") as box,
        jobs.server(box, JOB_STEP_SECONDS="2") as server,
        jobs.grpo(box, "server") as trainer,
    ):
        server.wait_for("sync 1:")
        look(box, "trl-slow", pid := pid_in(trainer, "torchrun"))
        is_left_alone(box, pid, 10)
        trainer.wait_for("loss")


def test_colocated():
    with with_its_job("vllm") as box:
        jobs.make_a_model(box)
        with jobs.grpo(box, "colocate", JOB_FAULT="sleep", JOB_FAULT_IN="sync") as trainer:
            trainer.wait_for("fault:")
            look(box, "trl-colocated", pid_in(trainer, "torchrun"))


def test_engine_is_found_beside_one_of_several_api_servers():
    with (
        with_its_job("vllm") as box,
        jobs.server(box, "--api-server-count", 2, JOB_STEP_SECONDS="2") as server,
        jobs.grpo(box, "server") as trainer,
    ):
        server.wait_for("sync 1:")
        is_left_alone(box, pid_in(trainer, "torchrun"), 10)
