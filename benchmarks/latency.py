"""Seconds from a real job's last step to the report of `hangdoc run`, with defaults.

Run from the top of the checkout: python -m benchmarks.latency
"""

import random
import statistics
import subprocess
import tempfile
import time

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
RUNS = 3


def seconds_to_the_report(ranks: int, command: str, at: int) -> float:
    script = [*command.split(), "--at", at, "--steps", at + 2]
    with tempfile.TemporaryDirectory() as folder:
        copy_jobs(folder)
        run = [BIN / "hangdoc", "run", "--timeout", 300, "--", *launcher_command("torchrun", ranks), *script]
        with started(run, folder, stdout=subprocess.PIPE) as job:
            last_step = None
            for line in job.process.stdout:
                if line.endswith(f": step {at}\n".encode()):
                    last_step = last_step or time.monotonic()
                if line.startswith(b"HUNG"):
                    return time.monotonic() - last_step
    raise AssertionError(f"{command} was not reported")


def main() -> None:
    # Each trains for a random while first, so that the hang falls anywhere between two samples.
    chance = random.Random(0)
    everything = []
    print("| deadlock | median | slowest |\n| --- | --- | --- |")
    for name, (ranks, command, rate) in JOBS.items():
        times = [seconds_to_the_report(ranks, command, int(rate * chance.uniform(2, 8))) for _ in range(RUNS)]
        everything += times
        print(f"| {name} | {statistics.median(times):.1f} s | {max(times):.1f} s |", flush=True)
    print(f"| all | {statistics.median(everything):.1f} s | {max(everything):.1f} s |")


if __name__ == "__main__":
    main()
