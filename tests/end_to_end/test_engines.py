"""An inference engine as a job, and beside one, on the stand-in. tests/frameworks/ has the real ones."""

import json
import shutil
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.jobs import HANGDOC, ROOT, dump_at_rest, dump_json, hangdoc, is_alive, started
from tests.support.servers import chain_of, marked_line
from tests.support.standin import at_step_3, standin, under_run

pytestmark = [pytest.mark.live, pytest.mark.light]
STANDIN = ROOT / "fixtures" / "standin_engine"


@contextmanager
def engine(folder, prefix=(), **env):
    shutil.copytree(STANDIN, folder, dirs_exist_ok=True)
    with started(
        [*prefix, sys.executable, folder / "vllm", "serve"], folder, {"PYTHONHOME": sys.base_prefix, **env}
    ) as job:
        job.wait_for("serving", seconds=30)
        yield job


def asking(folder, request, times=1):
    return started([sys.executable, "ask.py", request, times], folder)


def pids_by_title(job):
    return {each.cmdline()[0]: each.pid for each in psutil.Process(job.pid).children(recursive=True)}


def test_idle_engine_is_found_from_any_of_its_processes(tmp_path):
    with engine(tmp_path, RANK="0", WORLD_SIZE="1") as job:  # as in a pod
        pids = pids_by_title(job)
        for arguments in ([job.pid], [pids["VLLM::EngineCore"]], [pids["VLLM::Worker_TP1"], "--all-ranks"]):
            report = dump_json(*arguments)
            found = [(rank["rank"], rank["pid"], rank["state"]) for rank in report["ranks"]]
            assert found == [(rank, pids[f"VLLM::Worker_TP{rank}"], "idle") for rank in range(2)]
            assert (report["verdict"], report["findings"], report["missing_ranks"]) == ("waiting", [], [])


@pytest.mark.parametrize(
    ("trouble", "finding", "suspects", "marker"),
    [
        ("skip", "engine-stall", ["1"], None),
        ("core", "engine-stall", ["engine core"], "schedules"),
        ("die", "rank-died", ["1"], None),
    ],
)
def test_cause(trouble, finding, suspects, marker, tmp_path):
    with engine(tmp_path) as job, asking(tmp_path, trouble):
        job.wait_for("stuck")
        (found,) = dump_at_rest(job.pid)["findings"]
    assert (found["id"], found["suspect_ids"]) == (finding, suspects)
    assert not marker or found["location"]["line"] == marked_line(STANDIN / "model.py", marker)


def test_watch_outlasts_idling_and_slow_steps_and_ends_a_stall(tmp_path):
    with engine(tmp_path) as job:
        pids = pids_by_title(job)
        with started(
            [*HANGDOC, "watch", job.pid, "--stall", 4, "--kill", "--report", "report.json"], tmp_path
        ) as watch:
            watch.wait_for("idle", seconds=30)
            with asking(tmp_path, "slow", 9) as client:
                client.finish()
            with asking(tmp_path, "sleep"):
                watch.finish(60, status=3)
        assert not any(map(is_alive, [job.pid, *pids.values()]))
    (found,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (found["id"], found["suspect_ranks"]) == ("engine-stall", [1])
    assert found["location"]["line"] == marked_line(STANDIN / "model.py", "sleeps")


def test_worker_that_spins_is_reported_by_the_engines_own_limit(tmp_path):
    with engine(tmp_path, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="10") as job, asking(tmp_path, "spin"):
        job.wait_for("stuck")
        done = hangdoc("watch", job.pid, "--json")
    report = json.loads(done.stdout)
    assert (report["verdict"], report["findings"][0]["suspect_ranks"]) == ("hung", [1])
    assert "The engine's own limit for a step is 10 s" in report["reason"]


def test_trainers_wait_leads_to_the_worker(tmp_path):
    with engine(tmp_path) as server, standin(tmp_path, *at_step_3("import ask\nask.ask('sleep')")) as job:
        server.wait_for("stuck")
        report = dump_at_rest(job.pid)
    (found,) = report["findings"]
    assert (found["id"], found["confidence"], found["suspect_ranks"]) == ("engine-stall", "high", [])
    assert found["location"]["line"] == marked_line(STANDIN / "model.py", "sleeps")
    assert "rank 1 waits for VLLM::Worker_TP1" in chain_of(report)


def test_trainer_is_left_alone_while_the_engine_steps(tmp_path):
    slow = at_step_3("import ask\nask.ask('slow', 12)")
    with engine(tmp_path) as server, under_run(tmp_path, *slow, options=["--stall", 5]) as job:
        job.finish(60)
        assert server.process.poll() is None
