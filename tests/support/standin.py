"""The demo's stand-in for DeepSpeed: real processes that deadlock within a fraction of a second."""

import shutil
import sys
from contextlib import contextmanager

import psutil

from hangdoc.demo.run import JOBS
from tests.support.jobs import started

HANGS = "(rank, step) == (2, 3)"


def prepare(folder, *changes):
    """The launcher takes torchrun's name, by which discovery knows it."""
    shutil.copytree(JOBS / "standin", folder, dirs_exist_ok=True)
    shutil.copy(JOBS / "launch.py", folder / "torchrun")
    script = (folder / "train.py").read_text()
    for old, new in changes:
        assert old in script
        script = script.replace(old, new)
    (folder / "train.py").write_text(script)


@contextmanager
def standin(folder, *changes, python=sys.executable, prefix=(), arguments=(), env=None, ready="step 2 done"):
    prepare(folder, *changes)
    with started([*prefix, python, folder / "torchrun", 4, folder / "train.py", *arguments], folder, env) as job:
        job.wait_for(ready, 4, 30)
        yield job


def rank_processes(job):
    """The launcher starts them in order."""
    return sorted(psutil.Process(job.pid).children(), key=lambda rank: int(rank.environ()["RANK"]))
