"""How quickly the stacks of 8 hung ranks are taken, and for how long a rank is paused, against py-spy alone."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks.peers.jobs import pids_by_rank, started_for, wait_for_the_fault
from hangdoc.collect.discovery.target import find_job
from hangdoc.collect.stacks import reader
from hangdoc.collect.stacks.interpreters import Interpreters
from hangdoc.collect.system import deadline
from hangdoc.supervise.dump import start_capture
from tests.support.jobs import BIN
from tests.support.scenarios import BY_NAME

RANKS, RUNS = 8, 21
JOBS = {"ZeRO-3": "speech", "DDP": "mismatch-in-ddp"}


def milliseconds(*works: Callable[[], object]) -> list[float]:
    """The median of each. They take turns, so that a drift of the machine falls on all."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(RUNS):
        for own, work in zip(times, works, strict=True):
            began = time.perf_counter()
            work()
            own.append(1000 * (time.perf_counter() - began))
    return [statistics.median(own) for own in times]


def serial_loop(pids: list[int], *options: str) -> None:
    for pid in pids:
        subprocess.run([BIN / "py-spy", "dump", "--pid", str(pid), *options], capture_output=True, check=True)


def paused_milliseconds(pids: list[int], *command: object) -> float:
    """The most that one rank spends stopped by a tracer while the command runs, by polling its state."""
    files = [os.open(f"/proc/{pid}/stat", os.O_RDONLY) for pid in pids]
    paused, last = [0.0] * len(pids), time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            now = time.perf_counter()
            for index, file in enumerate(files):
                paused[index] += (now - last) * (b") t " in os.pread(file, 64, 0))
            last = now
    for file in files:
        os.close(file)
    return 1000 * max(paused)


def new_readers(pids: list[int]) -> list[reader.StackReader]:
    interpreters = Interpreters()
    return [reader.StackReader(pid, interpreters) for pid in pids]


def read(readers: list[reader.StackReader]) -> None:
    assert all(deadline.each(reader.StackReader.dump, readers, 10, in_turn=True))


def print_job(name: str, launcher: int, pids: list[int]) -> None:
    job = find_job(launcher, all_ranks=True)
    capture = start_capture(job)
    capture.sample()
    read(readers := new_readers(pids))
    works = {
        "A py-spy loop": lambda: serial_loop(pids),
        "A py-spy loop with `--locals`": lambda: serial_loop(pids, "--locals"),
        "hangdoc's stacks, with locals, the first time": lambda: read(new_readers(pids)),
        "The same, each later time": lambda: read(readers),
        "Its whole sample": capture.sample,
        "A tick": lambda: capture.tick(0, 0),
    }
    for what, took in zip(works, milliseconds(*works.values()), strict=True):
        print(f"| {name} | {what} | {took:.0f} ms |")
    spy = [BIN / "py-spy", "dump", "--pid", pids[1]]
    commands = {
        "Pause by py-spy": spy,
        "Pause by py-spy `--native`": [*spy, "--native"],
        "Pause by a whole `hangdoc dump`": [BIN / "hangdoc", "dump", launcher, "--no-agent"],
    }
    for what, command in commands.items():
        paused = statistics.median(paused_milliseconds(pids, *command) for _ in range(3))
        print(f"| {name} | {what} | {paused:.0f} ms |", flush=True)


def print_captures() -> None:
    print(f"\n| job of {RANKS} ranks | measure | median |\n| --- | --- | ---: |")
    for name, scenario_name in JOBS.items():
        scenario = replace(BY_NAME[scenario_name], ranks=RANKS)
        with started_for(None, scenario) as (job, folder):
            wait_for_the_fault(scenario, job, folder)
            time.sleep(2)
            print_job(name, job.pid, list(pids_by_rank(job).values()))
