"""Time and memory of `hangdoc analyze` on a generated log with a hang in its middle: python -m benchmarks.big_log"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_TIMEOUT = (
    "[rank{0}]:[E101 ProcessGroupNCCL.cpp:1] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL("
    "SeqNum=9, OpType={1}, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for 600001 milliseconds before timing out.\n"
)


def write_log(path: Path, megabytes: int) -> None:
    steps = "".join(
        f"[rank{step % 8}]: \x1b[32m12:00:00\x1b[0m step {step} loss=0.{step} "
        f"\r 40%|████      | {step}/99999 [01:02<03:04,  1.50it/s]\n"
        for step in range(10_000)
    ).encode()
    aftermath = b"[rank0]: worker 17 still flushes its buffers to the object store, and will try again soon\n" * 10_000
    hang = "".join(_TIMEOUT.format(rank, "ALLREDUCE" if rank else "BROADCAST") for rank in range(8)).encode()
    with path.open("wb") as file:
        while file.tell() < megabytes << 19:
            file.write(steps)
        file.write(hang)
        while file.tell() < megabytes << 20:
            file.write(aftermath)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "job.log"), parser.parse_args().megabytes)
        start = time.monotonic()
        done = subprocess.run([sys.executable, "-m", "hangdoc", "analyze", log, "--json"], stdout=subprocess.PIPE)
        seconds, usage = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    finding = json.loads(done.stdout)["findings"][0]
    assert (finding["id"], finding["suspect_ranks"]) == ("collective-mismatch", [0]), finding
    print(f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss >> 10} MB at most")


if __name__ == "__main__":
    main()
