"""Jobs with an agent, and jobs that the kernel really keeps hangdoc out of."""

import os
from pathlib import Path

from hangdoc.supervise import agent_folder

# As Yama would, and more: the kernel then also hides the process's descriptors, system calls and counts of bytes.
NOT_DUMPABLE = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"


def first_on_the_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def with_agent(folder, **more):
    """The variables that load it, from a folder of its own."""
    agent_folder.write(written := Path(folder, "agent"))
    return first_on_the_path(written) | more


def closed_to_ptrace(folder):
    """The variables with which every Python process makes itself so. Its reader must also lack SYS_PTRACE."""
    (site := Path(folder, "closing")).mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(NOT_DUMPABLE)
    return first_on_the_path(site)
