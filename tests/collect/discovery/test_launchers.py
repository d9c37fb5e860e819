"""Discovery beneath the real launchers. Each rank has a DataLoader worker and a helper that inherit its variables."""

import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hangdoc.collect.discovery.target import find_job
from tests.support.jobs import BIN, JOBS, dump_at_rest, dump_json, free_port, hangdoc, launcher_command, started
from tests.support.machine import needs_root, program
from tests.support.slurm import slurm

pytestmark = [pytest.mark.live, pytest.mark.patient]


def script(folder, *arguments):
    return [JOBS / "any_launcher.py", "--store", folder / f"store{free_port()}", *arguments]


def shell(command, form="{}; true"):
    return ["bash", "-c", form.format(shlex.join(map(str, command)))]


def ranks_of(job, log=None):
    if log is None:
        job.wait_for("step 0", 2)
    found = re.findall(r"rank (\d): pid (\d+) helper (\d+)", log or job.log)
    return {int(rank): (int(pid), int(helper)) for rank, pid, helper in found}


def assert_found(report, ranks):
    assert {rank["rank"]: rank["pid"] for rank in report["ranks"]} == {rank: pid for rank, (pid, _) in ranks.items()}
    assert (report["verdict"], report["world_size"], report["missing_ranks"]) == ("hung", 2, [])
    for rank in report["ranks"]:
        assert ranks[rank["rank"]][1] in [child["pid"] for child in rank["children"]]
        assert len(rank["children"]) >= 2


def assert_leads_to(pid, ranks):
    """Discovery alone. What follows it does not depend on the way in."""
    job = find_job(pid, all_ranks=True)
    assert {each.rank: each.process.pid for each in job.members} == {rank: pid for rank, (pid, _) in ranks.items()}
    assert job.world_size == 2


def _torchrun(folder):
    return [*launcher_command("torchrun", 2), *script(folder)]


def _port():
    return ["--master_port", free_port()]


COMMANDS = {
    "torchrun": _torchrun,
    "torch.distributed.launch": lambda folder: [
        sys.executable,
        "-m",
        "torch.distributed.launch",
        "--nproc_per_node",
        2,
        *_port(),
        *script(folder),
    ],
    "deepspeed": lambda folder: [*launcher_command("deepspeed", 2), *script(folder)],
    "accelerate": lambda folder: [
        BIN / "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
        *script(folder),
    ],
    "openmpi": lambda folder: [
        program("mpirun.openmpi"),
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        2,
        sys.executable,
        *script(folder, "--rank-from", "OMPI_COMM_WORLD_RANK"),
    ],
    "mpich": lambda folder: [
        program("mpirun.mpich"),
        "-n",
        2,
        sys.executable,
        *script(folder, "--rank-from", "PMI_RANK"),
    ],
    "spawn": lambda folder: [sys.executable, *script(folder, "--spawn", 2)],
    "fork": lambda folder: [sys.executable, *script(folder, "--spawn", 2, "--method", "fork")],
    "wrapper-script-per-rank": lambda folder: [
        *launcher_command("torchrun", 2),
        "--no-python",
        *shell([sys.executable, *script(folder)]),
    ],
}
BENEATH_A_RANK = ["torchrun", "openmpi", "spawn"]


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in BENEATH_A_RANK])
def test_from_the_launcher_and_from_a_rank(name, tmp_path):
    with started(COMMANDS[name](tmp_path), tmp_path) as job:
        ranks = ranks_of(job)
        assert_found(dump_at_rest(job.pid), ranks)
        assert_leads_to(ranks[1][0], ranks)


@pytest.mark.parametrize("name", BENEATH_A_RANK)
def test_shell_above_that_carries_a_rank_of_its_own(name, tmp_path):
    """As a Kubernetes operator sets them, for the pod."""
    with started(shell(COMMANDS[name](tmp_path)), tmp_path, {"RANK": "0", "WORLD_SIZE": "1"}) as job:
        ranks = ranks_of(job)
        assert_found(dump_at_rest(job.pid), ranks)
        (launcher,) = psutil.Process(job.pid).children()
        for pid in (launcher.pid, ranks[1][0]):
            assert_leads_to(pid, ranks)


@pytest.mark.alone
def test_from_tee_a_worker_one_rank_and_nothing(tmp_path):
    with started(shell(_torchrun(tmp_path), '{} 2>&1 | cat | tee copy.log & echo "last $!"; wait'), tmp_path) as job:
        ranks = ranks_of(job)
        tee = int(re.search(r"last (\d+)", job.log)[1])
        assert psutil.Process(tee).name() == "tee"
        assert_found(dump_at_rest("--all-ranks"), ranks)
        for pid in (tee, ranks[0][1]):
            assert_leads_to(pid, ranks)
        alone = dump_json(ranks[1][0])
    assert ([rank["rank"] for rank in alone["ranks"]], alone["missing_ranks"]) == ([1], [0])
    assert alone["verdict"] == "inconclusive"
    assert alone["next_steps"] == [f"Look at the whole job: hangdoc dump {ranks[1][0]} --all-ranks"]


@pytest.mark.alone
def test_two_jobs_are_listed_and_never_mixed(tmp_path):
    with started(_torchrun(tmp_path), tmp_path) as one, started(COMMANDS["spawn"](tmp_path), tmp_path) as other:
        ranks = {job.pid: ranks_of(job) for job in (one, other)}
        done = hangdoc("dump", "--all-ranks")
        assert (done.returncode, done.stdout) == (2, "")
        offered = re.findall(r"hangdoc dump (\d+) --all-ranks +# any_launcher.py, 2 ranks", done.stderr)
        with ThreadPoolExecutor() as pool:
            dumps = pool.map(lambda pid: dump_at_rest(pid, "--all-ranks"), offered)
        reports = {report["ranks"][0]["pid"]: report for report in dumps}
    assert len(offered) == 2
    for expected in ranks.values():
        assert_found(reports[expected[0][0]], expected)


def test_two_nodes_on_one_machine_are_one_job(tmp_path):
    port, job_script = free_port(), script(tmp_path)

    def node(number):
        options = ["--nnodes", 2, "--node-rank", number, "--master-addr", "127.0.0.1", "--master-port", port]
        return started([BIN / "torchrun", *options, *job_script], tmp_path)

    with node(0) as first, node(1) as second:
        for each in (first, second):
            each.wait_for("step 0")
        assert_found(dump_at_rest(second.pid), ranks_of(first, first.log + second.log))


@needs_root
@pytest.mark.parametrize("inner", ["tasks", "torchrun"])
def test_srun(inner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    tasks = ["-n", 2, sys.executable, *script(folder, "--rank-from", "SLURM_PROCID")]
    command = [program("srun"), "--unbuffered", *(tasks if inner == "tasks" else ["-n", 1, *_torchrun(folder)])]
    with slurm(folder) as env, started(command, folder, env) as job:
        ranks = ranks_of(job)
        assert_found(dump_at_rest(job.pid), ranks)
        assert_leads_to(ranks[0][0], ranks)
