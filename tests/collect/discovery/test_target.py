"""Process trees made by hand. The real launchers are in tests/collect/discovery/test_launchers.py."""

import subprocess
import sys

import pytest

from hangdoc.collect.discovery import environment, table
from hangdoc.collect.discovery.table import Process, Table, _python_program
from hangdoc.collect.system.procfs import Stat

BASE = 2**23  # above any real PID


def process(pid, parent, program="train.py", forked=False, state="S", **variables):
    stat = Stat(program, state, BASE + parent, 0, forked, 0, 0, pid)
    is_python = program.endswith(".py") or program == "torchrun"
    return Process(
        BASE + pid, stat, program, is_python, environment={name: str(value) for name, value in variables.items()}
    )


def torch(rank, world=2, port=1, **more):
    return {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": world,
        "MASTER_PORT": port,
        **more,
    }


def jobs(*processes):
    found = environment.find(Table(list(processes)))
    return sorted([(member.rank, member.process.pid - BASE) for member in job.members] for job in found)


LAUNCHED = [(1, 0, "torchrun", {}), (2, 1, "train.py", torch(0)), (3, 1, "train.py", torch(1))]


def launched():
    return [process(pid, parent, program, **variables) for pid, parent, program, variables in LAUNCHED]


@pytest.mark.parametrize(
    "extra",
    [
        process(9, 2, forked=True, **torch(0)),
        process(9, 2, "helper.py", **torch(0)),
        process(9, 2, "server.py", **torch(0, world=1, port=7)),
        process(9, 0, forked=True, **torch(1)),
        process(9, 0, "helper.py", **torch(1)),
    ],
    ids=["worker", "helper", "helper-with-a-rank-of-its-own", "orphaned-worker", "orphaned-helper"],
)
def test_children_are_not_ranks(extra):
    assert jobs(*launched(), extra) == [[(0, 2), (1, 3)]]


def test_two_launchers_with_equal_variables_are_two_jobs():
    second = [process(11, 0, "torchrun"), process(12, 11, **torch(0)), process(13, 11, **torch(1))]
    assert jobs(*launched(), *second) == [[(0, 2), (1, 3)], [(0, 12), (1, 13)]]


def test_two_damaged_jobs_do_not_make_a_whole_one():
    one, other = (
        [process(1, 0, "torchrun"), process(2, 1, **torch(0))],
        [process(11, 0, "torchrun"), process(13, 11, **torch(1))],
    )
    assert jobs(*one, *other) == [[(0, 2)], [(1, 13)]]


def test_jobs_started_by_hand_from_one_shell():
    by_port = [
        process(2 + rank + port, 1, RANK=rank, WORLD_SIZE=2, MASTER_PORT=port) for port in (10, 20) for rank in (0, 1)
    ]
    assert jobs(process(1, 0, "bash"), *by_port) == [[(0, 12), (1, 13)], [(0, 22), (1, 23)]]
    mixed = [
        process(2 + n, 1, name, RANK=n // 2, WORLD_SIZE=2) for n, name in enumerate(["a.py", "b.py", "b.py", "a.py"])
    ]
    assert jobs(process(1, 0, "bash"), *mixed) == [[(0, 2), (1, 5)], [(0, 3), (1, 4)]]


def test_ranks_started_by_hand_in_two_terminals():
    ranks = [process(3 + rank, 1 + rank, RANK=rank, WORLD_SIZE=2, MASTER_PORT=5) for rank in (0, 1)]
    assert jobs(process(1, 0, "bash"), process(2, 0, "bash"), *ranks) == [[(0, 3), (1, 4)]]


@pytest.mark.parametrize("own", [torch(0, world=1), torch(0)], ids=["other-variables", "those-of-rank-0"])
def test_launcher_of_the_users_own_that_carries_a_rank(own):
    tree = [process(5, 0, "bash", **own), process(1, 5, "start.py", **own), *launched()[1:]]
    assert jobs(*tree) == [[(0, 2), (1, 3)]]


def test_batch_script_is_no_rank():
    assert jobs(process(2, 1, SLURM_PROCID=0, SLURM_NTASKS=8, ENVIRONMENT="BATCH")) == []
    assert jobs(*(process(2 + n, 1, SLURM_PROCID=n, SLURM_NTASKS=2) for n in (0, 1))) == [[(0, 2), (1, 3)]]


def test_rank_whose_title_overwrote_its_environment_is_not_dead():
    assert jobs(*launched()[:2], process(3, 1)) == [[(0, 2), (1, 3)]]


def test_zombie_is_expected_and_absent():
    (job,) = environment.find(Table([*launched()[:2], process(3, 1, state="Z")]))
    assert (job.ranks, job.expected_here) == ({0}, {0, 1})


def test_second_host_expects_only_its_own_ranks():
    ranks = [process(2 + local, 1, RANK=4 + local, LOCAL_RANK=local, WORLD_SIZE=8, LOCAL_SIZE=2) for local in (0, 1)]
    (job,) = environment.find(Table([process(1, 0, "torchrun"), *ranks]))
    assert (job.world_size, job.expected_here) == (8, {4, 5})


@pytest.mark.parametrize("rank", ["", "-1", "two", "2", "٣", "9" * 5000])
def test_nonsense_is_no_rank(rank):
    assert jobs(process(2, 1, RANK=rank, WORLD_SIZE=2)) == []


@pytest.mark.parametrize(
    ("arguments", "program"),
    [
        ("-u /a/train.py --token sesame", "train.py"),
        ("-W ignore -X dev -m torch.distributed.run x", "torch.distributed.run"),
        ("-umdeepspeed.launcher.launch", "deepspeed.launcher.launch"),
        ("-c sesame", "python"),
        ("-uc sesame", "python"),
        ("- sesame", "python"),
    ],
)
def test_only_the_program_is_kept_of_a_command_line(arguments, program):
    assert _python_program(arguments.split()) == program


def test_a_python_whose_details_were_not_read_in_time_may_still_be_a_rank(monkeypatch):
    monkeypatch.setattr(table, "_describe", lambda process: None)
    with subprocess.Popen(
        [sys.executable, "-c", "print(); input()"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        found = table.scan().by_pid[child.pid]
        child.communicate(b"\n")
    assert (found.is_python, found.environment) == (True, None)
