"""`hangdoc run` ends the hung job, and nothing else that the command runs."""

import json
import shlex
import sys

import pytest

from tests.support import machine, servers, standin_ray
from tests.support.jobs import HANGDOC, launcher_command, started, wait_until
from tests.support.slurm import slurm
from tests.support.standin import ENDLESS, HANGS, at_the_start, prepare

pytestmark = [pytest.mark.live, pytest.mark.light]
RUN = [*HANGDOC, "run", "--report", "report.json"]
DIAGNOSIS = "Rank 2 skipped vision_tower"


def job_in(folder):
    """The stand-in's launcher ends with its input."""
    return f"(cd {folder}; exec python torchrun 4 train.py <&3)"


def script(text, folder, *options, env=None):
    return started([*RUN, *options, "--", "bash", "-c", f"exec 3<&0; {text}"], folder, env)


def outcome(folder):
    report = json.loads((folder / "report.json").read_text())
    return report["verdict"], report["ended_by"], report["job_exit_status"]


def test_sweep_keeps_the_job_beside_the_hung_one_and_starts_the_next(tmp_path):
    detaches = at_the_start("os.system('setsid sleep 999 &')")
    until_go = ("time.sleep(0.05)", "time.sleep(0.05)\n        if os.path.exists('../go'): os._exit(0)")
    prepare(tmp_path / "hangs", detaches)
    prepare(tmp_path / "beside", *ENDLESS, until_go)
    prepare(tmp_path / "next", (HANGS, "False"))
    sweep = (
        f"{job_in('beside')} > beside.log & {job_in('hangs')}; {job_in('next')}; echo next $?; wait $!; echo beside $?"
    )
    with script(sweep, tmp_path) as job:
        job.wait_for("next 0")
        job.wait_for("Ended the job (9 processes)")
        (tmp_path / "go").touch()
        job.finish(status=124)
        assert job.processes() == []
    assert "beside 0" in job.log and DIAGNOSIS in job.log.splitlines()[-1]
    assert outcome(tmp_path) == ("hung", "hang", None)


def test_every_hang_of_a_sweep_is_ended_and_kept(tmp_path):
    prepare(tmp_path / "one")
    prepare(tmp_path / "two")
    env = {"XDG_STATE_HOME": str(tmp_path)}
    with script(f"{job_in('one')} & {job_in('two')} & wait", tmp_path, env=env) as job:
        job.finish(status=124)
        assert job.processes() == []
    assert job.log.count("Ended the job (5 processes)") == len(list(tmp_path.glob("hangdoc/*.json"))) == 2


@pytest.mark.parametrize(
    ("beside", "left"),
    [(f"{job_in('beside')} > /dev/null", 6), ("python -c 'while True: pass'", 1)],
    ids=["job", "work"],
)
def test_what_is_well_outlives_a_script_that_does_not_wait_for_it(beside, left, tmp_path):
    """The idle helper stays for as long as a job may need it."""
    prepare(tmp_path / "hangs")
    prepare(tmp_path / "beside", *ENDLESS)
    with script(f"sleep 999 & {beside} & {job_in('hangs')}; exit", tmp_path) as job:
        job.finish(status=124)
        assert len(job.processes()) == left


def test_server_stays_for_the_next_job_of_the_script(tmp_path):
    servers.copy_to(tmp_path)
    prepare(tmp_path, *servers.asking("by_urllib"))
    server = shlex.join(servers.command("threads", "stuck"))
    text = f"{server} & until [ -s address ]; do sleep 0.05; done; {job_in('.')}; sleep 4; kill -0 $! && echo it stayed"
    with script(text, tmp_path, "--stall", 4) as job:
        job.finish(60, status=124)
        assert job.processes() == []
    assert "it stayed" in job.log


def test_ray_group_is_ended_alone_while_its_driver_has_another(tmp_path):
    workers = [*standin_ray.group("a", 1, 10, "stuck"), *standin_ray.group("b", 1, 11, "stuck")]
    standin_ray.prepare(tmp_path, workers)
    with standin_ray.driver(tmp_path, 1, "./raylet", prefix=[*RUN, "--stall", 2, "--"]) as job:
        job.finish(60, status=124)
        assert job.processes() == []
    assert job.log.count("Ended the job") == 2 and "Ended the job (2 processes)" in job.log


@pytest.mark.patient
def test_parent_that_waits_for_the_results_of_its_ranks_is_ended_too(tmp_path):
    (tmp_path / "spawns.py").write_text(SPAWNS)
    with started([*RUN, "--stall", 4, "--", sys.executable, "spawns.py"], tmp_path) as job:
        job.finish(60, status=124)
        assert job.processes() == []
    assert "Ended what still waited" in job.log


SPAWNS = """
import multiprocessing, time
import torch.multiprocessing

def rank(number, results):
    time.sleep(999)

if __name__ == "__main__":
    results = multiprocessing.get_context("spawn").Queue()
    ranks = torch.multiprocessing.spawn(rank, [results], 2, join=False)
    results.get()
"""


@pytest.mark.patient
@pytest.mark.parametrize(("hangs", "status"), [(1, 0), (2, 124)], ids=["recovers", "hangs-again"])
def test_launcher_uses_its_restart(hangs, status, tmp_path):
    """A real torchrun, whose ranks take SIGTERM for a request to finish."""
    attempt = "os.environ['TORCHELASTIC_RESTART_COUNT']"
    finishes = at_the_start("import signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(0))")
    prepare(tmp_path, (HANGS, f"{HANGS} and int({attempt}) < {hangs}"), finishes)
    (tmp_path / "rank.sh").write_text(
        "mkdir -p $TORCHELASTIC_RESTART_COUNT\nDEMO_FOLDER=$TORCHELASTIC_RESTART_COUNT exec python -u train.py\n"
    )
    torchrun = [*launcher_command("torchrun", 4), "--max-restarts", 1, "--no-python", "sh", "rank.sh"]
    with started([*RUN, "--", *torchrun], tmp_path) as job:
        job.finish(120, status=status)
        assert job.processes() == []
    assert job.log.count("HUNG at step") == hangs and job.log.count("has a restart left") == 1
    assert outcome(tmp_path) == (("hung", "hang", None) if status else ("finished", "job", 0))
    assert status or job.log.count("step 5 done") == 4
    assert DIAGNOSIS in " ".join(json.loads((tmp_path / "report.json").read_text())["notes"])


@machine.needs_root
def test_step_that_hangs_is_ended_and_its_script_goes_on(tmp_path):
    prepare(tmp_path)
    with slurm(tmp_path) as env, script("srun python torchrun 4 train.py; echo next step", tmp_path, env=env) as job:
        job.finish(60, status=124)
        wait_until(lambda: not job.processes())
    assert "next step" in job.log and DIAGNOSIS in job.log
