"""Why a process could not be read, and what to do about it."""

from __future__ import annotations

import os
import pwd
import shlex
import sys
from pathlib import Path

from hangdoc.collect.container import entrance
from hangdoc.collect.discovery import restart_line
from hangdoc.collect.stacks.pyspy import Failure
from hangdoc.collect.system import deadline, procfs
from hangdoc.collect.system.rights import CAP_SYS_PTRACE

_CONTAINER_REMEDY = (
    "Start the container with the capability SYS_PTRACE: `docker run --cap-add SYS_PTRACE`, or in Kubernetes "
    "`securityContext.capabilities.add: [SYS_PTRACE]`."
)
_SECONDS = 1.0
_ENTRANCE_SECONDS = 2.0


_other_command: list[str] = []
_first_refused: dict[str | None, int] = {}  # by root


def run_as(command: str) -> None:
    """How to run this again, where that is not `python -m hangdoc`."""
    _other_command[:] = [command]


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


def refusal(pid: int) -> tuple[str, str]:
    """The remedy has a line for the job as it runs, and lines for its next start."""
    started = deadline.within(_SECONDS, lambda: restart_line.origin(pid)) or restart_line.Origin("COMMAND", pid, False)
    cause, remedy = obstacle(pid, command := _own_command(started))
    if (scope := _yama_scope()) < 3:
        ways = deadline.within(
            _ENTRANCE_SECONDS, lambda: entrance.ways_in(_in_the_container(pid, started), scope > 0, command)
        )
        remedy = "\n".join([remedy, *(ways or [])])
    if started.under_hangdoc:
        return cause, remedy
    return cause, (
        f"{remedy}\n"
        f"Or restart the job under hangdoc, which then needs no ptrace: hangdoc run -- {started.command}\n"
        "If another system starts it, `hangdoc agent DIR` prints the variables to set."
    )


def _in_the_container(pid: int, started: restart_line.Origin) -> int:
    """One PID for all ranks, which then have one remedy. The launcher may be outside, as srun and mpirun are."""
    root = procfs.root_mount(pid)
    if started.is_a_launcher and root == procfs.root_mount(started.handle):
        return started.handle
    if procfs.read_stat(_first_refused.setdefault(root, pid)) is None:
        _first_refused[root] = pid
    return _first_refused[root]


def obstacle(pid: int, command: str) -> tuple[str, str]:
    """Why we may not read it, and how `command` would have to be run."""
    own = procfs.status(os.getpid())
    capable, root_is_capable = (int(own.get(name, "0"), 16) & CAP_SYS_PTRACE for name in ("CapEff", "CapBnd"))
    uid, scope = procfs.owner(pid), _yama_scope()
    as_root = f"Run it as root: sudo {command}" if root_is_capable else _CONTAINER_REMEDY
    if scope == 3:
        return (
            "this kernel forbids ptrace to everyone (kernel.yama.ptrace_scope is 3)",
            "Only an administrator can change that, with a reboot.",
        )
    if uid is not None and uid != os.geteuid() and not capable:
        name = _user_name(uid)
        cause = f"it belongs to {name}, and you are {_user_name(os.geteuid())}"
        if os.geteuid() == 0:
            cause += " without the capability SYS_PTRACE"
        # Under Yama, not even its owner may read it.
        if scope:
            return cause, as_root
        if root_is_capable:
            return cause, f"Run it as {name}, or as root: sudo {command}"
        return cause, f"Run it as its owner: sudo -u {shlex.quote(f'#{uid}' if ' ' in name else name)} {command}"
    if own.get("Seccomp") == "2" and procfs.may_read_memory(pid):
        return (
            "a seccomp filter on hangdoc refuses the calls that read another process",
            "Run hangdoc outside that sandbox, or allow `process_vm_readv` in its seccomp profile.",
        )
    if capable:
        return (
            "a security policy (AppArmor, SELinux or a sandbox) refused ptrace",
            "Run hangdoc in the job's own container, or ask your administrator to allow ptrace.",
        )
    if os.geteuid() == 0:
        return "ptrace was refused, because root here lacks the capability SYS_PTRACE", _CONTAINER_REMEDY
    if scope:
        return f"the kernel refused ptrace (kernel.yama.ptrace_scope is {scope})", as_root
    return "the kernel refused ptrace, as for a process that changed its user or made itself not dumpable", as_root


def _own_command(started: restart_line.Origin) -> str:
    """With full paths, because sudo resets PATH. The job's command and a hook's may hold secrets."""
    if _other_command:
        return _other_command[0]
    arguments = sys.argv[1:]
    if arguments[:1] not in (["dump"], ["watch"]):
        arguments = ["dump", str(started.handle)]
    elif any(argument.startswith("--on-hang") for argument in arguments):
        arguments = ["watch", str(started.handle), "--on-hang", "COMMAND"]
    return shlex.join([sys.executable, "-m", "hangdoc", *arguments])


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
