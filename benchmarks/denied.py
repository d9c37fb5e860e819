"""Does `hangdoc run` without ptrace say what py-spy says? Each scenario runs once, and is read both ways.

Run as root from the top of the checkout: python -m benchmarks.denied [SCENARIO...]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from tests.support import machine, network
from tests.support.agent import closed_to_ptrace
from tests.support.jobs import HANGDOC, Running, dump_at_rest, free_port, launcher_command, started, wait_until
from tests.support.scenarios import BY_NAME, copy_jobs, lifecycle
from tests.support.scenarios.scenario import Scenario

# A deadlock must be proven. Any other hang gets these: a rank that works is no stall, and is reported at the limit.
STALL_SECONDS, LIMIT_SECONDS, PY_SPY_SECONDS = 6, 60, 15
# An agent cannot answer from another network namespace, so a rank enters its host's once the agent listens.
ENTERS_ITS_HOST = """
import os
if "HOST_NETWORK" in os.environ:
    assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{os.environ['HOST_NETWORK']}", os.O_RDONLY), 0) == 0
"""
Report = dict[str, Any]


@contextmanager
def denied(scenario: Scenario, command: list[Any], folder: Path) -> Iterator[Running]:
    limits = [] if scenario.verdict == "hung" else ["--stall", STALL_SECONDS, "--timeout", LIMIT_SECONDS]
    options = ["--no-kill", "--report", "run.json", *limits]
    tells_its_pid = ["sh", "-c", 'echo $$ >pid.new && mv pid.new pid && exec "$@"', "sh"]
    whole = [*machine.WITHOUT_PTRACE, *HANGDOC, "run", *options, "--", *tells_its_pid, *command]
    env = closed_to_ptrace(folder)
    with (folder / "closing" / "sitecustomize.py").open("a") as site:
        site.write(ENTERS_ITS_HOST)
    with started(whole, folder, env) as run:
        wait_until((folder / "pid").exists)
        # A scenario looks for its ranks beneath the job's PID.
        yield replace(run, process=mock.Mock(wraps=run.process, pid=int((folder / "pid").read_text())))


@contextmanager
def running(scenario: Scenario, folder: Path) -> Iterator[Running]:
    launcher = scenario.launchers[-1]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with (
        mock.patch.object(lifecycle, "started", partial(denied, scenario)),
        mock.patch.object(network.Network, "on", lambda self, host: [f"HOST_NETWORK={self.name}-{host}"]),
    ):
        if launcher is lifecycle.world_of_four:
            starting = lifecycle.by_hand(scenario, folder, lambda rank: {**meeting, "WORLD_SIZE": 4})
        elif callable(launcher):
            starting = launcher(scenario, folder)
        elif scenario.finding == lifecycle.DIED and scenario.missing:  # torchrun would end the others
            starting = lifecycle.by_hand(scenario, folder, lambda rank: {**meeting, "LOCAL_WORLD_SIZE": scenario.ranks})
        else:
            command = launcher_command("torchrun" if launcher == "fork" else launcher, scenario.ranks)
            starting = denied(scenario, [*command, *scenario.command.split()], folder)
        with starting as job:
            yield job


def both_reports(scenario: Scenario, folder: Path) -> tuple[Report, Report]:
    copy_jobs(folder)
    py_spys_turn = time.monotonic() + LIMIT_SECONDS - PY_SPY_SECONDS
    with running(scenario, folder) as job:
        if scenario.ready:
            scenario.ready(job, folder)
        else:
            job.wait_for(scenario.last_logged, scenario.ranks)

        def written() -> Report | None:
            with suppress(OSError, ValueError):
                return dict(json.loads((folder / "run.json").read_text()))
            return None

        wait_until(lambda: written() or time.monotonic() > py_spys_turn, LIMIT_SECONDS)
        by_run, by_py_spy = written(), dump_at_rest(job.pid, "--all-ranks", "--no-agent")
        for rank in by_py_spy["ranks"]:
            opening = [*machine.WITHOUT_PTRACE, "head", "-c0", f"/proc/{rank['pid']}/mem"]
            assert b"denied" in subprocess.run(opening, capture_output=True).stderr, "the denial is not real"
        return by_run or wait_until(written, 60, lambda: f"a report, after:\n{job.log[-2000:]}"), by_py_spy


def gist(report: Report, source: str) -> str:
    sources = {rank["source"] for rank in report["ranks"]}
    parts = [] if sources == {source} else [f"read by {sorted(sources)}"]
    for each in report["findings"]:
        place = each["location"] and f"{Path(each['location']['file']).name}:{each['location']['line']}"
        parts.append(f"{each['id']} {each['suspect_ranks']} {each['modules']} {place}")
    return "; ".join(parts)


def compare(scenario: Scenario) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            by_run, by_py_spy = both_reports(scenario, Path(folder))
        except AssertionError as error:
            print(f"FAILED    {scenario.name}: {error}", flush=True)
            return False
    ours, theirs = gist(by_run, "agent"), gist(by_py_spy, "py-spy")
    is_same = ours == theirs and ours.startswith(f"{scenario.finding} {scenario.suspects} {scenario.modules}")
    told = f"same      {scenario.name}: {ours}" if is_same else f"DIFFERENT {scenario.name}: {ours} | py-spy: {theirs}"
    print(told + " (at the limit)" * (by_run.get("ended_by") == "timeout"), flush=True)
    return is_same


def main() -> None:
    if not machine.IS_ROOT:
        sys.exit("This needs root and setpriv: py-spy must read the job that `run` may not.")
    if unknown := [name for name in sys.argv[1:] if name not in BY_NAME]:
        sys.exit(f"No scenario is called {unknown[0]}. There are: {' '.join(BY_NAME)}")
    results = [compare(BY_NAME[name]) for name in sys.argv[1:] or BY_NAME]
    print(f"{sum(results)} of {len(results)} are the same.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
