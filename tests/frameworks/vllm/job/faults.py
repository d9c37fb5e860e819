"""What goes wrong in one worker. JOB_FAULT picks a function of this file."""

import os
import signal
import subprocess
import time
from pathlib import Path

SCRATCH = Path(os.environ["JOB_DIR"])


def stale_lock():
    """Wait for the lock file of an extension build whose builder is gone."""
    from torch.utils.file_baton import FileBaton

    path = SCRATCH / "build.lock"
    path.touch()
    baton = FileBaton(str(path))
    if not baton.try_acquire():
        baton.wait()  # waits


def sleep():
    time.sleep(1e6)  # sleeps


def loop():
    free_blocks = 0
    while free_blocks < 1:
        free_blocks *= 2


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)  # stops


def kill():
    os.kill(os.getpid(), signal.SIGKILL)  # dies


def compiler():
    """Run a real compiler on a header that never arrives: it is a FIFO with no writer."""
    header = SCRATCH / "tuned.h"
    header.unlink(missing_ok=True)
    os.mkfifo(header)
    (SCRATCH / "kernel.c").write_text('#include "tuned.h"\n')
    subprocess.run(["gcc", "-c", "kernel.c"], cwd=SCRATCH, check=True)  # compiles
