"""As in verl's generation, only a suspended coroutine waits for the engine. Ray is real, and the engine a stand-in."""

import shutil
from contextlib import contextmanager

from tests.frameworks.ray.support import pid_of, sandbox
from tests.support.jobs import ROOT, wait_until


@contextmanager
def with_the_stand_in():
    with sandbox("verl") as box:
        shutil.copytree(ROOT / "fixtures" / "standin_engine", box.folder, dirs_exist_ok=True)
        yield box


def test_engine_beneath_an_actor_is_found_from_the_driver():
    with with_the_stand_in() as box, box.start("python", "ray_rollout.py", "sleep") as job:
        job.wait_for("generating")
        driver = pid_of(job, "driver")
        (finding,) = wait_until(lambda: box.dump(driver)["findings"], 60)
        assert (finding["id"], finding["suspect_ranks"]) == ("engine-stall", [1])
        done = box.hangdoc("watch", driver, "--stall", 5)
        assert done.returncode == 3 and "engine-stall" in done.stdout, done.stderr


def test_run_leaves_slow_steps_alone_and_ends_a_stall():
    with with_the_stand_in() as box:
        with box.under_run(["--stall", "6"], "ray_rollout.py", "slow") as job:
            job.finish()
        (box.folder / "engine.sock").unlink()
        with box.under_run(["--stall", "6"], "ray_rollout.py", "sleep") as job:
            job.finish(90, status=124)
            assert "engine-stall" in job.log
