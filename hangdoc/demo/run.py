"""Starts a job that hangs, looks at it as `dump` would, and ends it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from hangdoc.collect.discovery.target import find_job
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.errors import CannotLook
from hangdoc.supervise.dump import dump
from hangdoc.supervise.output.delivery import EXIT_HUNG, Output
from hangdoc.supervise.output.streams import tell

JOBS = Path(__file__).parent / "jobs"
_LAST_GOOD_STEP = "step 2 done"
_LOOKS = 4
_STAND_IN = (
    "This is a stand-in: 4 real processes that deadlock as a ZeRO-3 job does, on a\n"
    "small imitation of DeepSpeed. The capture and the diagnosis are the real ones.\n"
    "With torch and deepspeed installed, try: hangdoc demo --real"
)
_REAL = "Starting a real DeepSpeed ZeRO-3 job, 3 ranks on the CPU.\nIt takes about half a minute to hang."


def run_demo(real: bool, python: str, output: Output) -> int:
    if (found := shutil.which(python)) is None:
        raise CannotLook(f"There is no program {python}.", "Give --python the path of a Python interpreter.")
    python = os.path.abspath(found)
    if real:
        _require_frameworks(python)
    for line in (_REAL if real else _STAND_IN).split("\n"):
        tell(line)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as cleanup:
        # A copy, so that the script is not in site-packages, where it would count as a library.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hangdoc-demo-")))
        shutil.copytree(JOBS / ("real" if real else "standin"), folder, dirs_exist_ok=True)
        ranks = 3 if real else 4
        launcher = cleanup.enter_context(_launch(python, folder, ranks))
        # The launcher ends its ranks when this pipe closes, so they go even if we are killed.
        assert launcher.stdin
        cleanup.callback(launcher.stdin.close)
        _wait_for_last_step(launcher, folder / "log", ranks, 300 if real else 10)
        tell(f"The job has gone quiet. Running: hangdoc dump {launcher.pid} --all-ranks")
        tell("")
        for _ in range(_LOOKS):
            snapshot = dump(find_job(launcher.pid, all_ranks=True))
            if diagnose(snapshot).verdict == "hung":
                break
        if output.deliver(snapshot) != EXIT_HUNG:
            raise CannotLook(
                "The demo's job hangs, and hangdoc did not find that.", "Please report it, with the output above."
            )
    return 0


def _require_frameworks(python: str) -> None:
    probe = "import importlib.util as u; print(*(n for n in ('torch', 'deepspeed', 'numpy') if not u.find_spec(n)))"
    if lacking := subprocess.run([python, "-c", probe], capture_output=True, text=True, check=False).stdout.split():
        raise CannotLook(
            f"The real demo needs {' and '.join(lacking)}, which {python} does not have.",
            "Name your training environment's Python with --python PATH, or leave out --real.",
        )


def _launch(python: str, folder: Path, ranks: int) -> subprocess.Popen[bytes]:
    with open(folder / "log", "wb") as log:
        return subprocess.Popen(
            [python, str(JOBS / "launch.py"), str(ranks), str(folder / "train.py")],
            cwd=folder,
            env={**os.environ, "DEMO_TRACER": str(os.getpid())},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _wait_for_last_step(launcher: subprocess.Popen[bytes], log: Path, ranks: int, seconds: float) -> None:
    end = time.monotonic() + seconds
    while (text := log.read_text(errors="replace")).count(_LAST_GOOD_STEP) < ranks:
        if launcher.poll() is not None or time.monotonic() > end:
            raise CannotLook(
                "The demo's job did not get as far as its hang.", "\n".join(["It said:", *text.splitlines()[-12:]])
            )
        time.sleep(0.1)
