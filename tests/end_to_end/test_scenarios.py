"""Each real job is diagnosed while it hangs, and finishes once its first fix is applied."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.exhaustive import USUAL_ON_NCCL, USUAL_SCENARIOS
from tests.support import machine
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import dump_at_rest, hangdoc
from tests.support.scenarios import (
    BY_NAME,
    ON_NCCL,
    SCENARIOS,
    check,
    check_on_nccl,
    copy_jobs,
    diagnosed,
    reported,
    running,
)

pytestmark = [pytest.mark.live, pytest.mark.patient]
RUNS = [
    pytest.param(
        each,
        launcher,
        id=f"{each.name}-{getattr(launcher, '__name__', launcher)}",
        marks=[] if each.name in USUAL_SCENARIOS else [pytest.mark.exhaustive],
    )
    for each in SCENARIOS
    for launcher in each.launchers
]


def assert_the_same(by_py_spy, by_agents):
    """A reader with fewer capabilities than the job is refused ptrace, process_vm_readv and /proc/PID/mem."""
    ours, theirs = (
        [(each["id"], each["suspect_ranks"], each["modules"], each["location"]) for each in report["findings"]]
        for report in (by_agents, by_py_spy)
    )
    assert {rank["source"] for rank in by_agents["ranks"]} == {"agent"}
    assert (ours, by_agents["verdict"], by_agents["notes"]) == (theirs, by_py_spy["verdict"], [])


@pytest.mark.parametrize(("scenario", "launcher"), RUNS)
def test_job_is_diagnosed_and_the_first_fix_works(scenario, launcher, tmp_path):
    copy_jobs(tmp_path)
    saved, printed = tmp_path / "saved.json", tmp_path / "report.txt"
    with running(scenario, tmp_path, launcher) as job:
        report = diagnosed(scenario, job, tmp_path, "--save", saved, "--report", printed, "--report", tmp_path / PATCH)
        if launcher == "fork" and machine.IS_ROOT:
            assert_the_same(report, dump_at_rest(job.pid, "--all-ranks", prefix=machine.WITHOUT_PTRACE))
    check(scenario, report)
    assert json.loads(hangdoc("analyze", saved, "--json").stdout) == report
    if scenario.script == "trainer_vlm.py":
        place = report["findings"][0]["location"]
        assert "pixel_values is not None" in Path(place["file"]).read_text().splitlines()[place["line"] - 1]
    if scenario.fix and launcher == scenario.launchers[0]:  # the fix is the same under any launcher
        if scenario.mend:
            scenario.mend(printed.read_text(), tmp_path)
        else:
            apply_patch(tmp_path)
        with running(scenario, tmp_path, launcher if callable(launcher) else "fork") as job:
            job.finish(120)
            assert job.log.count("finished") == scenario.ranks


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(each, id=each.name, marks=[pytest.mark.exhaustive] * (each.name not in USUAL_ON_NCCL))
        for each in ON_NCCL
    ],
)
def test_under_nccls_timing(scenario, tmp_path):
    copy_jobs(hung := tmp_path / "job")
    launcher = next(filter(callable, scenario.launchers[:1]), "fork")
    with running(scenario, hung, launcher, "nccl") as job:
        check_on_nccl(scenario, diagnosed(scenario, job, hung, "--report", hung / PATCH))
    if scenario.on_nccl.get("fix", scenario.fix) and not scenario.mend:
        apply_patch(hung)
        shutil.rmtree(hung / "testbed")
        with running(scenario, hung, launcher, "nccl") as job:
            job.finish(120)
            assert job.log.count("finished") == scenario.ranks


@pytest.mark.exhaustive
@pytest.mark.parametrize("timing", ["gloo", "nccl"])
@pytest.mark.parametrize("way", ["slow", "fixed"])
@pytest.mark.parametrize("name", reported.JOBS)
def test_healthy_ways_of_the_reported_causes_finish(name, way, timing, tmp_path):
    scenario = BY_NAME[f"{name}-slow"]
    copy_jobs(tmp_path)
    with running(replace(scenario, command=f"{scenario.script} --way {way}"), tmp_path, timing=timing) as job:
        if way == "slow":
            job.wait_for(scenario.last_logged, scenario.ranks)
            (tmp_path / "go").touch()
        job.finish(120)
        assert job.log.count("finished") == scenario.ranks
