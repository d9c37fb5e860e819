"""Real DeepSpeed jobs on the CPU and gloo."""

import json
import sys

import pytest

from tests.support.jobs import hangdoc
from tests.support.scenarios import BY_NAME, check, copy_jobs, running

pytestmark = [pytest.mark.live, pytest.mark.patient]


def test_keeping_the_output_in_the_loss_mends_a_skipped_backward(tmp_path):
    """This fix is a pattern and not an edit, so it is fitted to the job here."""
    copy_jobs(tmp_path)
    script = tmp_path / "other_paths.py"
    script.write_text(script.read_text().replace("if criticise else 0)", "if criticise else 0 * penalty.sum())"))
    with running(BY_NAME["gradient"], tmp_path) as job:
        job.finish()


def test_watch_waits_for_the_ranks_and_reports_the_hang(tmp_path):
    copy_jobs(tmp_path)
    with running(BY_NAME["speech"], tmp_path, "torchrun") as job:
        done = hangdoc("watch", job.pid, "--json")
        assert job.process.poll() is None
    assert done.returncode == 3, done.stderr
    check(BY_NAME["speech"], json.loads(done.stdout))


def test_real_demo():
    done = hangdoc("demo", "--real", "--python", sys.executable)
    assert done.returncode == 0, done.stderr
    assert "Rank 1 skipped vision_tower, which ranks 0,2 ran." in done.stdout
    assert "stand-in" not in done.stderr
