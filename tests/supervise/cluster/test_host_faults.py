"""Stand-in jobs on several hosts, with hosts that fail in each way."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from hangdoc import __version__
from hangdoc.collect.remote.framing import PROTOCOL
from tests.support.cluster import cluster_of
from tests.support.jobs import BIN, HANGDOC, hangdoc, started, wait_until
from tests.support.slurm import slurm
from tests.support.standin import EACH_STEP, ENDLESS, HANGS, at_step_3

pytestmark = [pytest.mark.live, pytest.mark.patient]

ALL = ("--hosts", "node[0-2]")
UNTIL_GO = "import time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)"
WORKS_UNTIL_GO = "while not os.path.exists('go'):\n    sum(range(10**6)); open(f'{rank}.out', 'a').write('.')"


@pytest.fixture
def cluster(tmp_path):
    with cluster_of(3, tmp_path / "cluster") as made:
        yield made


def suspects(report):
    return report["verdict"], report["findings"][0]["id"], report["findings"][0]["suspect_ranks"]


FOUND = ("hung", "zero3-divergent-module", [2])


def unread(report):
    return [(host["host"], host["reason"], host["ranks"]) for host in report["unread_hosts"]]


def assert_no_collector_is_left(cluster, names=None):
    names = names or cluster.names
    wait_until(lambda: not any(cluster.running(name, "collect") for name in names), what="collectors to end")


def watching(cluster, *options):
    return started(cluster.command("watch", *ALL, *options), cluster.folder, cluster.env)


def via(cluster, script):
    """A command that does something else on node2."""
    file = cluster.folder / "via"
    file.write_text(f'host=$1; shift\nif [ $host = node2 ]; then\n{script}\nfi\nexec ssh $host "$@"\n')
    return "--via", f"sh {file} {{host}}"


def test_each_kind_of_bad_host_costs_only_itself(cluster, tmp_path):
    greeting = f"#hangdoc-hello {__version__} {PROTOCOL} 0123456789abcdef ;"
    forged = f"echo '{greeting}'; while read x; do echo '#hangdoc 0123456789abcdef 0 .AAAA;'; done"
    kinds = {
        "sh -c 'sleep 1000'; exit": ("silent", "no answer within 8 s"),
        "exec >&- 2>&-; sleep 1000": ("failed", "said nothing"),
        "exec ssh $host /absent/hangdoc": ("no-hangdoc", "not found"),
        "echo '#hangdoc-hello 9.0 1 0123456789abcdef ;'; cat; exit": ("other-version", "it has hangdoc 9.0"),
        f"{forged}; exit": ("failed", "damaged"),
        r"printf '\033]0;x\007$(id)'; exit 9": ("failed", "status 9"),
        'exec ssh -n $host "$@"': ("failed", "no standard input"),
    }
    with cluster.standin(tmp_path / "job"):
        assert suspects(cluster.dump_at_rest(*ALL)) == FOUND
        for script, (reason, words) in kinds.items():
            printed = tmp_path / "report.txt"
            seconds = 8 if reason == "silent" else 60
            report = cluster.dump(*ALL, *via(cluster, script), "--report", printed, "--host-timeout", seconds)
            assert (suspects(report), unread(report)) == (FOUND, [("node2", reason, [4, 5])]), script
            assert words in printed.read_text() and "\x1b" not in printed.read_text()
        assert_no_collector_is_left(cluster)


def test_hangdoc_is_found_by_its_path_then_on_path_or_as_told(cluster, tmp_path):
    only_on_path = f'case $1 in hangdoc) exec ssh $host PATH={BIN} "$@";; *) exec ssh $host /absent$1;; esac'
    with cluster.standin(tmp_path / "job"):
        assert unread(cluster.dump_at_rest(*ALL, *via(cluster, only_on_path))) == []
        assert unread(cluster.dump(*ALL, "--remote-command", f"cd / && {sys.executable} -m hangdoc")) == []
        done = cluster.hangdoc("dump", *ALL, "--remote-command", "/absent/hangdoc")
    assert done.returncode == 2
    assert "node[0-2]: hangdoc was not found there, as /absent/hangdoc." in done.stderr


def test_host_keys_are_checked_as_the_user_set_it(cluster):
    assert "node[0-2]: no distributed job of yours runs there." in cluster.hangdoc("dump", *ALL).stderr
    (cluster.folder / "known_hosts").write_text("")
    config = cluster.folder / "ssh_config"
    for setting in ("yes", "ask"):
        config.write_text(re.sub(r"Checking \w+", f"Checking {setting}", config.read_text()))
        done = cluster.hangdoc("dump", *ALL)
        assert done.returncode == 2 and "node[0-2]: ssh does not know its host key" in done.stderr
    assert (cluster.folder / "known_hosts").read_text() == ""


def test_two_jobs_on_the_hosts_are_listed_and_one_can_be_chosen(cluster, tmp_path):
    with cluster.standin(tmp_path / "a"), cluster.standin(tmp_path / "b", each=1, env={"MASTER_PORT": "1234"}):
        listed = cluster.hangdoc("dump", *ALL).stderr
        pid = re.search(r"hangdoc dump (\d+) --hosts 'node\[0-2\]' +# train.py, world of 3, on node\[0-2\]", listed)[1]
        assert cluster.dump(pid, *ALL)["world_size"] == 3


def test_one_srun_reaches_many_nodes_and_is_split_around_a_frozen_one(cluster, tmp_path):
    one_srun = "import hangdoc.collect.remote.routes as r, hangdoc.cli as c; r.MOST_SRUNS = 1; c.main()"
    with slurm(cluster.folder, cluster) as env, cluster.standin(tmp_path / "job"):
        sbatch = [*cluster.on("login"), "sbatch", "--parsable", "-N3", "-o", "/dev/null", "--wrap", "sleep 1000"]
        job = subprocess.run(sbatch, env=os.environ | env, capture_output=True, text=True, check=True).stdout.strip()
        wait_until(lambda: cluster.running("node0", "1000"), 60, "the allocation")

        def dump():
            command = [*cluster.on("login"), sys.executable, "-c", one_srun, "dump", "--slurm", job, "--json"]
            done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)
            assert done.stdout, done.stderr
            return json.loads(done.stdout)

        report = dump()
        assert (suspects(report), unread(report), len(report["ranks"])) == (FOUND, [], 6)
        cluster.freeze("node2")
        report = dump()
        assert (suspects(report), [host["host"] for host in report["unread_hosts"]]) == (FOUND, ["node2"])
        assert_no_collector_is_left(cluster, ["node0", "node1"])
        assert cluster.running("node0", "1000"), "the allocation must outlive the steps that were given up"


def test_watch_keeps_its_connections_outlasts_a_frozen_host_and_ends_with_the_job(cluster, tmp_path):
    # Rank 0 names a step that lies ahead, so that all end at the same one.
    ending = "if rank == 0 and os.path.exists('end'): open(f'end{step + 2}', 'w')"
    ending += "\n        if os.path.exists(f'end{step}'): break"
    ends = (EACH_STEP, f"        {ending}\n{EACH_STEP}")
    with (
        cluster.standin(tmp_path / "job", *ENDLESS, ends) as nodes,
        watching(cluster, "--kill", "--host-timeout", 8) as watch,
    ):
        watch.wait_for("Watching ranks 0-5 of train.py on node[0-2].")
        collectors = [cluster.collectors(name) for name in cluster.names]
        assert list(map(len, collectors)) == [1, 1, 1]
        cluster.freeze("node1")
        watch.wait_for("node1: no answer within 8 s. Out of sight: ranks 2-3.")
        watch.wait_for("and node1 does not answer.")
        cluster.thaw("node1")
        watch.wait_for("node1: answering again.")
        watch.wait_for("moving again")
        assert [cluster.collectors(name) for name in cluster.names] == collectors
        (cluster.folder / "end").touch()
        wait_until(lambda: all(node.process.send_signal(signal.SIGCONT) or node.process.poll() == 0 for node in nodes))
        watch.finish()
        assert "FINISHED" in watch.log
    assert_no_collector_is_left(cluster)


def test_partial_view_kills_only_with_a_limit(cluster, tmp_path):
    two = ("watch", "--hosts", "node[0-1]", "--kill")
    with cluster.standin(tmp_path / "job"):
        for done in (cluster.hangdoc(*two), hangdoc("watch", "--kill", prefix=cluster.on("node1"))):
            assert done.returncode == 3 and "left running" in done.stderr
        assert [len(cluster.running(name, "train.py")) for name in cluster.names] == [3, 3, 3]
        assert "Ended the job" in cluster.hangdoc(*two, "--stall", 600).stderr
        assert [len(cluster.running(name, "train.py")) for name in cluster.names] == [0, 0, 3]


def test_run_that_sees_a_part_reports_and_leaves_the_job(cluster, tmp_path):
    with cluster.standin(tmp_path / "job", prefix=[*HANGDOC, "run", "--"], names=["node0", "node1"]) as nodes:
        nodes[1].wait_for("left running")
        assert "Rank 2 skipped vision_tower" in nodes[1].log
        assert [node.process.poll() for node in nodes] == [None, None]


def sharing(tmp_path, *options):
    return [*HANGDOC, "run", "--share", tmp_path / "share", *options, "--"]


def test_nodes_that_share_wait_past_the_stall_time_for_one_that_works(cluster, tmp_path):
    changes = at_step_3(WORKS_UNTIL_GO, "rank == 2")
    with cluster.standin(tmp_path / "job", *changes, each=1, prefix=sharing(tmp_path, "--stall", 8)) as nodes:
        wait_until(lambda: any("waiting, for" in node.log for node in nodes), 120, lambda: [node.log for node in nodes])
        began = (cluster.folder / "2.out").stat().st_mtime
        wait_until(lambda: (cluster.folder / "2.out").stat().st_mtime > began + 16, 120, "twice the stall time")
        (cluster.folder / "go").touch()
        for node in nodes:
            node.finish()


def test_nodes_that_share_name_the_one_whose_rank_died(cluster, tmp_path):
    changes = [(HANGS, "False"), at_step_3(f"{UNTIL_GO}\nif os.path.exists(f'die{{rank}}'): os._exit(1)", "True")[1]]
    with cluster.standin(tmp_path / "job", *changes, each=1, prefix=sharing(tmp_path)) as nodes:
        wait_until(lambda: len(list(tmp_path.glob("share/*/term-1/*.reply"))) == 3, 60, "all nodes to answer")
        (cluster.folder / "die1").touch()
        (cluster.folder / "go").touch()
        for node, status in zip(nodes, (124, 1, 124), strict=True):
            node.finish(status=status)
    (saved,) = tmp_path.glob("share/*/snapshot.json")
    assert suspects(json.loads(hangdoc("analyze", "--json", saved).stdout)) == ("hung", "rank-died", [1])


def test_folder_serves_again_and_an_old_verdict_in_it_kills_nothing(cluster, tmp_path):
    two = {"names": ["node0", "node1"], "prefix": sharing(tmp_path)}
    with cluster.standin(tmp_path / "hung", **two) as nodes:
        for node in nodes:
            node.finish(status=124)
        assert sum(node.log.count("4 ranks on 2 hosts") for node in nodes) == 1
    for resigned in tmp_path.glob("share/*/*/resigned"):
        resigned.unlink()  # as if its leader had been killed
    terms = len(list(tmp_path.glob("share/*/term-*")))
    with cluster.standin(tmp_path / "healthy", *at_step_3(UNTIL_GO), **two) as nodes:
        wait_until(lambda: len(list(tmp_path.glob(f"share/*/term-{terms + 1}/*.reply"))) == 2, 90, "a new leader")
        (cluster.folder / "go").touch()
        for node in nodes:
            node.finish()
