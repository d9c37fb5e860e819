"""What `hangdoc watch` costs a real ZeRO-3 job of 8 ranks, and the CPU time that it takes itself.

The job keeps both cores full, so all of hangdoc's CPU time is its loss. Throughput drifts by more than the cost, so it
is compared in 80 pairs of 1.5-second windows, with and without a watch that samples ten times as often. The loss is
divided by ten, and its margin is for 95%. That leaves out the search for new ranks and the table. CPU time is that of
the real command and its py-spy processes over 60 seconds, after its first 5. A job whose steps stay on one line for
over 5 seconds gets whole samples up to twice as often, which is not timed.

Run from the top of the checkout: python -m benchmarks.cost
"""

import bisect
import os
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import suppress

import psutil

from hangdoc.collect.discovery.target import find_job
from hangdoc.supervise.dump import start_capture
from hangdoc.supervise.watch.job_watch import JobWatch
from tests.support.jobs import BIN, launcher_command, started, wait_until
from tests.support.scenarios import copy_jobs

RANKS = 8
# Throughput drifts by several percent from one minute to the next, which hides a cost below 1%. So the windows are
# short, the watch runs on a faster clock in them, and the loss is divided by that factor.
PAIRS = 80
WINDOW_SECONDS = 1.5
SPEED = 10
# Start-up and the first rounds happen once in a watch, so they are left out.
START_SECONDS = 5
CPU_SECONDS = 60


def steps_done(steps: list[float], at: float) -> float:
    """With the fraction of the one in progress."""
    after = bisect.bisect(steps, at)
    return after + (at - steps[after - 1]) / (steps[after] - steps[after - 1])


def percent_lost(pid: int, steps: list[float]) -> tuple[float, float]:
    """The mean and its 95% margin."""
    now = [0.0]
    watch = JobWatch(start_capture(find_job(pid, True)), None, print, clock=lambda: now[0])

    def window(watched: bool) -> tuple[float, float]:
        began, clock_began = time.monotonic(), now[0]
        while watched and (offset := (watch.next_at - clock_began) / SPEED) < WINDOW_SECONDS:
            time.sleep(max(0.0, began + offset - time.monotonic()))
            now[0] = max(now[0], watch.next_at)
            assert watch.poll() is None
        now[0] = clock_began + watched * SPEED * WINDOW_SECONDS
        time.sleep(max(0.0, began + WINDOW_SECONDS - time.monotonic()))
        return began, time.monotonic()

    window(True)
    pairs = [{watched: window(watched) for watched in (pair % 2 == 0, pair % 2 == 1)} for pair in range(PAIRS)]
    ended = time.monotonic()
    wait_until(lambda: steps[-1] > ended)

    def rate(began: float, end: float) -> float:
        return (steps_done(steps, end) - steps_done(steps, began)) / (end - began)

    alone = statistics.mean(rate(*pair[False]) for pair in pairs)
    losses = [100 * (rate(*pair[False]) - rate(*pair[True])) / alone / SPEED for pair in pairs]
    return statistics.mean(losses), 2 * statistics.stdev(losses) / PAIRS**0.5


def percent_of_a_core(pid: int, folder: str, **options: object) -> float:
    """Of the real command at its own pace, with its py-spy processes."""
    with started([BIN / "hangdoc", "watch", pid], folder, {"TERM": "xterm"}, **options) as watcher:
        time.sleep(START_SECONDS)
        process = psutil.Process(watcher.pid)
        spent = sum(process.cpu_times()[:4])
        time.sleep(CPU_SECONDS)
        assert watcher.process.poll() is None, watcher.log
        return 100 * (sum(process.cpu_times()[:4]) - spent) / CPU_SECONDS


def unread_terminal() -> int:
    screen, terminal = os.openpty()

    def discard() -> None:
        with suppress(OSError):
            while os.read(screen, 65536):
                pass

    threading.Thread(target=discard, daemon=True).start()
    return terminal


def main() -> None:
    steps: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        copy_jobs(folder)
        command = [*launcher_command("torchrun", RANKS), "zero3_lookalikes.py", "--until", "never"]
        with started(command, folder, stdout=subprocess.PIPE) as job:

            def note_steps() -> None:
                with suppress(ValueError):
                    for line in job.process.stdout:
                        if line.startswith(b"rank 0: loss"):
                            steps.append(time.monotonic())

            threading.Thread(target=note_steps, daemon=True).start()
            wait_until(lambda: len(steps) > 30, 600)
            print("Throughput lost: {:.2f}% ± {:.2f}".format(*percent_lost(job.pid, steps)), flush=True)
            print(f"CPU, in a log: {percent_of_a_core(job.pid, folder):.2f}% of a core", flush=True)
            print(f"CPU, with the table: {percent_of_a_core(job.pid, folder, stderr=unread_terminal()):.2f}% of a core")


if __name__ == "__main__":
    main()
