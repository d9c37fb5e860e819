"""Why a process could not be read, and what to do about it."""

from __future__ import annotations

import os
import pwd
import shlex
import sys
from pathlib import Path

from hangdoc.collect import procfs
from hangdoc.collect.pyspy import Failure

_CAP_SYS_PTRACE = 1 << 19
_CONTAINER_REMEDY = (
    "Start the container with that capability: `docker run --cap-add SYS_PTRACE`, or in Kubernetes "
    "`securityContext.capabilities.add: [SYS_PTRACE]`."
)
_ALLOW_TRACING = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)"

ENDED = ("it ended while it was being read", "The job's own log says why it ended.")


def explain(pid: int, failure: Failure) -> tuple[str, str]:
    """The cause, as a clause, and the remedy, as a sentence."""
    if failure == "refused":
        return refusal(pid)
    if failure == "not-python":
        return (
            "py-spy finds no Python interpreter in it",
            "If it has only just started, try again. Otherwise give the PID of the job's launcher or of a rank.",
        )
    if failure == "unsupported":
        return (
            "its Python is newer than this py-spy knows",
            f"Upgrade py-spy: {sys.executable} -m pip install --upgrade py-spy",
        )
    if failure == "timeout":
        return (
            "reading it did not finish in time",
            f"It may be stuck in the kernel, on a file system or a driver: see `cat /proc/{pid}/wchan` and `dmesg`.",
        )
    return ("its stack kept changing while it was being read", "A job that moves is not hung. Try again.")


def owner(pid: int) -> int | None:
    fields = procfs.status(pid).get("Uid", "").split()
    return int(fields[0]) if fields else None


def refusal(pid: int) -> tuple[str, str]:
    uid = owner(pid)
    we_are_root = os.geteuid() == 0
    if uid is not None and uid != os.geteuid() and not we_are_root:
        name = _user_name(uid)
        return (
            f"it belongs to {name}, and you are {_user_name(os.geteuid())}",
            f"Run it as {name}, or as root: {_as_root()}",
        )
    capable = int(procfs.status(os.getpid()).get("CapEff", "0"), 16) & _CAP_SYS_PTRACE
    scope = _yama_scope()
    if scope == 3:
        return (
            "this kernel forbids ptrace to everyone (kernel.yama.ptrace_scope is 3)",
            "Only an administrator can change that, with a reboot.",
        )
    if we_are_root and not capable:
        return "ptrace was refused, because root here lacks the capability SYS_PTRACE", _CONTAINER_REMEDY
    if scope and not capable:
        remedy = f"Run it as root: {_as_root()}"
        if scope == 1:
            remedy += f"\nWithout root, restart the job with this line at the top of its script:\n  {_ALLOW_TRACING}"
        return f"the kernel refused ptrace (kernel.yama.ptrace_scope is {scope})", remedy
    if not capable:
        return (
            "the kernel refused ptrace, as it does for a process that changed its user or made itself not dumpable",
            f"Run it as root: {_as_root()}\nIn a container, root also needs the capability SYS_PTRACE.",
        )
    return (
        "a security policy (AppArmor, SELinux or seccomp) refused ptrace",
        "Run hangdoc in the job's own container, or ask your administrator to allow ptrace.",
    )


def _as_root() -> str:
    """With full paths, because sudo resets PATH."""
    return shlex.join(["sudo", sys.executable, "-m", "hangdoc", *sys.argv[1:]])


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _yama_scope() -> int:
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except (OSError, ValueError):
        return 0
