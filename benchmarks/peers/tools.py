"""Each tool at its best on one stuck job: what it prints, how long that takes, and which ranks it sets apart."""

import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from benchmarks.peers.jobs import PACKAGES, pids_by_rank, started_for, wait_for_the_fault
from tests.support.jobs import BIN, wait_until
from tests.support.scenarios.scenario import Scenario

SETTLING_SECONDS = 2
DETAIL_PATIENCE_SECONDS = 12  # its timeout in prepared.py, and some more


@dataclass
class Reading:
    text: str
    seconds: float | None  # None where it gave nothing
    sides: list[list[int]] = field(default_factory=list)  # the ranks, as it divides them
    finding: dict | None = None  # hangdoc's first


def output(*command: object, seconds: float = 30) -> str:
    env = {**os.environ, "PYTHONPATH": str(PACKAGES)} if "hangdoc" not in str(command[0]) else None
    try:
        done = subprocess.run(list(map(str, command)), capture_output=True, env=env, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        return ""
    return (done.stdout + done.stderr).decode(errors="replace")


def sides_by(stacks: dict[int, object]) -> list[list[int]]:
    sides = defaultdict(list)
    for rank, stack in stacks.items():
        sides[repr(stack)].append(rank)
    return list(sides.values())


def hangdoc(scenario: Scenario) -> Reading:
    """With nothing prepared, and no agent."""
    with started_for(None, scenario) as (job, folder):
        wait_for_the_fault(scenario, job, folder)
        time.sleep(SETTLING_SECONDS)
        began = time.monotonic()
        text = output(BIN / "hangdoc", "dump", job.pid, "--all-ranks", "--no-agent", "--report", folder / "found.json")
        seconds = time.monotonic() - began
        findings = json.loads((folder / "found.json").read_text())["findings"]
    return Reading(text, seconds, finding=findings[0] if findings else None)


def py_spy(scenario: Scenario) -> Reading:
    """With each rank's workers, and without a pause, so that a stopped rank is read too."""
    with started_for(None, scenario) as (job, folder):
        wait_for_the_fault(scenario, job, folder)
        time.sleep(SETTLING_SECONDS)
        began = time.monotonic()
        dump = [BIN / "py-spy", "dump", "--subprocesses", "--nonblocking", "--pid"]
        texts = {rank: output(*dump, pid) for rank, pid in pids_by_rank(job).items()}
        seconds = time.monotonic() - began
    mains = {rank: re.findall(r'"MainThread"\n((?: {4}.*\n)*)', text)[:1] for rank, text in texts.items()}
    return Reading("".join(texts.values()), seconds, sides_by(mains))


def probing(scenario: Scenario) -> Reading:
    """Only its Python frames count as lines to read."""
    with started_for("probing", scenario) as (job, folder):
        wait_for_the_fault(scenario, job, folder)
        time.sleep(SETTLING_SECONDS)
        began = time.monotonic()
        ask = [sys.executable, PACKAGES / "bin" / "probing", "-t"]
        texts = {rank: output(*ask, pid, "backtrace", seconds=15) for rank, pid in pids_by_rank(job).items()}
        seconds = time.monotonic() - began
    frames = {rank: re.findall(r"^\[Python\].*\n", text, re.MULTILINE) for rank, text in texts.items()}
    return Reading("".join(line for own in frames.values() for line in own), seconds, sides_by(frames))


def flight_recorder(scenario: Scenario) -> Reading:
    with started_for("recorder", scenario) as (job, folder):
        wait_for_the_fault(scenario, job, folder)
        time.sleep(SETTLING_SECONDS)
        began = time.monotonic()
        (folder / "traces").mkdir()
        with suppress(AssertionError):  # a rank that is dead or stopped writes none
            job.wait_for("dumped\n", scenario.ranks, 2)
        text = output(BIN / "torchfrtrace", folder / "traces", "-p", "fr_", "--allow-incomplete-ranks")
        seconds = time.monotonic() - began
        absent = [rank for rank in range(scenario.ranks) if not (folder / "traces" / f"fr_{rank}").exists()]
    first = re.search(r"missing ranks: (.*)|error msg: (.*)", text)
    named = re.findall(r"\d+", first[1]) if first and first[1] else []
    named += re.findall(r"Culprit rank (\d+)", first[2]) if first and first[2] else []
    return Reading(text, seconds, [sorted(set(map(int, named))) or absent])


def detail(scenario: Scenario) -> Reading:
    """It speaks by itself, so its seconds are from the fault."""
    with started_for("detail", scenario) as (job, folder):
        try:
            wait_for_the_fault(scenario, job, folder)
            began = time.monotonic()
            wait_until(lambda: re.search(r"Traceback|SIGSEGV|SIGABRT", job.log), DETAIL_PATIENCE_SECONDS)
        except AssertionError:
            return Reading(job.log[job.log.find("Traceback") :] if "Traceback" in job.log else "", None)
        seconds = time.monotonic() - began
        time.sleep(SETTLING_SECONDS)  # for the other ranks' errors
        text = job.log[job.log.find("Traceback") :]
    calls = re.findall(r"Rank (\d+) is running collective: CollectiveFingerPrint\((.*?)(?=, TensorDtypes|\)[,.])", text)
    if calls:
        return Reading(text, seconds, sides_by({int(rank): call for rank, call in calls}))
    late = re.search(r"Ranks? ([\d, ]+) failed to pass", text)
    return Reading(text, seconds, [list(map(int, re.findall(r"\d+", late[1])))] if late else [])


TOOLS: dict[str, Callable[[Scenario], Reading]] = {
    "hangdoc": hangdoc,
    "py-spy": py_spy,
    "DETAIL": detail,
    "torchfrtrace": flight_recorder,
    "probing": probing,
}
