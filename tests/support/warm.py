"""Real jobs without their start-up: torch.multiprocessing forks the ranks from a process that has done the imports.

That takes a second, where torchrun takes 5 to 20. The ranks' variables are in os.environ and not in /proc.
They have agents, so that one job can be read both with ptrace and without.
"""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.jobs import BIN, ON_CPU, Running, free_port, is_alive, wait_until

_TORCH = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict", "filelock")
_IMPORTS = {
    "torch": _TORCH,
    "deepspeed": (*_TORCH, "deepspeed"),
    "trainers": (*_TORCH, "deepspeed", "accelerate", "transformers.trainer", "transformers.generation", "lightning"),
    "adapters": (*_TORCH, "deepspeed", "transformers.trainer", "transformers.generation", "lightning", "peft", "trl"),
}

# What `hangdoc run` does for the agents, without its watching.
_WITH_AGENTS = """
import os, signal, subprocess, sys
from hangdoc.collect.agent.hub import Hub
hub, environment = Hub(), dict(os.environb)
hub.add_to(environment)
server = subprocess.Popen(sys.argv[1:], env=environment)
hub.serve()
signal.signal(signal.SIGTERM, lambda *_: server.kill())
server.wait()
"""


@functools.cache
def _server(imports):
    # Beneath site-packages, so that its frames pass for a library's and not for the job's own.
    folder = Path(tempfile.mkdtemp(), "site-packages")
    folder.mkdir()
    script = shutil.copy(Path(__file__).with_name("warm_server.py"), folder)
    env = {**os.environ, **ON_CPU, "PYTHONDONTWRITEBYTECODE": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(
        [sys.executable, "-c", _WITH_AGENTS, sys.executable, "-u", script, *_IMPORTS[imports]],
        env=env,
        text=True,
        **pipes,
    )

    @atexit.register
    def end():
        server.terminate()
        server.wait()
        shutil.rmtree(folder.parent)

    return server


@dataclass
class _Launcher:
    """As much of a Popen as Running needs."""

    pid: int
    status_file: Path
    returncode: int | None = None

    def poll(self):
        if status := self.status_file.read_text():
            self.returncode = int(status)
        return self.returncode


@dataclass
class _Forked(Running):
    keeper: psutil.Process

    def processes(self):
        return [each for each in self.keeper.children(recursive=True) if is_alive(each.pid)]


@contextmanager
def forked(arguments, ranks, folder, imports="deepspeed", env=None):
    """Runs a script and its arguments on each rank. `imports` is a key of _IMPORTS."""
    tag = uuid.uuid4().hex
    log_file, status_file = Path(folder, f"{tag}.log"), Path(folder, f"{tag}.status")
    log_file.touch()
    status_file.touch()
    size = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    request = {
        "arguments": list(map(str, arguments)),
        "ranks": ranks,
        "folder": str(folder),
        "log": str(log_file),
        "status": str(status_file),
        "env": {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GROUP_RANK": "0", **size, **(env or {})},
    }
    server = _server(imports)
    print(json.dumps(request), file=server.stdin, flush=True)
    answer = server.stdout.readline()
    assert answer, f"could not import {_IMPORTS[imports]}"
    keeper, launcher = map(int, answer.split())
    job = _Forked(_Launcher(launcher, status_file), log_file, tag, psutil.Process(keeper))

    def kill_the_rest():
        for each in (left := job.processes()):
            with suppress(psutil.Error):
                each.kill()
        return not left

    try:
        yield job
    finally:
        wait_until(kill_the_rest, what="the job's processes to end")
        job.keeper.kill()
