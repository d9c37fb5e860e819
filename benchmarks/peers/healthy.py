"""What a peer's preparation costs a healthy ZeRO-3 job: its step time against the same job's without."""

import statistics
import time
from dataclasses import replace

from benchmarks.peers.jobs import started_for
from tests.support.scenarios import BY_NAME

PEERS = {"DETAIL": "detail", "torchfrtrace": "recorder", "probing": "probing"}
ROUNDS, SECONDS = 7, 3
_JOB = replace(BY_NAME["speech"], command="zero3_lookalikes.py --until never", ranks=2, launchers=("fork",))


def steps(peer: str) -> int:
    with started_for(peer, _JOB) as (job, _):
        job.wait_for("step 5\n", _JOB.ranks, 60)
        before = job.log.count("rank 0: loss")
        time.sleep(SECONDS)
        return job.log.count("rank 0: loss") - before


def print_costs() -> None:
    rounds = [{peer: steps(peer) for peer in ("nothing", *PEERS.values())} for _ in range(ROUNDS)]
    print("\n| prepared for | longer steps, median | least to most |\n| --- | ---: | ---: |")
    for name, peer in PEERS.items():
        more = [100 * (each["nothing"] / each[peer] - 1) for each in rounds]
        print(f"| {name} | {statistics.median(more):+.0f}% | {min(more):+.0f}% to {max(more):+.0f}% |")
