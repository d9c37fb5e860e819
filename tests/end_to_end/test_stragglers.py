"""Slow ranks in real jobs. benchmarks/stragglers has many more."""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import pytest

from benchmarks.stragglers.plan import Plan
from benchmarks.stragglers.running import training
from tests import testbed
from tests.end_to_end.test_device_fault import TAKES_THE_CARDS
from tests.support import machine
from tests.support.agent import closed_to_ptrace
from tests.support.cluster import cluster_of
from tests.support.gpu import pretend_gpu
from tests.support.jobs import HANGDOC, dump_json, started
from tests.support.standin import ENDLESS, rank_processes, standin

pytestmark = [pytest.mark.live, pytest.mark.light]

CRAWLS = [*ENDLESS, ("time.sleep(0.05)", "time.sleep(0.25 if rank == 2 else 0.05)")]


@dataclass
class Job:
    plan: Plan
    finding: str | None = "straggler"
    unlike: tuple = ()
    fix: bool = False  # it is run again with its ranks evened out


JOBS = [
    Job(Plan("longer-samples", "gloo", "ddp", world=3, step=0.1, rank=1, excess=1), fix=True),
    Job(Plan("getitem", "nccl", "plain", world=2, step=0.1, rank=0, excess=1)),
    Job(Plan("logging", "gloo", "plain", world=3, step=0.1), None, ("straggler",)),
]


def findings_of(plan, folder):
    with training(plan, folder) as (job, truth):
        report = dump_json(job.pid, "--seconds", 4, prefix=testbed.prefix(folder))
    assert report["verdict"] == "progressing"
    return report["findings"], truth


@pytest.mark.alone
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.plan.kind)
def test_real_job(job, tmp_path):
    findings, truth = findings_of(job.plan, tmp_path / "job")
    assert [each["id"] for each in findings] == [job.finding] * bool(job.finding)
    for finding in findings:
        assert finding["suspect_ranks"] == truth.ranks and finding["location"]["line"] in truth.lines
    if job.fix:
        assert findings_of(replace(job.plan, excess=0), tmp_path / "even")[0] == []


def test_dump_looks_longer_by_itself(tmp_path):
    with standin(tmp_path, *CRAWLS) as job:
        (finding,) = dump_json(job.pid)["findings"]
    assert (finding["id"], finding["suspect_ranks"], finding["fault"]) == ("straggler", [2], "code")


@machine.needs_root
def test_run_says_it_once_and_keeps_it_for_its_report_and_a_dump_without_ptrace_agrees(tmp_path):
    denied = machine.WITHOUT_PTRACE
    run = [*denied, *HANGDOC, "run", "--report", tmp_path / "report.json", "--"]
    ends = ("        engine.step();", "        os.path.exists('stop') and os._exit(0); engine.step();")
    with standin(tmp_path, *CRAWLS, ends, prefix=run, env=closed_to_ptrace(tmp_path)) as job:
        (finding,) = dump_json(job.pid, "--seconds", 6, prefix=denied)["findings"]
        job.wait_for("straggler: Rank 2 is last", seconds=120)
        (tmp_path / "stop").touch()
        job.finish(60)
    assert job.log.count("straggler") == 1
    (kept,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert kept["suspect_ranks"] == finding["suspect_ranks"] == [2] and kept["location"] == finding["location"]


@machine.needs_root
def test_slow_rank_on_another_host(tmp_path):
    with cluster_of(2, tmp_path / "cluster") as cluster, cluster.standin(tmp_path, *CRAWLS):
        (finding,) = cluster.dump("--hosts", "node[0-1]", "--seconds", 6, "--host-timeout", 10)["findings"]
        assert (finding["suspect_ranks"], finding["suspect_hosts"]) == ([2], [])


@machine.needs_root
@pytest.mark.exhaustive
def test_watch_of_several_hosts_says_it(tmp_path):
    with (
        cluster_of(2, tmp_path / "cluster") as cluster,
        cluster.standin(tmp_path, *CRAWLS),
        started(cluster.command("watch", "--hosts", "node[0-1]"), tmp_path, cluster.env) as watch,
    ):
        watch.wait_for("straggler: Rank 2 is last", seconds=240)


def test_throttled_card(tmp_path):
    with pretend_gpu(tmp_path) as gpu, standin(tmp_path, TAKES_THE_CARDS, *CRAWLS) as job:
        for card, rank in enumerate(rank_processes(job)):
            gpu.set(
                card, users=[rank.pid], load=[60, 0], clock=[1100 if card == 2 else 1980], throttle=[0x44 * (card == 2)]
            )
        (finding,) = json.loads(gpu.hangdoc("dump", job.pid, "--seconds", 6, "--json"))["findings"]
    assert "1100 MHz, against 1980: it is too hot" in finding["summary"]
    assert (finding["suspect_ranks"], finding["fault"], finding["suspect_hosts"]) == (
        [2],
        "machine",
        [os.uname().nodename],
    )


@pytest.mark.alone
@pytest.mark.exhaustive
def test_rank_that_shares_its_core(tmp_path):
    spin = partial(started, ["taskset", "-c", 1, "sh", "-c", "while :; do :; done"], tmp_path)
    with standin(tmp_path, *ENDLESS, ("time.sleep(0.05)", "sum(range(3 * 10**6))")) as job, ExitStack() as hogs:
        for number, rank in enumerate(rank_processes(job)):
            rank.cpu_affinity([int(number == 3)])
        for _ in range(6):
            hogs.enter_context(spin())
        (finding,) = dump_json(job.pid, "--seconds", 10)["findings"]
    assert finding["suspect_ranks"] == [3] and "has no core" in finding["summary"]
