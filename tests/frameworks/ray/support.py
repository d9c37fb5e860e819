"""Starts Ray where it can reach nothing: it would ask outside addresses for its own, and for cloud metadata.

The sandbox has its own processes too, so none is left behind. hangdoc runs inside it, and PIDs are as seen there.
"""

import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.frameworks.environments import environment
from tests.support.jobs import HANGDOC, JOBS, SNAPSHOTS, dump_json, hangdoc, started, wait_until
from tests.support.machine import program
from tests.support.scrub import scrubbed_snapshot

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to the loopback address
    "RAY_DEDUP_LOGS": "0",
    "PYTEST_CURRENT_TEST": "",  # or reports would name this test
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


@dataclass
class Sandbox:
    folder: Path
    programs: Path
    init: psutil.Process
    recordings: str  # how their names begin

    @property
    def inside(self):
        return [program("nsenter"), f"--target={self.init.pid}", "--net", "--pid", "--mount", f"--wd={self.folder}"]

    def start(self, name, *arguments, prefix=(), env=None):
        command = [*self.inside, *prefix, self.programs / name, *arguments]
        return started(command, self.folder, {**_SETTINGS, "RAY_TMPDIR": str(self.folder), **(env or {})})

    def under_run(self, options, *arguments):
        return self.start("python", *arguments, prefix=[*HANGDOC, "run", *options, "--"])

    def watch(self, *arguments):
        return started([*self.inside, *HANGDOC, "watch", *arguments], self.folder)

    def hangdoc(self, *arguments):
        return hangdoc(*arguments, prefix=self.inside)

    def dump(self, *arguments):
        return dump_json(*arguments, prefix=self.inside)

    def dump_at_rest(self, name, *arguments):
        """With HANGDOC_RECORD=1 this also writes the snapshot that CI checks."""

        def at_rest():
            report = self.dump(*arguments, "--save", self.folder / f"{name}.json")
            return report["still_seconds"] is not None and report

        report = wait_until(at_rest, 60, "the job to rest")
        self.record(name)
        return report

    def record(self, name):
        if os.environ.get("HANGDOC_RECORD"):
            saved = (self.folder / f"{name}.json").read_bytes()
            (SNAPSHOTS / f"{self.recordings}-{name}.json").write_bytes(scrubbed_snapshot(saved, str(self.folder)))

    def runs(self, pid):
        stat = Path(f"/proc/{self.init.pid}/root/proc/{pid}/stat")
        try:
            return stat.read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    def open_the_gate(self):
        os.close(os.open(self.folder / "gate", os.O_WRONLY | os.O_NONBLOCK))

    def order(self, job, text):
        """For ray_groups.py. In one step, since it may read at any time."""
        (self.folder / "next").write_text(text)
        (self.folder / "next").replace(self.folder / "order")
        if job:
            job.wait_for(f"doing {text}")


@contextmanager
def sandbox(framework="ray", recordings="ray"):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    own = [program("unshare"), "--net", "--pid", "--mount-proc", "--kill-child"]
    boot = f"{program('ip')} link set lo up && mount -t tmpfs tmpfs /dev/shm && echo booted && sleep infinity & wait"
    # Not pytest's folder: the paths of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory() as folder, started([*own, "sh", "-c", boot], folder) as host:
        host.wait_for("booted")
        (init,) = psutil.Process(host.pid).children()
        assert os.readlink(f"/proc/{init.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        for script in JOBS.glob("ray_*.py"):
            shutil.copy(script, folder)
        os.mkfifo(Path(folder, "gate"))
        yield Sandbox(Path(folder), environment(framework), init, recordings)


def pid_of(job, name):
    job.wait_for(f"{name}: pid")
    return int(re.search(rf"{name}: pid (\d+)", job.log)[1])


def group_of(job, role):
    return {rank: pid_of(job, f"{role} rank {rank}") for rank in range(2)}


def pids_in(report):
    return {rank["rank"] if rank["rank"] is not None else rank["id"]: rank["pid"] for rank in report["ranks"]}
