"""Which thread of a process is its agent's. What that does for any hangdoc must not pass for the job's own work."""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from pathlib import Path

from hangdoc.agent import wire
from hangdoc.collect.agent import sessions


def thread_of(pid: int) -> int:
    """0 if none. It is found by its name where we have not asked the agent, as when py-spy works."""
    with suppress(OSError):
        return _named(pid, frozenset(os.listdir(f"/proc/{pid}/task"))) or _told(pid)
    return _told(pid)


def _told(pid: int) -> int:
    return session.thread_id if (session := sessions.known(pid)) else 0


@functools.lru_cache(maxsize=512)
def _named(pid: int, threads: frozenset[str]) -> int:
    for thread in sorted(map(int, threads)):
        with suppress(OSError):
            if Path(f"/proc/{pid}/task/{thread}/comm").read_bytes() == f"{wire.THREAD_NAME}\n".encode():
                return thread
    return 0
