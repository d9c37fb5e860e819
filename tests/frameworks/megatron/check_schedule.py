"""Real Megatron-Core jobs. With HANGDOC_RECORD=1 this also writes the snapshots that CI checks."""

import os
import shutil

import pytest

from tests.frameworks.environments import environment
from tests.frameworks.megatron.faults import FAULTS, JOB, RANKS, check
from tests.support.jobs import SNAPSHOTS, dump_at_rest, free_port, started
from tests.support.scrub import scrubbed_snapshot


def train(folder, flaw):
    shutil.copytree(JOB, folder, dirs_exist_ok=True)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "PYTHONDONTWRITEBYTECODE": ""}
    return started([environment("megatron") / "python", "train.py", flaw], folder, variables)


@pytest.mark.parametrize("flaw", FAULTS)
def test_job(flaw, tmp_path):
    saved = tmp_path / "saved.json"
    with train(tmp_path, flaw) as job:
        job.wait_for("step 3\n", RANKS)
        report = dump_at_rest(job.pid, "--all-ranks", "--save", saved)
        if os.environ.get("HANGDOC_RECORD"):
            (SNAPSHOTS / f"megatron-{flaw}.json").write_bytes(scrubbed_snapshot(saved.read_bytes(), str(tmp_path)))
        check(flaw, report)
        if flaw == "slow":
            (tmp_path / "go on").touch()
            job.finish()
            assert job.log.count("finished") == RANKS
