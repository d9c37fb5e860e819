"""Jobs laid out as real projects are, under NCCL's timing: the right answer, and a patch after which they finish."""

import json
import os
import re
import shutil

import pytest

from tests import testbed
from tests.exhaustive import USUAL_PROJECTS
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import ROOT, dump_at_rest
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.patient]
PROJECTS = ROOT / "fixtures" / "projects"
TRUTHS = {path.parent.name: json.loads(path.read_text()) for path in sorted(PROJECTS.glob("*/truth.json"))}
FAULTY = [name for name, truth in TRUTHS.items() if truth["cause"]]
# No framework counts their steps, and their loops have no counter that starts at 0.
UNCOUNTED = {"gated_xattn", "point_cloud_ddp", "sharded_forecaster", "sparse_mixture_ddp", "switch_lora"}
NOT_CERTAIN = {"grpo_arithmetic", "switch_lora"}


def copy(name, folder):
    shutil.copytree(PROJECTS / name, folder)
    shutil.copy2(PROJECTS / "site_setup.py", folder)
    os.remove(folder / "truth.json")
    return folder


def running(name, folder):
    shutil.rmtree(folder / "testbed", ignore_errors=True)
    uses_adapters = any(re.search(r"from (peft|trl)", path.read_text()) for path in folder.rglob("*.py"))
    imports = "adapters" if uses_adapters else "trainers"
    return forked(["train.py"], TRUTHS[name]["ranks"], folder, imports, testbed.environment(folder))


def losses(log):
    return {(int(step), rank): float(loss) for step, rank, loss in re.findall(r"tick (\d+) rank (\d+) loss (\S+)", log)}


def check(name, report):
    truth = TRUTHS[name]
    (finding,) = report["findings"]
    place = finding["location"]
    assert report["notes"] == []
    assert (finding["id"], finding["suspect_ranks"]) == (truth["cause"], truth["suspects"]), finding["summary"]
    assert any(place["file"].endswith(f"/{file}") and place["line"] in lines for file, lines in truth["lines"].items())
    assert finding["step"] == (None if name in UNCOUNTED else truth["step"])
    assert finding["confidence"] == ("medium" if name in NOT_CERTAIN else "high")
    if truth["module"]:  # of experts, the label is their list
        wanted = re.sub(r"^.*\.\d+\.", "", truth["module"])
        assert any(re.search(rf"(^|\.){re.escape(wanted)}(\.\d+)?$", module) for module in finding["modules"])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in USUAL_PROJECTS)) for name in FAULTY]
)
def test_answer_is_right_and_the_patch_lets_it_finish(name, tmp_path):
    truth, folder = TRUTHS[name], copy(name, tmp_path / "job")
    with running(name, folder) as job:
        job.wait_for("tick ", truth["step"] * truth["ranks"], 120)
        options = ("--all-ranks", "--no-agent", "--report", folder / PATCH)
        report = dump_at_rest(job.pid, *options, prefix=testbed.prefix(folder))
        before = {key: loss for key, loss in losses(job.log).items() if key[0] <= truth["step"]}
    check(name, report)
    apply_patch(folder)
    with running(name, folder) as job:
        job.finish(120)
        assert job.log.count("all done") == truth["ranks"]
        after = losses(job.log)
    if "The loss does not change." in report["findings"][0]["fixes"][0]["cost"]:
        assert before and {key: after[key] for key in before} == pytest.approx(before, rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in TRUTHS if name not in FAULTY])
def test_job_that_runs_its_own_dummies_finishes(name, tmp_path):
    with running(name, copy(name, tmp_path / "job")) as job:
        job.finish(120)
        assert job.log.count("all done") == TRUTHS[name]["ranks"]
