"""`dump` of 64 hosts over real sshd servers, with and without a frozen one, and the bytes that a real host sends.

Each host is a set of namespaces on this machine, with 2 stand-in ranks of a hung job. Their collectors share its cores,
which is most of the time. Each case runs 3 times. The bytes are those of 8 real ZeRO-3 ranks with a model of 80 layers.

Run as root from the top of the checkout: python -m benchmarks.hosts [HOSTS]
"""

import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import msgspec

from hangdoc.collect.remote import framing
from hangdoc.supervise.cluster.messages import Reply
from tests.support.cluster import Cluster, cluster_of
from tests.support.jobs import dump_at_rest, hangdoc, launcher_command, started
from tests.support.scenarios import copy_jobs

HOSTS, RANKS_EACH, RUNS = int(sys.argv[1]) if sys.argv[1:] else 64, 2, 3
REAL_RANKS, REAL_JOB = 8, "trainer_vlm.py --layers 80"


def seconds(cluster: Cluster, unread: list[str]) -> float:
    began = time.perf_counter()
    report = cluster.dump("--hosts", f"node[0-{HOSTS - 1}]")
    took = time.perf_counter() - began
    assert (report["verdict"], report["findings"][0]["suspect_ranks"]) == ("hung", [2]), json.dumps(report)[:2000]
    assert [host["host"] for host in report["unread_hosts"]] == unread, report["unread_hosts"]
    return took


def time_many_hosts(folder: Path) -> None:
    with cluster_of(HOSTS, folder / "cluster") as cluster, cluster.standin(folder / "job", each=RANKS_EACH):
        for frozen in ([], cluster.names[-1:]):
            for name in frozen:
                cluster.freeze(name)
            times = [seconds(cluster, frozen) for _ in range(RUNS)]
            print(f"{HOSTS} hosts, {len(frozen)} frozen: {statistics.median(times):.1f} s, at most {max(times):.1f} s")


def count_bytes(folder: Path) -> None:
    """As they cross the connection: packed, and in base64."""
    copy_jobs(folder)
    (folder / "via").write_text(f'"$@" | tee -a {folder}/sent\n')
    with started([*launcher_command("torchrun", REAL_RANKS), *REAL_JOB.split()], folder) as job:
        job.wait_for("step 3\n", REAL_RANKS, 600)
        assert dump_at_rest(job.pid)["verdict"] == "hung"
        assert hangdoc("watch", job.pid, "--via", f"sh {folder}/via").returncode == 3
    stream, sizes, size = framing.Reassembly(), defaultdict(list), 0
    for line in (folder / "sent").read_bytes().splitlines(keepends=True):
        size += len(line)
        if greeting := framing.greeting_in(line):
            stream.expect(greeting.token)
        elif message := stream.add(line):
            sizes[type(msgspec.json.decode(message[1] or b"", type=Reply).answer).__name__].append(size)
            size = 0
    print(f"Most bytes in a message of {REAL_RANKS} real ranks:", {kind: max(each) for kind, each in sizes.items()})


if __name__ == "__main__":
    for measure in (time_many_hosts, count_bytes):
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name))
