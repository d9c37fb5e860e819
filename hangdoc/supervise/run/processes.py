"""Starts the job as a shell would, and hangdoc's own helpers."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from hangdoc.collect.agent.hub import Hub
from hangdoc.collect.system import procfs
from hangdoc.errors import CannotStart

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_ASSIGNMENT = re.compile(r"[^=/\s]+=")


def adopt_orphans() -> None:
    """Whatever is started beneath this process then stays beneath it, setsid and double forks included."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def start_helper(work: Callable[[], object]) -> int:
    """It dies with us, and has no part in the job's input and output."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1):
            os.dup2(nothing, descriptor)
        if os.getppid() == parent:
            work()
    finally:
        os._exit(0)


def rename(name: bytes, arguments: list[bytes] | None = None) -> None:
    """As ps and pkill see this process: its name, and its command line, which has to be overwritten in place."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name, 0, 0, 0)
    fields = (procfs.read(os.getpid(), "stat") or "").rpartition(")")[2].split()
    start, end = map(int, fields[45:47]) if len(fields) >= 47 else (0, 0)
    if start and arguments is not None:
        line = b"\0".join([name, *arguments])[: end - start - 1]
        ctypes.memmove(start, line.ljust(end - start, b"\0"), end - start)


def hold_standard_descriptors() -> None:
    """If one was closed, a pipe of ours would take its number. The job still finds it closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def without_variables(words: list[str]) -> list[str]:
    """As for `env`, NAME=value may come before the command."""
    return words[len(list(takewhile(_ASSIGNMENT.match, words))) :]


def start_job(words: list[str], restore_signals: Callable[[], None], hub: Hub | None) -> subprocess.Popen[bytes]:
    if not (command := without_variables(words)):
        raise CannotStart("There are variables, and no command.", "Put it after them, and not in the same quotes.", 127)
    environment = environment_of(words)
    path = os.fsdecode(environment.get(b"PATH", os.defpath))
    if hub:
        hub.add_to(environment)

    def start(arguments: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(arguments, env=environment, close_fds=False, preexec_fn=restore_signals)

    try:
        try:
            return start(command)
        except OSError as error:
            script = shutil.which(command[0], path=path) or command[0]
            if error.errno != errno.ENOEXEC or not _is_text(script):
                raise
            return start(["/bin/sh", script, *command[1:]])  # a script without a #! line
    except FileNotFoundError:
        if os.path.exists(command[0]) or shutil.which(command[0], path=path):
            raise CannotStart(
                f"Cannot run {command[0]}: its interpreter is missing.", "Check its #! line.", 127
            ) from None
        remedy = "Check its name and PATH. For a pipeline: hangdoc run -- sh -c '...'"
        raise CannotStart(f"{command[0]}: command not found.", remedy, 127) from None
    except OSError as error:
        remedy = "Check that it is a program, and executable."
        raise CannotStart(f"Cannot run {command[0]}: {error.strerror}.", remedy, 126) from None


def _is_text(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return b"\0" not in file.read(80)
    return False


def environment_of(words: list[str]) -> dict[bytes, bytes]:
    """As we were given it, with the variables before the command. In the C locale, Python sets LC_CTYPE for itself."""
    environment = dict(os.environb)
    if given := procfs.environment(os.getpid()):
        environment.pop(b"LC_CTYPE", None)
        if "LC_CTYPE" in given:
            environment[b"LC_CTYPE"] = given["LC_CTYPE"].encode()
    for assignment in takewhile(_ASSIGNMENT.match, words):
        name, _, value = os.fsencode(assignment).partition(b"=")
        environment[name] = value
    return environment
