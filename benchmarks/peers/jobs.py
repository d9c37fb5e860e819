"""The fixture jobs, set up for a peer."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from tests.support.jobs import ROOT, Running
from tests.support.scenarios import copy_jobs, running
from tests.support.scenarios.scenario import Scenario

PACKAGES = ROOT / ".ci" / ".cache" / "peers"
_WANTED = ["probing==0.2.4", "tabulate"]  # torchfrtrace needs the latter


def install_peers() -> None:
    if not (PACKAGES / "probing").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", PACKAGES, *_WANTED], check=True)


@contextmanager
def started_for(peer: str | None, scenario: Scenario) -> Iterator[tuple[Running, Path]]:
    with tempfile.TemporaryDirectory() as name:
        copy_jobs(folder := Path(name))
        shutil.copy(Path(__file__).with_name("prepared.py"), folder)
        (folder / "probing-packages").symlink_to(PACKAGES)
        prepared = replace(scenario, command=f"prepared.py {peer} {scenario.command}") if peer else scenario
        own_launcher = scenario.launchers[0] if callable(scenario.launchers[0]) else "fork"
        with running(prepared, folder, own_launcher) as job:
            yield job, folder


def wait_for_the_fault(scenario: Scenario, job: Running, folder: Path) -> None:
    if scenario.ready:
        scenario.ready(job, folder)
    else:
        job.wait_for(scenario.last_logged, scenario.ranks, 60)


def pids_by_rank(job: Running) -> dict[int, int]:
    """The ranks start in order. One that has died keeps its place, as a zombie."""
    with suppress(psutil.Error):
        return dict(enumerate(sorted(each.pid for each in psutil.Process(job.pid).children())))
    return {}
