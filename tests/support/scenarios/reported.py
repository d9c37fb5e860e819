"""Causes from public reports. Each job has a healthy way `slow`, which goes on once `go` exists, and a way `fixed`."""

from tests.support.scenarios.collectives import CONDITIONAL, MISMATCH
from tests.support.scenarios.host_waits import BUSY, IO, THREADS
from tests.support.scenarios.scenario import STEP_IS_LOST, Scenario

# By the start of their scenarios' names: the script and its ranks.
JOBS = {
    "prefetcher": ("prefetched.py", 3),
    "writer": ("async_writer.py", 3),
    "threads": ("two_threads.py", 3),
    "groups": ("two_groups.py", 4),
    "members": ("idle_members.py", 3),
}


def _way(job, way, finding, suspects, marker, **more):
    script, ranks = JOBS[job]
    command = f"{script} --way {way}"
    return Scenario(f"{job}-{way}", command, ranks, finding, suspects, marker=marker, imports="torch", **more)


def _slow(job, suspects, *unlike, **more):
    return _way(job, "slow", BUSY, suspects, None, verdict="waiting", unlike=unlike, **more)


SCENARIOS = [
    _way("prefetcher", "dead", THREADS, [1], "takes", verdict="waiting", says=("the queue `self.batches`",)),
    _slow("prefetcher", [1], THREADS),
    _way("writer", "dead", IO, [0], "drains", verdict="waiting", says=(r"child process \d+ has ended",)),
    _slow("writer", [0], IO, THREADS),
    _way(
        "threads",
        "shared",
        MISMATCH,
        [1],
        "meets",
        confidence="medium",
        says=(r"the thread of save_shard\(\)",),
        on_nccl=STEP_IS_LOST,
    ),
    _slow("threads", [1], MISMATCH, THREADS, step=None, confidence="medium"),
    # Each of the two waits for the other. Only ranks 2-3's earlier calls would tell that rank 1 is the odd one.
    _way("groups", "crossed", MISMATCH, [0, 1], "averages", step=None, confidence="medium", says=("different orders",)),
    _slow("groups", [1], MISMATCH, step=None),
    _way("members", "wide", CONDITIONAL, [0, 1], "evaluates", says=("rank 2 too",), on_nccl={"confidence": "medium"}),
    _slow("members", [1], CONDITIONAL, MISMATCH),
]
# gloo connects a group as it is made, so that where rank 2 comes to rest is a race.
ONLY_ON_NCCL = [_way("members", "unmade", MISMATCH, [2], None, confidence="medium", on_nccl={"says": ("new_group",)})]
