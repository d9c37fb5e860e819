"""A rank that waits on its host: for a worker, a lock, a file, a child or a compiler."""

import re
import subprocess
from contextlib import suppress

import psutil

from tests.support.fixes import apply_patch
from tests.support.jobs import wait_until
from tests.support.scenarios.scenario import STEP_IS_LOST, Scenario

LOADER, LOCK, THREADS = "dataloader-stall", "stale-lock", "thread-deadlock"
IO, COMPILER, BUSY = "blocking-io", "compile-stall", "busy-rank"


def _paste_with_a_short_timeout(report, folder):
    apply_patch(folder)
    script = folder / "host_troubles.py"
    text, count = re.subn(r"timeout=60\b", "timeout=0.2", script.read_text())
    assert count == 1
    script.write_text(text)


def _run_the_command(report, folder):
    (command,) = re.findall(r"^ {7}(\S.*)", report.partition("\nFix\n")[2].partition("\n  2. ")[0], re.MULTILINE)
    subprocess.run(command, shell=True, check=True, cwd=folder)


def _runs(program):
    def ready(job, folder):
        def has_started():
            with suppress(psutil.Error):
                return any(program(each) for each in job.processes())

        job.wait_for("step 3\n", 3)
        wait_until(has_started, what="the rank's child")

    return ready


def _trouble(trouble, finding, marker, strategy="ddp", suspects=(1,), **more):
    name = f"host-{trouble}" + (f"-{strategy}" if strategy != "ddp" else "")
    command = f"host_troubles.py --trouble {trouble} --strategy {strategy}"
    defaults = {"imports": "deepspeed" if strategy == "zero3" else "torch", "verdict": "waiting"}
    return Scenario(name, command, 3, finding, list(suspects), marker=marker, **{**defaults, **more})


def _handover(trouble, finding, marker, says):
    def ready(job, folder):
        job.wait_for("fetching")

    command = f"loader_handover.py --trouble {trouble}"
    alike = {"imports": "torch", "verdict": "waiting", "ready": ready, "unlike": (IO,)}
    return Scenario(f"handover-{trouble}", command, 3, finding, [1], marker=marker, says=(says,), **alike)


_TIMEOUT = {"fix": "timeout", "mend": _paste_with_a_short_timeout}
_COMPILING = _runs(lambda process: process.name() == "cc1plus")
_PIPE = (r"stuck on sample 5", r"worker \d+ reads the named pipe \S+/clip-5\.bin")
_BATON = (r"lock file \S+/extension/lock", "nobody holds", "older than the job")

_LOADERS = [
    Scenario(
        "lookalike-loader",
        "zero3_lookalikes.py --trouble loader --prefetch 0 --reuse 0",
        3,
        LOADER,
        [1],
        marker="stalls",
        verdict="waiting",
        says=("sample 0", "waits on an event"),
        unlike=("zero3-divergent-module", THREADS),
    ),
    _trouble("pipe", LOADER, "opens", "fsdp", says=_PIPE, unlike=(IO,)),
    _trouble("fetch", LOADER, "fetches", says=(r"data from 127\.0\.0\.1:\d+", r"5\. .*/clip-5\.bin"), **_TIMEOUT),
    _trouble("decode", BUSY, "computes", says=(r"worker \d+ is running",), unlike=(LOADER,)),
    _handover("decode", BUSY, "computes", r"worker \d+ is running"),
    _handover("read", LOADER, "reads", r"worker \d+ reads"),
]
_LOCKS = [
    _trouble("baton", LOCK, "builds", "zero3", says=_BATON, fix="Delete", mend=_run_the_command, unlike=(COMPILER,)),
    _trouble("held", LOCK, "locks", "fsdp", says=("rank 0 holds it while it is in barrier",), fix="Release"),
    _trouble("prepare", BUSY, "computes", suspects=[0], says=("rank 1 waits for rank 0, on the lock",), unlike=(LOCK,)),
]
_THREADS = [
    _trouble("order", THREADS, "adds", says=(r"`self.file_lock`, which the thread of flush\(\) took",), fix="order"),
    _trouble("twice", THREADS, "totals", "fsdp2", says=("took itself",), fix="RLock"),
    _trouble("fork", THREADS, "looks up", says=(r"refresh_vocabulary\(\) holds",), fix="forked", unlike=(LOADER,)),
    _trouble("orphan", THREADS, "takes", says=("the queue `batches`",)),
    _trouble("delegate", BUSY, "computes", unlike=(THREADS,), on_nccl=STEP_IS_LOST),
]
_IO = [
    _trouble("report", IO, "reports", "zero3", says=(r"data from 127\.0\.0\.1:\d+",), **_TIMEOUT),
    _trouble("chatty", IO, "runs", "fsdp", says=("a full pipe,? which the rank does not read",), fix="output"),
    _trouble("convert", BUSY, "runs", says=(r"child process \d+ \(python.*\) is running",), unlike=(IO, COMPILER)),
]
_COMPILERS = [
    _trouble("build", COMPILER, "builds", says=(r"\(cc1plus\) is running",), ready=_COMPILING, unlike=(LOCK, IO, BUSY)),
    _trouble("include", COMPILER, "builds", says=("does no work", r"named pipe \S+/settings\.h"), ready=_COMPILING),
]

SCENARIOS = [*_LOADERS, *_LOCKS, *_THREADS, *_IO, *_COMPILERS]
