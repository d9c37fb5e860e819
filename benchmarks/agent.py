"""What the agent and the recorder cost a rank: start-up, memory and step time, each against a run without them.

The job has 2 ranks, each pinned to a core. At the default width of 64 a step (0.33 s) is mostly the frameworks' own
work for each module, which is the worst case for the recorder. `256 70 3` makes it 256 wide (1.5 s a step). Steps are
paired, with the hooks on and off: 20 pairs for the time inside the recorder, and 70 for whole steps. Start-up has 40
pairs.

Run from the top of the checkout: python -m benchmarks.agent [WIDTH PAIRS WARM_STEPS [OPTIONS OF THE JOB]]
"""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.agent import with_agent
from tests.support.jobs import launcher_command, started
from tests.support.scenarios import copy_jobs

# The default steps are enough to fill the ring.
WIDTH, PAIRS, WARM_STEPS = map(int, sys.argv[1:4] or (64, 70, 10))
STARTS = 40
WALL, CPU = 0, 1
# The recorder is loaded when torch is, which has imported what it needs by then.
LOADS_THE_RECORDER = """
import functools, inspect, math, re, sys, threading, time, typing, weakref
began = time.perf_counter()
import _hangdoc_agent.recorder
print(time.perf_counter() - began)
"""


def start_up_seconds(agent: dict[str, str]) -> tuple[float, float]:
    def seconds(env: dict[str, str]) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env={**os.environ, "RANK": "0", **env}, check=True)
        return time.perf_counter() - began

    at_start = statistics.median(seconds(agent) - seconds({}) for _ in range(STARTS))
    command = [sys.executable, "-c", LOADS_THE_RECORDER]
    later = statistics.median(
        float(subprocess.check_output(command, env={**os.environ, **agent})) for _ in range(STARTS)
    )
    return at_start, later


def start_up_bytes(agent: dict[str, str]) -> int:
    script = "print(open('/proc/self/statm').read().split()[1])"
    environments = ({**os.environ, "RANK": "0", **env} for env in (agent, {}))
    ours, plain = (int(subprocess.check_output([sys.executable, "-c", script], env=env)) for env in environments)
    return (ours - plain) * os.sysconf("SC_PAGE_SIZE")


def results(folder: str, env: dict[str, str], pairs: int) -> list[dict[str, Any]]:
    command = [*launcher_command("torchrun", 2), "agent_job.py", "--steps", WARM_STEPS, "--pairs", pairs]
    command += ["--width", WIDTH, *sys.argv[4:]]
    with started(command, folder, env) as job:
        job.finish(1800)
        return [json.loads(text) for _, text in sorted(re.findall(r"rank (\d): result (.*)", job.log))]


def median_within(values: list[float]) -> str:
    """The limits are those of the sign test, which a step that another process has interrupted does not widen."""
    values, count = sorted(values), len(values)
    outside = sum(sum(math.comb(count, k) for k in range(cut + 1)) <= 0.025 * 2**count for cut in range(count))
    limits = f"{values[outside - 1]:+.2f} to {values[-outside]:+.2f}" if outside else "too few pairs for limits"
    return f"{statistics.median(values):+.2f} ({limits})"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy_jobs(folder)
        shutil.copy(Path(__file__).with_name("agent_job.py"), folder)
        agent = with_agent(folder)
        # A read-only folder keeps no compiled copy of the agent.
        for kept, value in (("not kept", "1"), ("kept", "")):
            at_start, later = start_up_seconds(agent | {"PYTHONDONTWRITEBYTECODE": value})
            print(f"Start-up, bytecode {kept}: {1000 * at_start:.1f} ms, and {1000 * later:.1f} ms at torch's import")
        print(f"Resident memory at the start: {start_up_bytes(agent) / 1e6:+.1f} MB")
        without, recorded = results(folder, {}, 0), results(folder, agent, PAIRS)
    print("Losses are bit-identical:", [each["losses"] for each in without] == [each["losses"] for each in recorded])
    grown = [(ours["bytes"] - theirs["bytes"]) / 1e6 for ours, theirs in zip(recorded, without, strict=True)]
    print("Resident memory of each rank:", ", ".join(f"{each:+.1f} MB" for each in grown))
    print(f"The ring and the recorder's tables: {recorded[0]['own_bytes'] / 1e6:.1f} MB")
    pairs, timed = recorded[0]["pairs"], recorded[0]["timed"]
    wall, cpu = (statistics.median(pair["without"][clock] for pair in timed) for clock in (WALL, CPU))
    print(f"A step takes {wall:.3f} s, and {cpu:.3f} s of the CPU in the thread that trains. Medians, with 95% limits:")
    own = [sum(pair["with"][2:]) - sum(pair["without"][2:]) for pair in timed]
    print(f"Time in the recorder, in ms: {median_within([1000 * each for each in own])}")
    for clock, name in ((WALL, "step time"), (CPU, "CPU time")):
        shares = [100 * spent / pair["without"][clock] for spent, pair in zip(own, timed, strict=True)]
        print(f"Time in the recorder, in % of {name}: {median_within(shares)}")
        lost = [100 * (pair["with"][clock] / pair["without"][clock] - 1) for pair in pairs]
        print(f"Whole steps, in % more {name}: {median_within(lost)}")


if __name__ == "__main__":
    main()
