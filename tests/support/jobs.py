"""Starts processes for tests, waits on what they show, and ends every one of them."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "fixtures" / "jobs"
SNAPSHOTS = ROOT / "fixtures" / "snapshots"
BIN = Path(sys.executable).parent
HANGDOC = [sys.executable, "-m", "hangdoc"]

ON_CPU = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
ON_CPU["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use by default


def wait_until(condition, seconds=30, what="a condition"):
    end, pause = time.monotonic() + seconds, 0.005
    while not (result := condition()):
        assert time.monotonic() < end, f"waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(pause := min(pause * 2, 0.2))
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Running:
    process: subprocess.Popen
    log_file: Path
    tag: str

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def wait_for(self, text, count=1, seconds=240, despite_its_end=False):
        def seen():
            ended = self.process.poll() is not None and not despite_its_end
            found = self.log.count(text) >= count
            assert found or not ended, f"the job ended before {text!r}:\n{self.log[-4000:]}"
            return found

        wait_until(seen, seconds, lambda: f"{text!r} in:\n{self.log[-4000:]}")

    def finish(self, seconds=240, status=0):
        wait_until(lambda: self.process.poll() is not None, seconds, lambda: f"the end of:\n{self.log[-4000:]}")
        assert self.process.returncode == status, self.log[-4000:]

    def processes(self):
        """All that descend from the command and still run, orphans included."""
        return _tagged(self.tag)


@contextmanager
def started(command, folder, env=None, **options):
    """Whatever descends from the command carries its tag, so orphans are ended too, and nobody else's process is."""
    tag = uuid.uuid4().hex
    environment = {**os.environ, **ON_CPU, "PYTHONDONTWRITEBYTECODE": "1", "HANGDOC_TEST_TAG": tag, **(env or {})}
    environment["PATH"] = f"{BIN}{os.pathsep}{environment['PATH']}"
    log_file = Path(folder) / f"{tag}.log"
    with log_file.open("wb") as log:
        options = {"stdin": subprocess.PIPE, "stdout": log, "stderr": subprocess.STDOUT, "cwd": folder, **options}
        process = subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **options)
    try:
        yield Running(process, log_file, tag)
    finally:
        wait_until(lambda: not _end_tagged(process, tag), what="the job's processes to end")
        process.communicate()


def _tagged(tag):
    everything = psutil.process_iter(["environ"])
    return [each for each in everything if (each.info["environ"] or {}).get("HANGDOC_TEST_TAG") == tag]


def _end_tagged(process, tag):
    found = []
    if process.poll() is None:
        with suppress(psutil.Error):
            top = psutil.Process(process.pid)
            found = [top, *top.children(recursive=True)]
    found += _tagged(tag)
    for each in found:
        with suppress(psutil.Error):
            each.kill()
    return found


def launcher_command(launcher, ranks):
    port = free_port()
    if launcher == "deepspeed":
        return [BIN / "deepspeed", "--num_accelerators", ranks, "--master_addr", "127.0.0.1", "--master_port", port]
    return [BIN / "torchrun", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]


def hangdoc(*arguments, prefix=(), **options):
    command = [*map(str, prefix), *HANGDOC, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, **options)


def dump_json(*arguments, prefix=()):
    done = hangdoc("dump", *arguments, "--json", prefix=prefix)
    assert done.returncode in (0, 3), done.stderr
    report = json.loads(done.stdout)
    assert (done.returncode == 3) == (report["verdict"] == "hung")
    return report


def dump_at_rest(*arguments, prefix=()):
    """The first report of a job that has come to rest. A job that logs a step may take a while to get stuck in it."""
    reports = []

    def at_rest():
        reports.append(dump_json(*arguments, prefix=prefix))
        return reports[-1]["still_seconds"] is not None

    wait_until(at_rest, 90, lambda: f"the job to rest: {reports[-1]['reason']}")
    return reports[-1]
