"""Real torch jobs on the CPU and gloo: the slow ones live, and the hung ones are ended."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import testbed
from tests.support import machine
from tests.support.jobs import BIN, HANGDOC, dump_json, free_port, launcher_command, started
from tests.support.scenarios import BY_NAME, check, check_on_nccl, copy_jobs
from tests.support.scenarios.run_ahead import ahead
from tests.support.slow_server import slow_server
from tests.support.slurm import slurm
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.patient]
RUN = [*HANGDOC, "run", "--report", "report.json"]
# What a dump may say of rank 0 in each phase. None where no rank is awaited.
MOVING = {
    "tight": None,
    "pipeline": None,
    "save": "saving|sleeping|running",
    "tokenize": "computing",
    "native": "computing",
    "download": "downloading",
    "pooled_download": "downloading",
    "threaded": "sleeping|running",
    "child": "waiting for its child python.*",
    "compile_model": "compiling|importing|computing",  # not every sample has a frame of the compiler's
}


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.alone
def test_job_that_keeps_moving_survives_dump_watch_and_a_short_stall_time(tmp_path):
    copy_jobs(tmp_path)
    with slow_server(9) as url:
        script = ["slow_phases.py", "--seconds", 9, "--url", url, "--phases", ",".join(MOVING)]
        with (
            started([*RUN, "--stall", 4, "--", *launcher_command("torchrun", 3), *script], tmp_path) as job,
            started([*HANGDOC, "watch", job.pid, "--kill"], tmp_path) as watcher,
        ):
            for phase, doing in MOVING.items():
                job.wait_for(f"begins {phase}\n", 3)
                report = dump_json(job.pid)
                assert report["verdict"] == ("waiting" if doing else "progressing"), (phase, report["reason"])
                assert not doing or re.fullmatch(doing, report["ranks"][0]["doing"]), (phase, report["reason"])
            job.finish()
            watcher.finish()
    assert report_in(tmp_path)["verdict"] == "finished"


@pytest.mark.alone
def test_healthy_job_is_never_hung_and_trains_to_the_same_loss(tmp_path):
    copy_jobs(tmp_path)
    moments = random.Random(0)

    def dump_after(seconds):
        time.sleep(seconds)  # picks the moment; nothing is awaited
        return dump_json(job.pid, "--all-ranks")

    def losses():
        return sorted(re.findall(r"rank \d: loss \d+ \S+", job.log))

    with forked(["zero3_lookalikes.py", "--until", "stop"], 2, tmp_path) as job:
        job.wait_for("step 0", 2)
        with ThreadPoolExecutor(4) as pool:
            reports = list(pool.map(dump_after, [moments.uniform(0, 0.3) for _ in range(50)]))
        (tmp_path / "stop").touch()
        job.finish()
        watched = losses()
    assert [report for report in reports if report["verdict"] != "progressing" or report["findings"]] == []
    assert reports[-1]["step"] > reports[0]["step"]
    with forked(["zero3_lookalikes.py", "--steps", len(watched) // 2], 2, tmp_path) as job:
        job.finish()
        assert losses() == watched


def test_sleep_is_named_and_the_recovery_told(tmp_path):
    copy_jobs(tmp_path)
    script = ["slow_phases.py", "--seconds", 25, "--phases", "sleep,tight"]
    with started([*RUN, "--", *launcher_command("torchrun", 2), *script], tmp_path) as job:
        job.wait_for("moving again")
    assert job.log.count("Rank 0 is sleeping, while rank 1 waits") == job.log.count("moving again") == 1


@machine.needs_root
def test_ranks_that_wait_for_another_host_are_left_alone(tmp_path):
    """Each host is a PID namespace, so neither sees the other's ranks."""
    copy_jobs(tmp_path)
    host = [machine.program("unshare"), "--pid", "--mount-proc", "--kill-child"]
    torchrun = [BIN / "torchrun", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    script = ["slow_phases.py", "--seconds", 25, "--phases", "tokenize"]
    with (
        started([*host, *torchrun, "--node-rank", 0, *script], tmp_path) as slow,
        started([*host, *RUN, "--", *torchrun, "--node-rank", 1, *script], tmp_path) as waiting,
    ):
        waiting.finish()
        slow.finish()
    assert "perhaps for one that hangdoc cannot see" in waiting.log


@pytest.mark.parametrize(("name", "launcher"), [("speech", "deepspeed"), ("mismatch-in-ddp", "torchrun")])
def test_provable_deadlock_is_ended_with_defaults(name, launcher, tmp_path):
    copy_jobs(tmp_path)
    scenario = BY_NAME[name]
    with started([*RUN, "--", *launcher_command(launcher, scenario.ranks), *scenario.command.split()], tmp_path) as job:
        job.finish(status=124)
        assert job.processes() == []
    check(scenario, report_in(tmp_path))


def under_run_on_nccl(scenario, folder):
    copy_jobs(folder)
    command = [*RUN, "--", *launcher_command("torchrun", scenario.ranks), *scenario.command.split()]
    return started(command, folder, testbed.environment(folder))


@pytest.mark.parametrize("name", ["ahead-metric", "ahead-shorter", "ahead-ring", "uneven-short-ddp", "speech"])
def test_deadlock_under_nccls_timing_is_ended_with_defaults(name, tmp_path):
    with under_run_on_nccl(BY_NAME[name], tmp_path) as job:
        job.finish(status=124)
        assert job.processes() == []
    check_on_nccl(BY_NAME[name], report_in(tmp_path))


@pytest.mark.parametrize("way", ["kernel", "ahead", "checkpoint"])
def test_look_alike_under_nccls_timing_finishes(way, tmp_path):
    with under_run_on_nccl(ahead(way, None, [], options="--seconds 16"), tmp_path) as job:
        job.finish()
    assert "HUNG" not in job.log and report_in(tmp_path)["verdict"] == "finished"


def test_stuck_loader_runs_into_the_stall_time_although_its_wait_times_out_again_and_again(tmp_path):
    copy_jobs(tmp_path)
    scenario = BY_NAME["lookalike-loader"]
    command = [*RUN, "--stall", 12, "--", *launcher_command("torchrun", 2), *scenario.command.split()]
    with started(command, tmp_path) as job:
        job.finish(90, status=124)
        assert job.processes() == []
    assert report_in(tmp_path)["findings"][0]["summary"] == (
        "Rank 1 waits for a DataLoader worker that is stuck on sample 0, while rank 0 waits."
    )


def test_spawned_ranks_are_found_beneath_run(tmp_path):
    copy_jobs(tmp_path)
    with started(
        [*RUN, "--", "python", "any_launcher.py", "--store", tmp_path / "store", "--spawn", 2], tmp_path
    ) as job:
        job.finish(status=124)
        assert job.processes() == []
    assert [rank["rank"] for rank in report_in(tmp_path)["ranks"]] == [0, 1]


@machine.needs_root
def test_srun_is_followed_to_ranks_on_this_host_or_else_gets_advice(tmp_path):
    copy_jobs(tmp_path)
    script = ["python", "any_launcher.py", "--store", tmp_path / "store", "--rank-from", "SLURM_PROCID"]
    with slurm(tmp_path) as env:
        with started([*RUN, "--", "srun", "--ntasks", 2, *script], tmp_path, env) as job:
            job.finish(status=124)
            assert job.processes() == []
        assert report_in(tmp_path)["world_size"] == 2
        with started([*RUN, "--", "srun", "sh", "-c", "read line"], tmp_path, env) as job:
            job.wait_for("srun [options] hangdoc run -- ")
            job.process.stdin.write(b"\n")
            job.process.stdin.flush()
            job.finish()


@machine.needs_root
def test_receives_that_form_a_cycle_are_proof_in_the_form_advised_for_srun(tmp_path):
    copy_jobs(tmp_path)
    command = ["srun", *RUN, "--", *launcher_command("torchrun", 3), "ring.py"]
    with slurm(tmp_path) as env, started(command, tmp_path, env) as job:
        job.finish(status=124)
    report = report_in(tmp_path)
    assert report["world_size"] == 3
    assert [rank["doing"] for rank in report["ranks"]] == [f"in recv from rank {peer}" for peer in (2, 0, 1)]
