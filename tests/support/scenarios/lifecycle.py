"""A rank that never joins, dies, stops, prompts, is busy, is cut off or does not exit."""

import re
import shlex
import sys
from contextlib import contextmanager

import psutil

from hangdoc.collect.system import tcp
from tests.support import network
from tests.support.jobs import free_port, is_alive, started, wait_until
from tests.support.scenarios.scenario import STEP_IS_LOST, Scenario
from tests.support.warm import forked

DIED, STOPPED, PROMPT, BUSY = "rank-died", "rank-stopped", "debugger-prompt", "busy-rank"
TEARDOWN, RENDEZVOUS, TRANSPORT = "teardown-hang", "rendezvous-incomplete", "transport-stall"


def _exported(folder):
    file = folder / "exported"
    return dict(re.findall(r"export (\w+)=(\S+)", file.read_text())) if file.exists() else {}


def _export(report, folder):
    (folder / "exported").write_text(report.partition("\nFix\n")[2].partition("\n  2. ")[0])


def world_of_four(scenario, folder):
    env = {**scenario.env, "WORLD_SIZE": "4", **_exported(folder)}
    return forked(scenario.command.split(), scenario.ranks, folder, "torch", env)


def by_hand(scenario, folder, settings, prefix=lambda rank: []):
    """From a shell, with no launcher."""
    lines = []
    for rank in range(scenario.ranks):
        given = {"RANK": rank, "WORLD_SIZE": scenario.ranks, **settings(rank), **_exported(folder)}
        command = ["env", *(f"{name}={value}" for name, value in given.items()), *prefix(rank), sys.executable]
        lines.append(f"{shlex.join([*command, *scenario.command.split()])} &")
    return started(["bash", "-c", "\n".join([*lines, "wait"])], folder, scenario.env)


def two_ports(scenario, folder):
    usual = free_port()
    other = wait_until(lambda: (port := free_port()) != usual and port)
    ports = {rank: other if rank in scenario.suspects else usual for rank in range(scenario.ranks)}
    return by_hand(scenario, folder, lambda rank: {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ports[rank]})


@contextmanager
def three_hosts(scenario, folder):
    with network.hosts(scenario.ranks) as hosts:
        settings = {"MASTER_ADDR": hosts.address(0), "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
        with by_hand(scenario, folder, lambda rank: settings, hosts.on) as job:
            job.network = hosts
            yield job


def _cut_rank_1(job, folder):
    job.wait_for("step 3\n", 3)
    job.network.cut(1)
    (folder / "go").touch()
    pids = [rank.pid for rank in psutil.Process(job.pid).children()]

    def retried():
        return [entry for pid in pids for entry in tcp.Tables().of(pid) if entry.retries > 2]

    wait_until(lambda: len({entry.local[0] for entry in retried()}) == 3, what="every host to send again")


def _all_are_joining(job, folder):
    job.wait_for("joining", 3)


def _the_others_have_left(job, folder):
    job.wait_for("finished", 3)

    def left():
        return sum(is_alive(each.pid) for each in psutil.Process(job.pid).children()) == 1

    wait_until(left, what="the other ranks to exit")


def _trouble(trouble, finding, marker, strategy="ddp", **more):
    name = f"rank-{trouble}" + (f"-{strategy}" if strategy != "ddp" else "")
    command = f"rank_troubles.py --trouble {trouble} --strategy {strategy}"
    defaults = {"imports": "deepspeed" if strategy == "zero3" else "torch", "verdict": "waiting"}
    return Scenario(name, command, 3, finding, [1], marker=marker, **{**defaults, **more})


def _in_zero3(trouble, marker, **more):
    command = f"zero3_lookalikes.py --trouble {trouble} --prefetch 0 --reuse 0"
    return Scenario(f"lookalike-{trouble}", command, 3, BUSY, [1], marker=marker, verdict="waiting", **more)


def _exit(trouble, finding, marker, **more):
    command = f"slow_exit.py --trouble {trouble}"
    return Scenario(f"exit-{trouble}", command, 3, finding, [1], marker=marker, imports="torch", **more)


def _join(name, finding, suspects, trouble="none", **more):
    defaults = {"marker": "joins", "step": None, "imports": "torch", "ready": _all_are_joining}
    return Scenario(f"join-{name}", f"late_join.py --trouble {trouble}", 3, finding, suspects, **{**defaults, **more})


_GONE = {"verdict": "hung", "missing": [1]}
_ENDED = {"verdict": "inconclusive", "step": None, "missing": [0, 2], "fix": "daemon", "ready": _the_others_have_left}

SCENARIOS = [
    _trouble(
        "crash",
        DIED,
        "raises",
        says=(r"died of ValueError \(bad sample 2 in …\)", "status 1", "forked"),
        **_GONE,
        on_nccl=STEP_IS_LOST,
    ),
    _trouble("crash", DIED, "raises", "zero3", **_GONE),
    _trouble("kill", DIED, None, "fsdp", says=("killed by SIGKILL",), **_GONE),
    _trouble(
        "cleanup",
        DIED,
        "raises",
        verdict="hung",
        says=("`finally` block, in barrier",),
        unlike=(TEARDOWN,),
        on_nccl=STEP_IS_LOST,
    ),
    _exit(
        "failed",
        DIED,
        "fails",
        verdict="waiting",
        launchers=("fork", "torchrun"),
        says=("raised RuntimeError",),
        on_nccl=STEP_IS_LOST,
    ),
    _trouble("stop", STOPPED, "stops", "zero3", says=("by SIGSTOP",), unlike=(DIED, TRANSPORT)),
    _trouble("stop", STOPPED, "stops", "fsdp"),
    _trouble("debug", PROMPT, "breaks", "zero3", fix="Remove", unlike=(STOPPED, BUSY)),
    _trouble("ask", PROMPT, "asks", "fsdp", fix="Remove"),
    _trouble("inspect", PROMPT, "inspects", fix="Remove"),
    _trouble("nap", BUSY, "naps", fix="Remove the sleep", unlike=(PROMPT, STOPPED)),
    _trouble("poll", BUSY, "polls", "fsdp2", says=("only polls",), on_nccl=STEP_IS_LOST),
    _trouble("recover", BUSY, "recovers", unlike=(DIED,)),
    Scenario(
        "rank-delegates",
        "scoring_child.py",
        3,
        BUSY,
        [1],
        marker="delegates",
        verdict="waiting",
        imports="torch",
        says=("its child", "a child process works"),
        unlike=("blocking-io",),
    ),
    _in_zero3("sleep", "sleeps"),
    _in_zero3("compute", "computes"),
    _in_zero3("switch", "sleeps"),
    _exit("thread", TEARDOWN, "lingers", says=(r"the thread of report_usage\(\)",), unlike=(DIED,), **_ENDED),
    _exit("child", TEARDOWN, "serves", says=(r"child process \d+",), **_ENDED),
    _join("late", BUSY, [1], "prepare", marker="prepares", verdict="waiting", unlike=(RENDEZVOUS,)),
    _join(
        "too-few",
        RENDEZVOUS,
        [3],
        verdict="waiting",
        missing=[3],
        launchers=(world_of_four,),
        says=("Only 3 of 4 ranks", "of this job, listens"),
        fix="world size",
        mend=_export,
    ),
    _join(
        "other-port",
        RENDEZVOUS,
        [1],
        verdict="inconclusive",
        launchers=(two_ports,),
        says=("disagree on MASTER_PORT", "Nothing listens"),
        fix="MASTER_PORT",
        mend=_export,
    ),
    _trouble(
        "pause",
        TRANSPORT,
        None,
        verdict="inconclusive",
        launchers=(three_hosts,),
        ready=_cut_rank_1,
        gloo_only="the test bed's ranks trade files, so a cut link does not part them",
        says=("between rank 1 and the others", "unacknowledged"),
    ),
]
