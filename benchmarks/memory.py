"""The memory of a watch over 100,000 polls of a stand-in job.

At its own pace that would take half a day, so the watch's clock jumps. The reads and the reasoning are real each time.

Run from the top of the checkout: python -m benchmarks.memory
"""

import tempfile
from pathlib import Path

import psutil

from hangdoc.collect.discovery.target import find_job
from hangdoc.supervise.dump import start_capture
from hangdoc.supervise.watch.job_watch import JobWatch
from tests.support.standin import ENDLESS, standin

POLLS = 100_000
SHOWN = (1_000, 10_000, 50_000, POLLS)


def main() -> None:
    ourselves, now = psutil.Process(), [0.0]
    print("| polls | resident memory | threads | descriptors |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, standin(Path(folder), *ENDLESS) as job:
        watch = JobWatch(start_capture(find_job(job.pid, True)), None, print, clock=lambda: now[0])
        for poll in range(1, POLLS + 1):
            now[0] = watch.next_at
            assert watch.poll() is None
            if poll in SHOWN:
                megabytes = ourselves.memory_info().rss / 1e6
                print(
                    f"| {poll:,} | {megabytes:.1f} MB | {ourselves.num_threads()} | {ourselves.num_fds()} |", flush=True
                )


if __name__ == "__main__":
    main()
