from tests.frameworks.ray.answers import check
from tests.frameworks.ray.support import group_of, pid_of, pids_in, sandbox


def test_collective_in_a_method_for_rank_zero():
    with sandbox("verl") as box, box.start("python", "ray_verl.py", env={"HF_HUB_OFFLINE": "1"}) as job:
        job.wait_for("saving")
        report = box.dump_at_rest("verl", pid_of(job, "driver"))
        assert pids_in(report) == group_of(job, "critic")
        check("verl", report)
