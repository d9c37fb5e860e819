"""Programs that do nothing wrong, and all that can be seen of one from outside."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from hangdoc.collect.system import procfs
from tests.support.jobs import started, wait_until

LAST = signal.SIGRTMAX
SCRIPTS = {
    # Up to the last, which is passed on after all before it.
    "counts.py": """
import os, signal, sys
if sys.argv[1:] == ["alone"] and os.getpgrp() != os.getpid():
    os.setpgid(0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, numbers := signal.valid_signals())
print("ready", flush=True)
got = []
while (number := signal.sigwait(numbers)) != signal.SIGRTMAX:
    got.append(int(number))
    print("got one", flush=True)
print(sorted(got))
""",
    # As in many trainers, a second signal means "now".
    "saves.py": """
import os, signal, sys, time
asked = []
def on_signal(number, _):
    asked.append(number)
    signal.signal(number, signal.SIG_DFL)
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, on_signal)
print("ready", flush=True)
while not asked and not os.path.exists("go"):
    time.sleep(0.02)
with open("checkpoint", "w", buffering=1) as file:
    print(asked, file=file)
    time.sleep(1.5)
    while os.path.exists("slow"):
        time.sleep(0.02)
    print("whole", file=file)
""",
    "train.sh": f"{sys.executable} saves.py\necho trained\n",
}


def write_scripts(folder):
    folder.mkdir(exist_ok=True)
    for name, text in SCRIPTS.items():
        (folder / name).write_text(text)


@dataclass
class Program:
    command: list
    meanwhile: Callable = lambda job: None  # once it is ready
    caller: list = field(default_factory=list)
    is_cancelled: bool = False  # hangdoc then reports on standard error


def observed(program, prefix, folder):
    """Once every process has ended by itself."""
    write_scripts(folder)
    (given := folder.with_name("input")).write_bytes(b"one \xff\ntwo\n")
    with (
        (folder.parent / f"{folder.name}.errors").open("w+b") as errors,
        given.open("rb") as stdin,
        started([*program.caller, *prefix, *program.command], folder, stdin=stdin, stderr=errors) as job,
    ):
        job.wait_for("ready", seconds=30)
        program.meanwhile(job)
        wait_until(lambda: job.process.poll() is not None and not job.processes(), what=lambda: job.log)
        errors.seek(0)
        files = (path for path in folder.iterdir() if path != job.log_file and path.name not in SCRIPTS)
        return {
            "output": job.log_file.read_bytes(),
            "errors": None if program.is_cancelled else errors.read(),
            "status": status if (status := job.process.returncode) >= 0 else 128 - status,
            "files": {path.name: (path.stat().st_mode, path.read_bytes()) for path in files},
        }


def to_each(pid, number, order=list):
    """As Slurm and systemd do, on a busy machine."""
    top = psutil.Process(pid)
    for each in order(sorted(process.pid for process in (top, *top.children(recursive=True)))):
        os.kill(each, number)
        time.sleep(0.03)


def to_each_backwards(pid, number):
    to_each(pid, number, reversed)


def by_command_line(pid, number):
    subprocess.run(["pkill", f"-{int(number)}", "--session", str(pid), "--full", "counts.py"], check=True)


def by_name(pid, number):
    subprocess.run(["pkill", f"-{int(number)}", "--session", str(pid), "python"], check=True)


def _all_have_taken_theirs(pid):
    """A process makes one signal of two that come before it has acted on the first. Children first: they wake it."""
    top = psutil.Process(pid)
    states = (procfs.status(each.pid) for each in (*top.children(), top))
    return all(not each or (each["State"][0] in "ST" and not int(each["ShdPnd"], 16)) for each in states)


def counted(*sends):
    """Each is a way to send and a signal, and waits for the one before it."""

    def send_all(job):
        for count, (send, number) in enumerate(sends, 1):
            send(job.pid, number)
            job.wait_for("got one", count, 30)
            wait_until(lambda: _all_have_taken_theirs(job.pid), what="every process to take the signal")
        os.kill(job.pid, LAST)

    return send_all
