"""Commands that start the job themselves, or through a launcher of their choice."""

import re
import sys

import psutil
import pytest

from hangdoc.collect.discovery.target import find_job
from tests.support.jobs import JOBS, dump_at_rest, free_port, started
from tests.support.standin import prepare

pytestmark = pytest.mark.live
STARTS_PYTHON = "import subprocess, sys\nsubprocess.run([sys.executable, *sys.argv[1:]])\n"


@pytest.mark.patient
def test_lightnings_first_rank_has_no_variable(tmp_path):
    with started([sys.executable, JOBS / "lightning_ddp.py"], tmp_path, {"MASTER_PORT": str(free_port())}) as job:
        job.wait_for(": pid", 2)
        pids = {int(rank): int(pid) for rank, pid in re.findall(r"rank (\d): pid (\d+)", job.log)}
        assert pids[0] == job.pid and not {"RANK", "LOCAL_RANK"} & psutil.Process(job.pid).environ().keys()
        report = dump_at_rest(job.pid)
        assert {each.rank: each.process.pid for each in find_job(pids[1], all_ranks=True).members} == pids
    assert {rank["rank"]: rank["pid"] for rank in report["ranks"]} == pids
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["suspect_ranks"]) == ("hung", "rank-conditional-collective", [1])
    assert not report["ranks"][0]["children"]


@pytest.mark.light
@pytest.mark.parametrize("name", ["llamafactory-cli", "swift"])
def test_job_beneath_a_stand_in_for_a_front_end(name, tmp_path):
    prepare(tmp_path)
    (tmp_path / name).write_text(STARTS_PYTHON)
    with started([sys.executable, name, "torchrun", 4, "train.py"], tmp_path) as job:
        job.wait_for("step 2 done", 4)
        assert find_job(job.pid, all_ranks=False).ranks == {0, 1, 2, 3}


@pytest.mark.light
@pytest.mark.parametrize(("name", "is_skipped"), [("swift", True), ("accelerate", True), ("sweep.py", False)])
def test_one_process_without_a_rank(name, is_skipped, tmp_path):
    (tmp_path / name).write_text(STARTS_PYTHON)
    (tmp_path / "train.py").write_text("print('ready', flush=True)\ninput()\n")
    with started([sys.executable, name, "train.py"], tmp_path) as job:
        job.wait_for("ready")
        (script,) = psutil.Process(job.pid).children()
        (member,) = find_job(job.pid, all_ranks=True).members
    assert member.process.pid == (script.pid if is_skipped else job.pid)
