"""Runs py-spy on one process."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import msgspec

from hangdoc.collect.system import procfs
from hangdoc.errors import CannotLook

SECONDS = 3
NATIVE_SECONDS = 5
_PR_SET_PDEATHSIG = 1
# About one read in three catches a busy rank halfway through a change. That can even look like "no Python here".
_ATTEMPTS = 12


class Local(msgspec.Struct):
    """py-spy's `repr` is left out on purpose: it holds the text of strings."""

    name: str
    addr: int


class SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    short_filename: str | None = None
    module: str | None = None  # the shared library, for a native frame
    locals: list[Local] | None = None

    @property
    def function(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def addresses(self) -> dict[str, int]:
        return {local.name: local.addr for local in self.locals or []}


class SpyThread(msgspec.Struct):
    frames: list[SpyFrame]
    thread_name: str | None = None
    thread_id: int | None = None  # Python's own
    os_thread_id: int | None = None


@dataclass
class Dump:
    threads: list[SpyThread]
    main: SpyThread | None
    python: str | None  # "3.11.7"
    interpreter: int | None
    by_agent: bool = False

    @property
    def main_frames(self) -> list[SpyFrame]:
        return self.main.frames if self.main else []

    def main_frame(self, function: str) -> SpyFrame | None:
        """The innermost of that name, which may end in a star."""
        return next((frame for frame in self.main_frames if fnmatchcase(frame.function, function)), None)


Failure = Literal["refused", "not-python", "unsupported", "timeout", "garbled"]


class SpyFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


_brought: list[str] = []


def use(path: str) -> None:
    """The portable file brings its own."""
    _brought[:] = [path]


def executable() -> str:
    return _brought[0] if _brought else _installed()


@functools.cache
def _installed() -> str:
    """The py-spy that was installed with us. PATH is the last resort: sudo, cron and pipx leave ours off it."""
    candidates = [os.path.join(folder, "py-spy") for folder in (sysconfig.get_path("scripts"), *sys.path)]
    if sys.prefix != sys.base_prefix and os.access(candidates[0], os.X_OK):
        return candidates[0]  # in a virtual environment it can only be ours, and the search below is slow to import
    import importlib.metadata

    try:
        installed = importlib.metadata.files("py-spy") or []
        candidates[:0] = [str(file.locate()) for file in installed if file.name == "py-spy"]
    except importlib.metadata.PackageNotFoundError:
        pass
    # `pip install --target` puts programs in bin/ beside the packages.
    candidates += [os.path.join(folder, "bin", "py-spy") for folder in sys.path]
    for candidate in candidates:
        if os.path.isabs(candidate) and os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return os.path.normpath(candidate)
    if found := shutil.which("py-spy"):
        return found
    raise CannotLook("py-spy is not installed.", f"Install it: {sys.executable} -m pip install 'py-spy>=0.4.1'")


def dump(pid: int) -> Dump:
    """All threads with their locals. The process is not paused."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return _run(pid, ["--nonblocking", "--locals"], SECONDS)
        except SpyFailed as error:
            if error.failure not in ("garbled", "not-python"):
                raise
    return _run(pid, ["--nonblocking", "--locals"], SECONDS)


def dump_native(pid: int) -> Dump:
    """Pauses the process for about a second, by ptrace and not by a signal: it runs on however py-spy ends."""
    if procfs.has_other_pids(pid):  # py-spy would pause it, and then fail on its threads' numbers
        raise SpyFailed("unsupported")
    return _run(pid, ["--native"], NATIVE_SECONDS)


def _run(pid: int, options: list[str], seconds: int) -> Dump:
    prctl = ctypes.CDLL(None).prctl

    def bind_to_us() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # The alarm survives exec, so py-spy lets go in time even while hangdoc is suspended.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)

    try:
        done = subprocess.run(
            [executable(), "dump", "--json", "--pid", str(pid), *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={"RUST_LOG": "py_spy::python_spy=info"},  # for the version and the interpreter's address
            start_new_session=True,  # out of reach of Ctrl-Z, which would freeze it with the rank in its grip
            preexec_fn=bind_to_us,
            check=False,
        )
    except OSError as error:
        raise CannotLook(f"Cannot run {executable()}: {error.strerror}.", "Reinstall py-spy.") from None
    log = done.stderr.decode(errors="replace")
    if done.returncode:
        raise SpyFailed("timeout" if done.returncode == -signal.SIGALRM else _failure(log))
    try:
        threads = msgspec.json.decode(done.stdout.decode(errors="replace"), type=list[SpyThread])
    except msgspec.MsgspecError:
        raise SpyFailed("garbled") from None
    version = re.search(r"python version (\d+\.\d+\.\d+)", log)
    interpreter = re.search(r"Found interpreter at (0x[0-9a-f]+)", log)
    return Dump(
        threads=threads,
        main=main_thread(threads, procfs.own_pid(pid)),
        python=version[1] if version else None,
        interpreter=int(interpreter[1], 16) if interpreter else None,
    )


def _failure(log: str) -> Failure:
    """py-spy has one exit status for all of these. Its text, which ends in a Rust backtrace, goes no further."""
    if re.search(r"Permission Denied|Operation not permitted|EPERM", log, re.IGNORECASE):
        return "refused"
    if "Unsupported version" in log:
        return "unsupported"
    if re.search(r"Failed to find (a )?python", log):
        return "not-python"
    return "garbled"


def main_thread(threads: list[SpyThread], pid: int) -> SpyThread | None:
    # Before Python 3.11 there are no OS thread ids without a pause. The oldest thread is listed last.
    named = (thread for thread in threads if thread.os_thread_id == pid or thread.thread_name == "MainThread")
    return next(named, threads[-1] if threads else None)
