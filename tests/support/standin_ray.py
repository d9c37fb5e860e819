"""Processes in the shape that tests/frameworks/ray/ sees of the real Ray: titles, log files, parents and frames."""

import re
import shlex
import sys
from contextlib import contextmanager

from tests.support.jobs import started

_WORKER = "site-packages/ray/_private/workers/default_worker.py"
_FILES = {
    _WORKER: """
import mmap, os, runpy, signal, sys
name, job, port, rank, task = sys.argv[1:]
with open("/proc/self/comm", "w") as title:
    title.write("ray::Worker")
log = open(f"worker-ab12-ffffffff-{os.getpid()}.out", "w+")
print(f":job_id:0{job}000000", file=log, flush=True)
if port != "-":
    with open("libtorch.so", "rb") as library:
        loaded = mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ)
    os.environ.update(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
call = runpy.run_path("tasks.py").get(task)
os.write(1, f"{name}: pid {os.getpid()}\\n".encode())
call and call()
signal.pause()
""",
    "site-packages/ray/_private/worker.py": "import signal\ndef get():\n    signal.pause()\n",
    "tasks.py": "import time\ndef stuck():\n    time.sleep(999)\n",
    "driver.py": """
import os, runpy, subprocess, sys
job, *raylet = sys.argv[1:]
log = open(f"python-core-driver-0{job}000000ffff_{os.getpid()}.log", "w")
raylet and subprocess.Popen(raylet)
os.write(1, f"driver {job}: pid {os.getpid()}\\n".encode())
runpy.run_path("site-packages/ray/_private/worker.py")["get"]()
""",
    "libtorch.so": "stands in",
}


def group(name, job, port, task="idle"):
    return [(f"{name}{rank}", job, port, rank, task) for rank in range(2)]


def actor(name, job, task="idle"):
    return [(name, job, "-", "-", task)]


def prepare(folder, workers):
    """`./raylet` then starts them."""
    lines = [f"{shlex.join(map(str, [sys.executable, folder / _WORKER, *each]))} &" for each in workers]
    for name, text in {**_FILES, "raylet": "\n".join(["#!/bin/sh", *lines, "wait; exec sleep 999"])}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "raylet").chmod(0o755)


def pids(job, count):
    job.wait_for(": pid", count)
    return {name: int(pid) for name, pid in re.findall(r"(.+): pid (\d+)", job.log)}


@contextmanager
def driver(folder, job, *raylet, prefix=()):
    with started([*prefix, sys.executable, folder / "driver.py", job, *raylet], folder) as running:
        running.wait_for(f"driver {job}: pid")
        yield running
