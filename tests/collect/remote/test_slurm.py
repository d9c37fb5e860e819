"""`--slurm` on a real Slurm, for allocations that are more than a number of like nodes."""

import os
import subprocess

import pytest

from hangdoc.collect.remote import routes, slurm
from tests.support.cluster import cluster_of
from tests.support.jobs import wait_until
from tests.support.slurm import slurm as running_slurm

pytestmark = [pytest.mark.live, pytest.mark.alone]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with cluster_of(3, tmp_path_factory.mktemp("cluster")) as cluster, running_slurm(cluster.folder, cluster, 2) as env:
        for name in ("squeue", "scontrol", "srun", "sbatch", "scancel"):
            (tool := cluster.folder / "bin" / name).write_text(
                f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec {" ".join(map(str, cluster.on("login")))} {name} "$@"\n'
            )
            tool.chmod(0o755)
        yield cluster, env | cluster.env


@pytest.fixture
def submit(site, monkeypatch):
    for name, value in site[1].items():
        monkeypatch.setenv(name, value)
    jobs = []

    def submit(request, running=1):
        command = ["sbatch", "--parsable", "-o", "/dev/null", *request.split()]
        jobs.append(job := subprocess.check_output(command, input="#!/bin/sh\nexec sleep 1000\n", text=True).strip())
        wait_until(lambda: subprocess.check_output(["squeue", "-ho%T", "-j", job]).count(b"RUNNING") == running, 60)
        return job

    yield submit
    subprocess.run(["scancel", *jobs], check=True)


def cards_of_our_steps(job):
    number, nodes = slurm.running_job(job)
    route = routes.Route(20, None, number, 'echo "$SLURMD_NODENAME=$CUDA_VISIBLE_DEVICES" #', nodes)
    commands = (route.command(batch, 0) for batch in route.batches(list(nodes)))
    return sorted(word for each in commands for word in subprocess.check_output(each, text=True, timeout=60).split())


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("-N3 --gpus=5", ["0", "0,1", "0,1"]),
        ("-N2 --gpus=a100:4", ["0,1", "0,1"]),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", ["0,1", "0,1"]),
        ("-N2 --gres=gpu:1", ["0", "0"]),
    ],
)
def test_step_gets_all_the_jobs_cards_on_each_node(submit, monkeypatch, asked, expected):
    job = submit(asked)
    for most in (routes.MOST_SRUNS, 1):
        monkeypatch.setattr(routes, "MOST_SRUNS", most)
        assert sorted(each.partition("=")[2] for each in cards_of_our_steps(job)) == expected


def test_heterogeneous_job_is_read_whole_or_by_its_part(site, submit, tmp_path):
    job = submit("-w node0 --gpus=1 : -w node[1-2] --gpus=4", running=2)
    first, second = ["node0=0"], ["node1=0,1", "node2=0,1"]
    names = (job, f"{job}+0", f"{job}+1", str(int(job) + 1))
    assert list(map(cards_of_our_steps, names)) == [first + second, first, second, second]
    with site[0].standin(tmp_path, each=1, env={"SLURM_JOB_ID": job}):
        report = site[0].dump("--slurm", job)
    assert [rank["host"] for rank in report["ranks"]] == ["node0", "node1", "node2"]


def test_users_default_filters_do_not_hide_the_job(submit, monkeypatch):
    job = submit("-w node1")
    for name in ("PARTITION", "ACCOUNT", "NAMES"):
        monkeypatch.setenv(f"SQUEUE_{name}", "another")
    assert slurm.running_job(job) == (int(job), {"node1": slurm.Share()})
    assert not slurm.has_ended(int(job))


def test_task_of_an_array_ends_although_its_siblings_run(submit):
    job = submit("--array=0-1", running=2)
    with pytest.raises(slurm.CannotLook, match="is an array"):
        slurm.running_job(job)
    assert slurm.running_job(f"{job}_1")[0] == int(job)
    subprocess.run(["scancel", f"{job}_1"], check=True)
    wait_until(lambda: slurm.has_ended(int(job)))
    assert not slurm.has_ended(slurm.running_job(f"{job}_0")[0])
