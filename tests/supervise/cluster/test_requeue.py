"""The batch script of docs/hosts.md, as it stands there, under a real Slurm."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, cluster_of
from tests.support.jobs import BIN, JOBS, ON_CPU, ROOT, wait_until
from tests.support.machine import AS_NOBODY
from tests.support.scenarios.scenario import copy_jobs
from tests.support.slurm import slurm
from tests.support.standin import prepare

pytestmark = [pytest.mark.live, pytest.mark.patient]

# A requeued job waits until its credential has expired.
QUICK = {"AuthInfo": "cred_expire=5", "KillWait": 5, "MessageTimeout": 5, "TCPTimeout": 1}
SIDE_BY_SIDE = {"SelectTypeParameters": "CR_CPU", "PartitionName": "all Nodes=ALL Default=YES OverSubscribe=FORCE:8"}
# In hangdoc's place. On the first node, it leaves the reports that were prepared for this try, and runs the job.
PREPARED = """#!/bin/bash
[ "$SLURM_NODEID" = 0 ] || exit 0
until [ "$1" = --share ]; do shift; done
cp "$SLURM_JOB_NAME-${SLURM_RESTART_COUNT:-0}"/* "$2"
until [ "$1" = -- ]; do shift; done
exec "${@:2}"
"""


def script():
    section = (ROOT / "docs" / "hosts.md").read_text().partition("## Requeue on a machine's fault")[2]
    return re.search(r"^```bash\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[1]


@dataclass
class Site:
    folder: Path
    cluster: Cluster
    env: dict

    def call(self, *command, env=None):
        command = [*self.cluster.on("login"), *map(str, command)]
        done = subprocess.run(command, cwd=self.folder, env=self.env | (env or {}), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *command, options=("-N3",), prefix=(), **env):
        sbatch = ["sbatch", "--parsable", "-o", "%j.log", *options, "requeue.sh"]
        return self.call(*prefix, *sbatch, *command, env={name: str(value) for name, value in env.items()})

    def log(self, job):
        file = self.folder / f"{job}.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def record(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job)))

    def outcome(self, job):
        """Its state, how often it was requeued, and its excluded hosts."""

        def ended():
            return (record := self.record(job))["JobState"] in ("COMPLETED", "FAILED") and record

        record = wait_until(ended, 300, lambda: f"the end of {self.record(job)}:\n{self.log(job)}")
        return record["JobState"], int(record["Restarts"]), record["ExcNodeList"].replace("(null)", "")

    def reports(self, job):
        return [json.loads(file.read_text()) for file in self.folder.glob(f"hangdoc-{job}-*/*.json")]


@contextmanager
def site_of(folder, nodes=4, **settings):
    (folder / "requeue.sh").write_text(script())
    with cluster_of(nodes, folder / "cluster") as cluster, slurm(cluster.folder, cluster, **QUICK | settings) as env:
        own = {"PATH": f"{BIN}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "eth0", "PYTHONDONTWRITEBYTECODE": "1"}
        yield Site(folder, cluster, os.environ | ON_CPU | env | own)


@pytest.fixture
def open_folder():
    """One that any user can reach, unlike tmp_path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o777)
        yield Path(name)


def test_decisions_for_a_user_who_is_no_operator(open_folder):
    """That user's jobs may not reach the tests' Python, so the reports are prepared."""

    def report(a_try, node, fault, hosts=(), ranks=3, **more):
        fields = {"ended_by": "hang", "job_exit_status": None, "world_size": 3, "ranks": [{}] * ranks, **more}
        fields["findings"] = [{"fault": fault, "suspect_hosts": hosts}]
        (open_folder / a_try).mkdir(exist_ok=True)
        (open_folder / a_try / f"{node}.json").write_text(json.dumps(fields))
        (open_folder / a_try / f"{node}.txt").write_text(f"The report of {node}.\n")

    report("again-0", "node0", "machine", ["node1", "node2"], ranks=1)
    report("again-0", "node2", "machine", ["node1", "node.", "node[0-2]", "$(touch ran)", "node0 Comment=x", ""])
    report("again-1", "node0", "machine", ["node2"])
    report("stale-0", "node1", "machine", ["node1"])
    report("narrow-0", "node1", "machine", ["node0", "node2"], ranks=1)
    report("stuck-0", "node0", "machine", ["node2"])
    report("unknown-0", "node0", "unknown")
    report("cancelled-0", "node0", "machine", ["node1"], ended_by="signal")
    report("array-0", "node0", "machine", ["node1"])
    report("too-few-0", "node0", "machine", ["node1", "node2"])
    at_first = '[ -n "$SLURM_RESTART_COUNT" ] ||'
    cases = {
        "again": ("exit 124", ("FAILED", 1, "node4,node1"), "the last of 2 tries"),
        "stale": ("exit 1", ("FAILED", 1, "node4,node1"), "No node reported a failure"),
        "narrow": (f"{at_first} exit 124", ("COMPLETED", 1, "node4"), "The report of node1"),
        "stuck": (f"{at_first} exec sleep 1000", ("COMPLETED", 1, "node4,node2"), "Requeueing"),
        "unknown": ("exit 124", ("FAILED", 0, "node4"), "The report of node0"),
        "cancelled": ("exit 1", ("FAILED", 0, "node4"), "No node reported a failure"),
        "well": ("echo trained", ("COMPLETED", 0, "node4"), "trained"),
    }
    (open_folder / "hangdoc").write_text(PREPARED)
    (open_folder / "hangdoc").chmod(0o755)
    with site_of(open_folder, 5, **SIDE_BY_SIDE) as site:
        site.call("scontrol", "update", "NodeName=node3", "State=DRAIN", "Reason=spare")  # so all begin on node[0-2]
        env = {"PATH": f"{open_folder}:/usr/bin:/bin", "TRIES": 2, "GRACE": 2}

        def submit(name, command, *options):
            options = ["-N3", "-xnode4", "-J", name, *options]
            return site.submit("sh", "-c", command, options=options, prefix=AS_NOBODY, **env)

        jobs = {name: submit(name, command) for name, (command, _, _) in cases.items()}
        too_few = submit("too-few", "exit 124")
        # The last task has the id of the whole array.
        array = submit("array", f"{at_first} [ $SLURM_ARRAY_TASK_ID = 1 ]", "--array=1-2")
        wait_until(lambda: all(map(site.log, [*jobs.values(), too_few, array])), 60, "all jobs to start")
        site.call("scontrol", "update", "NodeName=node3", "State=RESUME")
        for name, (_, outcome, words) in cases.items():
            job = jobs[name]
            assert site.outcome(job) == outcome and words in site.log(job), f"{name}: {site.log(job)}"
            assert site.record(job)["UserId"].startswith("nobody")
        assert site.record(jobs["again"])["NodeList"] == "node[0,2-3]"
        assert site.outcome(f"{array}_1") == ("COMPLETED", 0, "node4")
        assert site.outcome(f"{array}_2") == ("COMPLETED", 1, "node4,node1")
        wait_until(lambda: site.record(too_few)["Reason"] not in ("None", "BeginTime"), 60, "Slurm to consider it")
        assert site.record(too_few)["JobState"] == "PENDING"
    assert not (open_folder / "ran").exists()


def test_zero3_divergence_is_not_requeued(tmp_path):
    prepare(tmp_path)
    shutil.copy(JOBS / "one_node.py", tmp_path / "torchrun")
    with site_of(tmp_path) as site:
        job = site.submit("sh", "-c", f"exec {sys.executable} {tmp_path}/torchrun $SLURM_NODEID 3 1 . train.py")
        assert site.outcome(job) == ("FAILED", 0, ""), site.log(job)
        assert {(each["findings"][0]["id"], each["findings"][0]["fault"]) for each in site.reports(job)} == {
            ("zero3-divergent-module", "code")
        }
        assert "Not requeued" in site.log(job) and "vision_tower" in site.log(job)


def train_until_step_3(site, leader=None, launcher=f"env RANK=$SLURM_PROCID WORLD_SIZE=3 {sys.executable}"):
    """A job on gloo, which trains on once there is a file `go`. The node whose rank starts first leads."""
    copy_jobs(site.folder)
    its_turn = f"[ $SLURMD_NODENAME = {leader} ] || [ -e go ] || [ -d hangdoc-*/job-*/term-1 ]"
    command = (
        f"until {its_turn if leader else 'true'}; do sleep 0.1; done; exec {launcher} rank_troubles.py --trouble pause"
    )
    job = site.submit("bash", "-c", command, MASTER_PORT=29500, STALL=10, GRACE=5)
    wait_until(lambda: site.log(job).count("step 3\n") == 3, 200, lambda: site.log(job))
    wait_until(lambda: len(list(site.folder.glob("hangdoc-*/job-*/term-1/*.reply"))) == 3, 60, "all nodes to answer")
    return job


def assert_it_finishes_without(site, job, host, finding):
    assert site.outcome(job) == ("COMPLETED", 1, host), site.log(job)
    assert host not in site.call("scontrol", "show", "hostnames", site.record(job)["NodeList"])
    assert site.log(job).count(": finished\n") == 3
    assert finding in [each["findings"][0]["id"] for each in site.reports(job) if each["findings"]]


@pytest.mark.exhaustive
def test_host_that_is_cut_off_is_left_out(tmp_path):
    """srun, on node0, never hears from it again."""
    with site_of(tmp_path) as site:
        job = train_until_step_3(site, leader="node1")
        site.cluster.cut_from_its_peers("node1")
        (tmp_path / "go").touch()
        assert_it_finishes_without(site, job, "node1", "transport-stall")


@pytest.mark.exhaustive
def test_batch_host_that_is_cut_off_leaves_itself_out(tmp_path):
    torchrun = "torchrun --nnodes $SLURM_NNODES --node-rank $SLURM_NODEID --master-addr $MASTER_ADDR"
    with site_of(tmp_path) as site:
        job = train_until_step_3(site, launcher=torchrun)
        site.cluster.cut_from_its_peers("node0")
        (tmp_path / "go").touch()
        assert_it_finishes_without(site, job, "node0", "transport-stall")


@pytest.mark.exhaustive
@pytest.mark.parametrize("leader", ["node0", "node1"])
def test_host_that_goes_silent_is_left_out(tmp_path, leader):
    with site_of(tmp_path) as site:
        job = train_until_step_3(site, leader)
        site.cluster.power_off("node1")
        (tmp_path / "go").touch()
        wait_until(lambda: site.record(job)["JobState"] != "RUNNING", 200, lambda: site.log(job))
        assert "Requeueing" in site.log(job), site.log(job)
        site.call("scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=silent")  # as after SlurmdTimeout
        assert_it_finishes_without(site, job, "node1", "rank-died")
