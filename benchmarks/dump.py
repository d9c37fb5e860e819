"""Time, memory and pauses of `hangdoc dump` on real hung jobs of 8 ranks, and the time of `--help` and `demo`.

Times are of the whole command: 20 runs of `--help`, 5 of `demo` and 7 of each `dump`. Memory is the largest polled sum
of the resident memory of hangdoc and its py-spy processes, in 3 further runs. A rank counts as paused if its main
thread woke. Native frames cost far more memory, because py-spy then loads the symbols of libtorch.

Run from the top of the checkout: python -m benchmarks.dump [WORD], where the word picks the jobs by their names.
"""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from hangdoc.collect.system import activity
from tests.support.jobs import BIN, dump_at_rest, launcher_command, started
from tests.support.scenarios import copy_jobs

RANKS = 8
JOBS = {
    "small ZeRO-3 model": ("speech_fusion.py", {}),
    "Trainer, LLaVA of 80 layers": ("trainer_vlm.py --layers 80", {}),
    "DDP": ("plain_mismatch.py --ddp 1", {}),
    "DDP, Flight Recorder off": ("plain_mismatch.py --ddp 1", {"TORCH_FR_BUFFER_SIZE": "0"}),
}


def seconds(*arguments: object, status: int) -> float:
    began = time.perf_counter()
    done = subprocess.run([BIN / "hangdoc", *map(str, arguments)], capture_output=True, check=False)
    assert done.returncode == status, done.stderr
    return time.perf_counter() - began


def peak_megabytes(*arguments: object) -> float:
    """The largest sum of hangdoc's and its py-spy processes' resident memory, polled as fast as can be."""
    peak = 0
    with psutil.Popen([BIN / "hangdoc", *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                # Until it calls exec, a child shows hangdoc's own pages once more.
                spies = [child for child in process.children() if child.name() == "py-spy"]
                peak = max(peak, sum(each.memory_info().rss for each in (process, *spies)))
    return peak / 1e6


def wakeups(launcher: int) -> list[int | None]:
    """Of each rank's main thread. In these hangs only a pause wakes one."""
    return [activity.wakeups(rank.pid, rank.pid) for rank in psutil.Process(launcher).children()]


def row(name: str, times: list[float], memory: str = "", paused: object = "") -> None:
    print(f"| {name} | {statistics.median(times):.2f} s | {max(times):.2f} s | {memory} | {paused} |", flush=True)


def main(word: str = "") -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| command | median | slowest | peak memory | ranks paused |\n| --- | --- | --- | --- | --- |")
    if not word:
        row("`--help`", [seconds("--help", status=0) for _ in range(20)])
        row("`demo`", [seconds("demo", status=0) for _ in range(5)])
    for name, (command, env) in JOBS.items():
        if word not in name:
            continue
        with tempfile.TemporaryDirectory() as folder:
            copy_jobs(folder)
            with started([*launcher_command("torchrun", RANKS), *command.split()], folder, env) as job:
                job.wait_for("step 3\n", RANKS, 600)
                status = 3 if dump_at_rest(job.pid)["verdict"] == "hung" else 0
                before = wakeups(job.pid)
                times = [seconds("dump", job.pid, "--all-ranks", status=status) for _ in range(7)]
                megabytes = max(peak_megabytes("dump", job.pid, "--all-ranks") for _ in range(3))
                paused = sum(then != now for then, now in zip(before, wakeups(job.pid), strict=True))
                row(f"`dump`, {name}", times, f"{megabytes:.0f} MB", paused)


if __name__ == "__main__":
    main(*sys.argv[1:])
