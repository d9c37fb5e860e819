"""Two worker groups and two other actors under one driver."""

import json
import subprocess

import pytest

from tests.frameworks.ray.answers import check
from tests.frameworks.ray.support import group_of, pid_of, pids_in, sandbox

STALL = 4


@pytest.fixture(scope="module")
def running():
    with sandbox() as box:
        box.order(None, "turns")
        with box.start("python", "ray_groups.py") as job:
            job.wait_for("doing turns")
            yield box, job, pid_of(job, "driver")


def test_idle_group_and_a_wait_for_an_actor_that_works_are_no_hang(running):
    box, job, driver = running
    with box.watch(driver, "--stall", STALL, "--kill") as watch:
        watch.wait_for("Watching ranks", 2)
        box.order(job, "long")
        report = box.dump(driver)
        assert (report["verdict"], pids_in(report)) == ("progressing", group_of(job, "actor"))
        box.order(job, "judge")
        assert box.dump_at_rest("judge", driver)["verdict"] == "waiting"
        with pytest.raises(subprocess.TimeoutExpired):
            watch.process.wait(2 * STALL)


def test_with_all_groups_idle_the_driver_is_diagnosed(running):
    box, job, driver = running
    box.order(job, "fetch")
    try:
        report, runner = box.dump_at_rest("fetch", driver), pid_of(job, "runner")
        assert pids_in(report) == {"driver": driver, f"worker {runner}": runner}
        check("fetch", report)
        watched = box.hangdoc("watch", driver, "--stall", STALL, "--json")
        assert watched.returncode == 3, watched.stderr
        assert json.loads(watched.stdout)["findings"][0]["suspect_ids"] == [f"worker {runner}"]
    finally:
        box.open_the_gate()


def test_call_on_one_rank_of_a_group(running):
    box, job, driver = running
    box.order(job, "first-only")
    try:
        report = box.dump_at_rest("first-only", driver)
        assert pids_in(report) == group_of(job, "critic")
        check("first-only", report)
    finally:
        box.open_the_gate()


def test_hung_group_is_ended_alone(running):
    box, job, driver = running
    actors, critics = group_of(job, "actor"), group_of(job, "critic")
    box.order(job, "save")
    listed = box.hangdoc("dump", driver)
    assert listed.returncode == 2 and all(f"dump {each[0]} --all-ranks" in listed.stderr for each in (actors, critics))
    watched = box.hangdoc("watch", driver, "--kill", "--json", "--save", "save.json")
    box.record("save")
    report = json.loads(watched.stdout)
    assert pids_in(report) == critics
    check("save", report)
    assert not any(map(box.runs, critics.values())) and all(map(box.runs, [driver, *actors.values()]))
    box.order(None, "end")
    job.finish()
