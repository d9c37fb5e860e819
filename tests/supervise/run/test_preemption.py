"""A job under `hangdoc run` that a real Slurm preempts leaves a whole checkpoint."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support import innocent, machine
from tests.support.jobs import HANGDOC, started, wait_until
from tests.support.slurm import slurm

pytestmark = [pytest.mark.live, pytest.mark.light, machine.needs_root]
RUN = shlex.join([*HANGDOC, "run", "--"])
# Slurm kills what is left of a step when its first process ends, so a script has to outlast the signal.
PATIENT = f"trap : TERM USR1; {sys.executable} saves.py"


def cancel(number):
    return ["scancel", number]


def shorten(number):
    """Slurm looks at time limits twice a minute, and is then past the time for the warning."""
    return ["scontrol", "update", f"JobId={number}", "TimeLimit=2"]


@pytest.mark.parametrize(
    ("line", "options", "preempt", "got"),
    [
        (f"exec {RUN} python saves.py", [], cancel, 15),
        (f"trap : TERM; srun {RUN} bash -c {shlex.quote(PATIENT)}", [], cancel, 15),
        (f"srun {RUN} python saves.py", ["--time=60", "--signal=USR1@120"], shorten, 10),
    ],
    ids=["scancel", "scancel-of-a-step", "time-limit"],
)
def test_checkpoint_is_whole(line, options, preempt, got, tmp_path):
    innocent.write_scripts(tmp_path)
    (tmp_path / "batch.sh").write_text(f"#!/bin/bash\n{line}\n")
    output = tmp_path / "output"
    output.touch()
    with slurm(tmp_path) as env:

        def ask(*command):
            return subprocess.run(command, env=os.environ | env, check=True, capture_output=True, text=True).stdout

        with started(["sbatch", "--parsable", "--output", output, *options, "batch.sh"], tmp_path, env) as job:
            job.finish()
            wait_until(lambda: "ready" in output.read_text(), 60, output.read_text)
            ask(*preempt(job.log.strip()))
            wait_until(lambda: not ask("squeue", "--noheader"), 90, output.read_text)
    assert (tmp_path / "checkpoint").read_text() == f"[{got}]\nwhole\n", output.read_text()
