"""Sets a job's stage, starts it, and holds it hung."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.planted.generate import Job
from benchmarks.planted.observe import NotAsPlanted, Observer
from benchmarks.planted.plan import Intrusion, Stage
from tests.support.warm import forked

# Attaches as a debugger does, and stays until its input closes.
_TRACER = """
import ctypes, sys
PTRACE_ATTACH = 16
print(ctypes.CDLL(None).ptrace(PTRACE_ATTACH, int(sys.argv[1]), None, None), flush=True)
sys.stdin.read()
"""


def write(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        _made_room_for(folder / name).write_text(text)


@contextmanager
def hung(job: Job) -> Iterator[int]:
    """Gives the launcher's PID. Raises NotAsPlanted if the job does not hang, or has moved on by the end."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write(job.files, folder)
        env = _set_stage(job.stage, folder, stack)
        running = stack.enter_context(forked([job.script], job.truth.world, folder, job.imports, env))
        observer = Observer(job, running, folder)
        if job.stage.intrusion:
            observer.await_the_step()
            for rank in job.truth.suspects:
                _intrude(job.stage.intrusion, observer.pid(rank), stack)
        observer.await_the_hang()
        journals = observer.journals()
        yield running.pid
        observer.check_alive()
        if observer.journals() != journals:
            raise NotAsPlanted("it went on")


def _made_room_for(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _set_stage(stage: Stage, folder: Path, stack: ExitStack) -> dict[str, str]:
    # Compilers start cold, and what they leave goes with the folder.
    caches = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"), str(folder / "scratch"))
    (folder / "scratch").mkdir()
    env = {**caches, **stage.env}
    for name in stage.fifos:
        os.mkfifo(_made_room_for(folder / name))
    for name in stage.held_locks:
        fcntl.flock(stack.enter_context(_made_room_for(folder / name).open("w")), fcntl.LOCK_EX)
    if stage.silent_server:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        env["SERVICE_PORT"] = str(server.getsockname()[1])
    return env


def _intrude(intrusion: Intrusion, pid: int, stack: ExitStack) -> None:
    if intrusion != "trace":
        os.kill(pid, signal.SIGSTOP if intrusion == "stop" else signal.SIGKILL)
        return
    command = [sys.executable, "-c", _TRACER, str(pid)]
    tracer = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if tracer.stdout is None or tracer.stdout.readline().strip() != b"0":
        raise NotAsPlanted("the tracer could not attach")
