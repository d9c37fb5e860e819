"""What py-spy, faulthandler, the Flight Recorder and gloo write of a real job gives the live look's id and ranks."""

import json
import subprocess

import pytest

from tests.support.jobs import BIN, hangdoc
from tests.support.pages import first_divergences
from tests.support.scenarios import BY_NAME, copy_jobs, diagnosed
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.patient]
STACKS = ("py-spy", "faulthandler")


def started(scenario, folder, **env):
    copy_jobs(folder)
    arguments = ["leaves_dumps.py", *scenario.command.split()]
    return forked(arguments, scenario.ranks, folder, env={"TORCH_FR_BUFFER_SIZE": "2000", **env})


def first_finding(report):
    return report["findings"][0]["id"], report["findings"][0]["suspect_ranks"]


def analyzed(path):
    return json.loads(hangdoc("analyze", path, "--json").stdout)


@pytest.mark.parametrize(
    ("name", "folders"),
    [("crossed-kind", (*STACKS, "pickles", "json")), ("router", (*STACKS, "pickles")), ("lookalike-loader", STACKS)],
)
def test_dumps_agree_with_the_live_look(name, folders, tmp_path):
    with started(BY_NAME[name], tmp_path) as job:
        live = diagnosed(BY_NAME[name], job, tmp_path)
        (tmp_path / "py-spy").mkdir()
        for rank in live["ranks"]:
            with open(tmp_path / "py-spy" / f"rank{rank['rank']}", "wb") as file:
                subprocess.run([BIN / "py-spy", "dump", "--pid", str(rank["pid"])], stdout=file, check=True)
        (tmp_path / "dump-now").touch()
        job.wait_for("dumped\n", len(live["ranks"]))
    assert {each: first_finding(analyzed(tmp_path / each)) for each in folders} == dict.fromkeys(
        folders, first_finding(live)
    )
    if name == "crossed-kind":
        assert first_divergences(tmp_path / "pickles", tmp_path) == {"call 4": ["all_reduce of 4", "broadcast of 4"]}


def test_log_of_gloo_timeouts(tmp_path):
    scenario = BY_NAME["crossed-kind"]
    with started(scenario, tmp_path, TIMEOUT_SECONDS="8") as job:
        job.wait_for("RuntimeError", scenario.ranks)
    report = analyzed(job.log_file)
    assert (report["verdict"], *first_finding(report)) == ("hung", scenario.finding, scenario.suspects)
