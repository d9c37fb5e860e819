"""The demo's stand-in for DeepSpeed: real processes that deadlock within a fraction of a second."""

import shutil
import sys
import textwrap
from contextlib import contextmanager

import psutil

from hangdoc.demo.run import JOBS
from tests.support.jobs import HANGDOC, started

HANGS = "(rank, step) == (2, 3)"
EACH_STEP = "        text = Tensor()\n"
ENDLESS = [
    (HANGS, "False"),
    ("range(6)", "range(10**6)"),
    ("import os\n", "import os, time\n"),
    ("engine.step()", "engine.step(); time.sleep(0.05)"),
]


def at_step_3(code, ranks="rank == 1"):
    """Changes that take the deadlock out, and have some ranks run this code instead."""
    block = textwrap.indent(textwrap.dedent(code).strip("\n"), " " * 12)
    return [(HANGS, "False"), (EACH_STEP, f"        if step == 3 and {ranks}:\n{block}\n{EACH_STEP}")]


def at_the_start(code):
    start = "    engine = initialize(Captioner())\n"
    return start, f"{textwrap.indent(textwrap.dedent(code).strip(chr(10)), '    ')}\n{start}"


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


def under_run(folder, *changes, options=(), prefix=(), wrapper=(), **more):
    return standin(folder, *changes, prefix=[*prefix, *HANGDOC, "run", *options, "--", *wrapper], **more)


def rank_processes(job):
    launcher = next(each for each in (psutil.Process(job.pid), *psutil.Process(job.pid).children()) if _launches(each))
    return sorted(launcher.children(), key=lambda rank: int(rank.environ()["RANK"]))


def _launches(process):
    return process.cmdline()[1].endswith("/torchrun")
