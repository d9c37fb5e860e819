"""Healthy jobs whose ranks differ are left alone. The faults are in tests/support/scenarios/parallelism.py."""

import pytest

from tests.support.jobs import HANGDOC, dump_at_rest, dump_json, started
from tests.support.scenarios import copy_jobs
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.patient]


def test_pipeline_with_a_slow_stage_outlasts_the_stall_time_and_finishes(tmp_path):
    copy_jobs(tmp_path)
    with forked(["staged.py", "--flaw", "slow"], 4, tmp_path) as job:
        job.wait_for("step 3\n", 4)
        with started([*HANGDOC, "watch", job.pid, "--kill", "--stall", 5], tmp_path) as watcher:
            watcher.wait_for("Watching")
            reports = [dump_at_rest(job.pid, "--all-ranks") for _ in range(3)]  # each looks for 2 s or more
            (tmp_path / "go on").touch()
            job.finish()
            watcher.finish()
    assert [(report["verdict"], report["findings"]) for report in reports] == [("waiting", [])] * 3
    assert job.log.count("finished") == 4


@pytest.mark.parametrize(
    ("script", "axes"), [("staged.py", ("pp", "dp")), ("staged_engine.py", ("pp", "dp")), ("sliced.py", ("dp", "tp"))]
)
def test_job_that_trains_is_progressing_and_each_rank_has_its_place(script, axes, tmp_path):
    copy_jobs(tmp_path)
    with forked([script, "--steps", 50_000], 4, tmp_path) as job:
        job.wait_for("step 3\n", 4)
        report = dump_json(job.pid, "--all-ranks")
    assert (report["verdict"], report["findings"]) == ("progressing", [])
    assert [rank["mesh"] for rank in report["ranks"]] == [dict(zip(axes, divmod(n, 2), strict=True)) for n in range(4)]
