"""Real jobs on several hosts, reached through a real sshd and a real Slurm."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.cluster import cluster_of
from tests.support.jobs import BIN, HANGDOC, ON_CPU, hangdoc, started, wait_until
from tests.support.scenarios import BY_NAME
from tests.support.scenarios.scenario import copy_jobs
from tests.support.slurm import slurm

pytestmark = [pytest.mark.live, pytest.mark.patient]


def assert_rank_3_skipped_the_encoder(report):
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["confidence"]) == ("hung", "zero3-divergent-module", "high")
    assert (finding["suspect_ranks"], finding["suspect_hosts"], finding["fault"]) == ([3], [], "code")
    assert (finding["modules"], finding["step"]) == (["trunk.ears", "trunk.bridge"], 3)
    assert finding["location"]["line"] == BY_NAME["speech"].line and finding["fixes"][0]["edits"]
    assert [rank["host"] for rank in report["ranks"]] == ["node0", "node0", "node1", "node1"]
    assert report["missing_ranks"] == report["unread_hosts"] == []


def test_zero3_divergence_on_the_far_node_of_a_slurm_job(tmp_path):
    copy_jobs(tmp_path)
    torchrun = f"{BIN}/torchrun --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID --master-addr node0"
    (tmp_path / "node.sh").write_text(f"exec {torchrun} speech_fusion.py --odd 3\n")
    (tmp_path / "job.sh").write_text("#!/bin/sh\nsrun sh node.sh\n")
    with cluster_of(2, tmp_path / "cluster") as cluster, slurm(cluster.folder, cluster) as env:
        sbatch = [*cluster.on("login"), "sbatch", "--parsable", "-N2", "--exclusive", "-o", "log", "job.sh"]
        given = os.environ | ON_CPU | env | {"GLOO_SOCKET_IFNAME": "eth0"}
        job = subprocess.run(sbatch, cwd=tmp_path, env=given, capture_output=True, text=True, check=True).stdout.strip()
        log = tmp_path / "log"
        wait_until(lambda: log.exists() and log.read_text().count("step 3\n") == 4, 400, log.read_text)
        assert_rank_3_skipped_the_encoder(cluster.dump_at_rest("--slurm", job, env=env))
        assert_rank_3_skipped_the_encoder(cluster.dump("--hostfile", "-", input="node0 slots=2\nnode1 slots=2\n"))

        saved = [tmp_path / f"{name}.json" for name in cluster.names]
        for name, file in zip(cluster.names, saved, strict=True):
            alone = json.loads(hangdoc("dump", "--json", "--save", file, prefix=cluster.on(name)).stdout)
            assert f"See the job's other hosts too: hangdoc dump --slurm {job}" in alone["next_steps"]
        assert_rank_3_skipped_the_encoder(json.loads(hangdoc("analyze", "--json", *saved).stdout))

        watched = cluster.hangdoc("watch", "--slurm", job, "--kill", "--json", env=env)
        assert watched.returncode == 3, watched.stderr
        assert_rank_3_skipped_the_encoder(json.loads(watched.stdout))
        wait_until(lambda: not any(cluster.running(name, "speech_fusion.py") for name in cluster.names))
        wait_until(lambda: "is not running" in cluster.hangdoc("dump", "--slurm", job, env=env).stderr, 60)


def test_cut_link_and_then_a_dead_host(tmp_path):
    copy_jobs(tmp_path)
    with cluster_of(3, tmp_path / "cluster") as cluster, ExitStack() as nodes:
        script = [sys.executable, tmp_path / "rank_troubles.py", "--trouble", "pause"]
        meeting = {"WORLD_SIZE": "3", "MASTER_ADDR": "node0", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eth0"}
        ranks = [
            nodes.enter_context(started([*cluster.on(name), *script], tmp_path, meeting | {"RANK": str(rank)}))
            for rank, name in enumerate(cluster.names)
        ]
        for rank in ranks:
            rank.wait_for("step 3\n")
        cluster.cut_from_its_peers("node1")
        (cluster.folder / "go").touch()

        def cut():
            found = cluster.dump("--hosts", "node[0-2]")["findings"]
            return found and found[0]["suspect_ranks"] == [1] and found[0]  # once every host has sent again

        finding = wait_until(cut, 120, "the cut link")
        assert (finding["id"], finding["confidence"]) == ("transport-stall", "high")
        assert (finding["lies_in"], finding["exclude_hosts"]) == ("host", "node1")

        alone = json.loads(hangdoc("dump", "--json", prefix=cluster.on("node0")).stdout)
        printed = next(step for step in alone["next_steps"] if "other hosts" in step).partition(": hangdoc ")[2]
        again = hangdoc(*shlex.split(printed), "--json", prefix=cluster.on("node0"), env=os.environ | cluster.env)
        assert [rank["rank"] for rank in json.loads(again.stdout)["ranks"]] == [0, 2]  # node1 is cut off from it

        cluster.power_off("node1")
        report = cluster.dump("--hosts", "node[0-2]", "--host-timeout", 15)
    assert (report["verdict"], report["missing_ranks"]) == ("waiting", [1])
    assert [(host["host"], host["ranks"]) for host in report["unread_hosts"]] == [("node1", [1])]
    finding = report["findings"][0]
    assert (finding["id"], finding["suspect_ranks"], finding["exclude_hosts"]) == ("rank-died", [1], "node1")
    assert "high" not in [each["confidence"] for each in report["findings"]]


def test_run_on_each_node_of_a_slurm_job_gives_one_report(tmp_path):
    copy_jobs(tmp_path)
    with cluster_of(2, tmp_path / "cluster") as cluster, slurm(cluster.folder, cluster) as env:
        torchrun = f"{BIN}/torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr node0"
        (tmp_path / "node.sh").write_text(f"exec {torchrun} plain_mismatch.py\n")
        run = [*HANGDOC, "run", "--share", tmp_path / "share", "--report", tmp_path / "report.json", "--"]
        srun = [*cluster.on("login"), "srun", "-N2", "--kill-on-bad-exit", *run, "sh", "node.sh"]
        with started(srun, tmp_path, env | {"GLOO_SOCKET_IFNAME": "eth0"}) as job:
            wait_until(lambda: job.process.poll() is not None, 300, lambda: job.log)
            assert job.process.returncode == 124
            assert job.log.count("2 ranks on 2 hosts") == 1, job.log
        assert not any(cluster.running(name, "plain_mismatch.py") for name in cluster.names)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["ended_by"]) == ("hung", "hang")
    assert report["findings"][0]["id"] == BY_NAME["mismatch"].finding
    assert [rank["host"] for rank in report["ranks"]] == ["node0", "node1"]
