"""vLLM's own server, core, executor and queues, with two workers."""

import json

import pytest

from tests.frameworks.engines import is_left_alone, look, paste, pid_in, with_its_job
from tests.frameworks.vllm import jobs
from tests.support.jobs import HANGDOC


def test_idle_and_under_load():
    with with_its_job("vllm") as box, jobs.server(box) as server:
        pid = pid_in(server, "serve")
        report = look(box, "vllm-idle", pid)
        workers = [(rank, pid_in(server, f"VLLM::Worker_TP{rank}")) for rank in range(2)]
        for arguments in ([pid], [], [pid_in(server, "VLLM::EngineCore")], [workers[1][1], "--all-ranks"]):
            report = box.dump(*arguments)
            assert [(rank["rank"], rank["pid"]) for rank in report["ranks"]] == workers
        assert "no progress" not in is_left_alone(box, pid)
        with jobs.client(box) as client:
            client.wait_for("reply 0")
            look(box, "vllm-load", pid)
            is_left_alone(box, pid)


@pytest.mark.parametrize("fault", ["sleep", "stale_lock", "compiler", "stop", "mismatch"])
def test_fault_of_one_worker(fault):
    with with_its_job("vllm") as box, jobs.server(box, JOB_FAULT=fault) as server, jobs.client(box):
        server.wait_for("fault:")
        look(box, f"vllm-{fault}", pid_in(server, "serve"))


def test_slow_loading_is_work():
    with with_its_job("vllm") as box:
        jobs.make_a_model(box)
        run = [*HANGDOC, "run", "--stall", 8, "--"]
        settings = jobs.settings(box.folder, JOB_LOAD_SECONDS="25")
        with box.start("python", "offline.py", 20, prefix=run, env=settings) as job:
            job.finish()
            assert "batch 19" in job.log


@pytest.mark.parametrize("fault", ["sleep", "loop"])
def test_report_comes_before_the_engines_own_limit(fault):
    """With defaults, also where the worker uses a whole core."""
    with with_its_job("vllm") as box:
        jobs.make_a_model(box)
        run = [*HANGDOC, "run", "--report", "report.json", "--"]
        settings = jobs.settings(box.folder, JOB_FAULT=fault, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="60")
        with box.start("python", "offline.py", prefix=run, env=settings) as job:
            job.finish(status=1)
            assert 0 < job.log.find("HUNG") < job.log.find("timed out")
        report = json.loads((box.folder / "report.json").read_text())
        assert (report["findings"][0]["id"], report["findings"][0]["suspect_ranks"]) == ("engine-stall", [1])
        assert report["verdict"] == "hung"


def test_log_of_a_killed_worker():
    """vLLM then ends itself, and nothing hangs."""
    with with_its_job("vllm") as box, jobs.server(box, JOB_FAULT="kill") as server, jobs.client(box):
        server.finish()
        paste(box, "vllm-kill", server.log)
