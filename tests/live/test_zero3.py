"""Real DeepSpeed jobs on the CPU and gloo."""

import json
import random
import re
import sys
import time
from pathlib import Path

import pytest

from tests.support.fixes import apply_first_fix
from tests.support.jobs import dump_at_rest, dump_json, hangdoc, launcher_command, started
from tests.support.scenarios import BY_NAME, SCENARIOS, check, copy_jobs, running

pytestmark = pytest.mark.live
RUNS = [pytest.param(each, launcher, id=f"{each.name}-{launcher}") for each in SCENARIOS for launcher in each.launchers]


def assert_finishes(scenario, folder, launcher="torchrun"):
    with running(scenario, folder, launcher) as job:
        job.finish()
        assert job.log.count("finished") == scenario.ranks


@pytest.mark.parametrize(("scenario", "launcher"), RUNS)
def test_job_is_diagnosed_and_the_first_fix_works(scenario, launcher, tmp_path):
    copy_jobs(tmp_path)
    saved, printed = tmp_path / "saved.json", tmp_path / "report.txt"
    with running(scenario, tmp_path, launcher) as job:
        job.wait_for(scenario.last_logged, scenario.ranks)
        report = dump_at_rest(job.pid, "--all-ranks", "--save", saved, "--report", printed)
    check(scenario, report)
    assert json.loads(hangdoc("analyze", saved, "--json").stdout) == report
    if scenario.name.startswith("trainer"):
        place = report["findings"][0]["location"]
        assert "pixel_values is not None" in Path(place["file"]).read_text().splitlines()[place["line"] - 1]
    if scenario.fix:
        apply_first_fix(printed.read_text())
        assert_finishes(scenario, tmp_path, launcher)


def test_keeping_the_output_in_the_loss_mends_a_skipped_backward(tmp_path):
    """This fix is a pattern and not an edit, so it is fitted to the job here."""
    copy_jobs(tmp_path)
    script = tmp_path / "other_paths.py"
    script.write_text(script.read_text().replace("if criticise else 0)", "if criticise else 0 * penalty.sum())"))
    assert_finishes(BY_NAME["gradient"], tmp_path)


def test_watch_waits_for_the_ranks_and_reports_the_hang(tmp_path):
    copy_jobs(tmp_path)
    with running(BY_NAME["speech"], tmp_path) as job:
        done = hangdoc("watch", job.pid, "--json")
        assert job.process.poll() is None
    assert done.returncode == 3, done.stderr
    check(BY_NAME["speech"], json.loads(done.stdout))


def test_healthy_job_is_never_hung_and_trains_to_the_same_loss(tmp_path):
    copy_jobs(tmp_path)
    stop = tmp_path / "stop"
    moments = random.Random(0)
    with started([*launcher_command("torchrun", 2), "zero3_lookalikes.py", "--until", stop], tmp_path) as job:
        job.wait_for("step 0", 2)
        reports = []
        for _ in range(50):
            time.sleep(moments.uniform(0, 0.3))  # picks the moment; nothing is awaited
            reports.append(dump_json(job.pid, "--all-ranks"))
        stop.touch()
        job.finish()
        watched = sorted(re.findall(r"rank \d: loss \d+ \S+", job.log))
    assert {report["verdict"] for report in reports} == {"progressing"}
    assert not any(report["findings"] for report in reports)
    assert reports[-1]["step"] > reports[0]["step"]
    steps = len(watched) // 2
    with started([*launcher_command("torchrun", 2), "zero3_lookalikes.py", "--steps", steps], tmp_path) as job:
        job.finish(600)
        assert sorted(re.findall(r"rank \d: loss \d+ \S+", job.log)) == watched


def test_real_demo():
    done = hangdoc("demo", "--real", "--python", sys.executable)
    assert done.returncode == 0, done.stderr
    assert "Rank 1 skipped vision_tower, which ranks 0,2 ran." in done.stdout
    assert "stand-in" not in done.stderr
