"""Can jobs here be read? Tried for real, as `run` and `dump` would, on two processes that are started for it."""

from __future__ import annotations

import os
import select
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from hangdoc.collect.discovery import access
from hangdoc.collect.stacks import pyspy
from hangdoc.doctor.children import child
from hangdoc.doctor.result import Check, Remedy, Status
from hangdoc.errors import CannotLook

_START_SECONDS = 20.0
# Under Yama, a process may name who can read it. Every rank beneath `hangdoc run` does.
_NAME_THE_READER = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(os.getppid()), 0, 0, 0)"
_TARGET = """
import os
try:
    {}
except ImportError:
    pass
def waiting():
    os.write(1, b".")
    os.read(0, 1)
waiting()
"""
_UNDER_RUN = Remedy(
    "Start jobs under hangdoc, whose agent needs no ptrace. If another system starts them, `hangdoc agent DIR` prints "
    "the variables to set.",
    ("hangdoc run -- torchrun ... train.py",),
)


def check() -> dict[str, Check]:
    """Call it before any thread is started."""
    try:
        with _target("pass") as stranger:
            # From a fork, to which this is no descendant. An orphan would come back to a doctor that is PID 1.
            return _in_a_fork(lambda: _both(stranger))
    except (OSError, msgspec.MsgspecError) as error:
        cause = getattr(error, "strerror", None) or "it ended early"
        return dict.fromkeys(("attach-child", "attach-other"), Check("unknown", f"The test did not run: {cause}."))


@contextmanager
def _target(first: str) -> Iterator[int]:
    with child([sys.executable, "-I", "-S", "-c", _TARGET.format(first)], os.environ, subprocess.PIPE) as process:
        assert process.stdout
        if not select.select([process.stdout], [], [], _START_SECONDS)[0] or process.stdout.read(1) != b".":
            raise OSError(0, "Python did not start")
        yield process.pid


def _in_a_fork(work: Callable[[], dict[str, Check]]) -> dict[str, Check]:
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(reading)
            os.write(writing, msgspec.json.encode(work()))
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as answer:
            return msgspec.json.decode(answer.read(), type=dict[str, Check])
    finally:
        os.waitpid(pid, 0)


def _both(stranger: int) -> dict[str, Check]:
    with _target(_NAME_THE_READER) as own:
        of_a_child = _attach(own, "a child of hangdoc", "fail")
    # With the child readable, this is Yama as Ubuntu ships it, and sudo gets past that.
    severity: Status = "fail" if of_a_child.status == "fail" else "warn"
    of_another = _attach(stranger, "a process that hangdoc did not start", severity)
    return {"attach-child": of_a_child, "attach-other": of_another}


def _attach(pid: int, who: str, if_refused: Status) -> Check:
    try:
        dump = pyspy.dump(pid)
    except CannotLook as error:
        return Check("fail", error.cause, remedies=[Remedy(error.remedy)])
    except pyspy.SpyFailed as error:
        if error.failure == "refused":
            cause, remedies = _obstacle(pid)
            return Check(if_refused, f"Cannot read {who}: {cause}.", remedies=remedies)
        return _undecided(pid, who, error.failure)
    if not dump.main or "waiting" not in (frame.function for frame in dump.main.frames):
        return _undecided(pid, who, "garbled")
    try:
        pyspy.dump_native(pid)
    except pyspy.SpyFailed as error:
        summary = f"Read the Python stack of {who}, but not its native frames, which tell some hangs of DDP apart."
        if error.failure != "refused":
            return Check("unknown", summary)
        cause, remedies = _obstacle(pid, "ptrace")
        return Check("warn", summary, [f"{cause[0].upper()}{cause[1:]}."], remedies)
    return Check("ok", f"Read {who}.")


def _obstacle(pid: int, call: str = "process_vm_readv") -> tuple[str, list[Remedy]]:
    command = shlex.join([sys.executable, "-m", "hangdoc", "dump"])
    cause, remedy = access.obstacle(pid, command)
    text, sudo, rest = remedy.replace("process_vm_readv", call).partition("sudo ")
    return cause, [
        Remedy(f"To read a job that is running: {text[0].lower()}{text[1:].strip()}", (sudo + rest,) * bool(sudo)),
        _UNDER_RUN,
    ]


def _undecided(pid: int, who: str, failure: pyspy.Failure) -> Check:
    """The fault may lie with hangdoc's own Python, which need not be the job's."""
    summary = f"py-spy was let in, but could not read {who}, on hangdoc's own Python."
    remedy = access.explain(pid, failure)[1] if failure == "unsupported" else "Try a whole job: `hangdoc demo`."
    return Check("unknown", summary, remedies=[Remedy(remedy)])
