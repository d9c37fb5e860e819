"""Ray Train, on a cluster that the driver starts and on one that it shares."""

import json

from tests.frameworks.ray.answers import check
from tests.frameworks.ray.support import group_of, pid_of, pids_in, sandbox
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import wait_until

HEAD = ["--head", "--block", "--num-cpus=2", "--include-dashboard=false", "--disable-usage-stats"]
NEIGHBOUR = """
import os, sys, ray
ray.init("auto")
actor = ray.remote(num_cpus=0)(type("Neighbour", (), {"pid": lambda self: os.getpid()})).remote()
print("neighbour: pid", ray.get(actor.pid.remote()))
sys.stdin.readline()
print("its actor answers", ray.get(actor.pid.remote()))
"""


def test_faults_are_found_and_the_fixed_job_is_left_alone():
    with sandbox() as box:
        with box.start("python", "ray_train.py", "pipe", "report") as job:
            # From before Ray is up.
            driver, options = pid_of(job, "driver"), ["--report", "result.json", "--save", "report.json"]
            with box.watch(driver, "--kill", "--report", PATCH, *options) as watch:
                workers = group_of(job, "train")
                report = box.dump_at_rest("pipe", driver)
                assert pids_in(report) == workers
                check("pipe", report)
                assert pids_in(box.dump()) == workers
                box.open_the_gate()
                watch.finish(60, status=3)
            box.record("report")
            check("report", json.loads((box.folder / "result.json").read_text()))
            assert "Its driver gets an error" in watch.log
            job.finish(status=1)
        apply_patch(box.folder)
        with box.under_run(["--stall", 8], "ray_train.py", "report", "--steps", 120) as job:
            job.finish()
        assert "Watching ranks 0-1 of ray_train.py" in job.log and "the driver is done" in job.log


def test_run_on_a_shared_cluster_ends_only_its_own_job():
    with sandbox() as box, box.start("ray", "start", *HEAD, "--object-store-memory=100000000") as cluster:
        cluster.wait_for("Ray runtime started")
        options = ["--report", "report.json", "--save", "short.json"]
        with (
            box.start("python", "-c", NEIGHBOUR) as neighbour,
            box.under_run(options, "ray_train.py", "short", "--address", "auto") as job,
        ):
            workers = group_of(job, "train")
            job.finish(status=124)
            box.record("short")
            report = json.loads((box.folder / "report.json").read_text())
            assert pids_in(report) == workers
            wait_until(lambda: not any(map(box.runs, workers.values())), 60, "Ray to end the job's workers")
            neighbour.process.stdin.write(b"\n")
            neighbour.process.stdin.flush()
            neighbour.wait_for(f"its actor answers {pid_of(neighbour, 'neighbour')}")
            check("short", report)
