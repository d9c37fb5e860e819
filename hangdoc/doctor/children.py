"""Processes that cannot outlive doctor, however it ends."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO

_PR_SET_PDEATHSIG = 1
_DYING_SECONDS = 10.0

Output = IO[bytes] | int


@contextmanager
def child(
    command: list[str], environment: Mapping[str, str], output: Output, errors: Output = subprocess.STDOUT
) -> Iterator[subprocess.Popen[bytes]]:
    """In a session of its own, with an input that closes with us. Afterwards it lives only if a driver holds it."""
    prctl = ctypes.CDLL(None).prctl

    def bind_to_us() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=errors,
        env=environment,
        start_new_session=True,
        preexec_fn=bind_to_us,
    )
    try:
        yield process
    finally:
        kill(process)
        for pipe in filter(None, (process.stdin, process.stdout)):
            pipe.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_DYING_SECONDS)


def kill(process: subprocess.Popen[bytes]) -> None:
    """Once it has been reaped, its number may be another's."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def has_ended(process: subprocess.Popen[bytes]) -> bool:
    """Without reaping it, so that what it has started can still be ended by its group."""
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
