"""Seconds from a real job's last step to the report of `hangdoc run`, with defaults.

Each job runs 3 times, trains for a random few seconds and then deadlocks. The time is from the log line of its last
step to the report's first line. `nccl` runs jobs of 3 ranks on the test bed. All steps are short; long ones take
longer.

Run from the top of the checkout: python -m benchmarks.latency [nccl]
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time

from tests import testbed
from tests.support.jobs import BIN, launcher_command, started
from tests.support.scenarios import copy_jobs

# Ranks, command, and about how many steps it makes in a second.
JOBS = {
    "ZeRO-3, a skipped tower": (3, "speech_fusion.py", 10),
    "ZeRO-3, a skipped tower, 8 ranks": (8, "speech_fusion.py", 2),
    "barrier against all_reduce": (3, "plain_mismatch.py", 600),
    "barrier against DDP's backward": (3, "plain_mismatch.py --ddp 1", 300),
    "receives in a cycle": (3, "ring.py", 2000),
}
# On the test bed.
ON_NCCL = {
    "ZeRO-3, a skipped tower": (3, "speech_fusion.py", 5),
    "FSDP2, a skipped unit": (3, "optional_head.py --strategy fsdp2", 10),
    "DDP, a shorter shard": (3, "uneven.py --flaw short", 50),
    "DDP, a collective on rank 0 alone": (3, "run_ahead.py --way metric", 50),
    "a shorter tensor": (3, "run_ahead.py --way shorter", 20),
    "a ring of `irecv` and `isend`": (3, "run_ahead.py --way ring", 50),
}
RUNS = 3


def seconds_to_the_report(ranks: int, command: str, at: int, on_nccl: bool) -> float:
    script = [*command.split(), "--at", at, "--steps", at + 2]
    with tempfile.TemporaryDirectory() as folder:
        copy_jobs(folder)
        run = [BIN / "hangdoc", "run", "--timeout", 300, "--", *launcher_command("torchrun", ranks), *script]
        with started(run, folder, testbed.environment(folder) if on_nccl else None, stdout=subprocess.PIPE) as job:
            last_step = None
            for line in job.process.stdout:
                if line.endswith(f": step {at}\n".encode()):
                    last_step = last_step or time.monotonic()
                if line.startswith(b"HUNG"):
                    return time.monotonic() - last_step
    raise AssertionError(f"{command} was not reported")


def main(timing: str = "gloo") -> None:
    # Each trains for a random while first, so that the hang falls anywhere between two samples.
    chance = random.Random(0)
    everything = []
    print("| deadlock | median | slowest |\n| --- | --- | --- |")
    for name, (ranks, command, rate) in (ON_NCCL if timing == "nccl" else JOBS).items():
        steps = [int(rate * chance.uniform(2, 8)) for _ in range(RUNS)]
        times = [seconds_to_the_report(ranks, command, at, timing == "nccl") for at in steps]
        everything += times
        print(f"| {name} | {statistics.median(times):.1f} s | {max(times):.1f} s |", flush=True)
    print(f"| all | {statistics.median(everything):.1f} s | {max(everything):.1f} s |")


if __name__ == "__main__":
    main(*sys.argv[1:])
