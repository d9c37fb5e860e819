"""The stacks of one process, by whichever way is open: py-spy, or else its agent."""

from __future__ import annotations

import functools
import os
import re
import time

from hangdoc.collect import pyspy
from hangdoc.collect.agent import sessions
from hangdoc.collect.memory import frames
from hangdoc.collect.memory.heap import BadRead, open_heap
from hangdoc.collect.pyspy import Dump, SpyFailed

_ATTEMPTS = 12
# An idle engine spins through short calls, so that about one read in three ends early.
_ATTEMPTS_FOR_A_WHOLE_ONE, _SECONDS_FOR_A_WHOLE_ONE = 10, 1.5
_AGENT = re.compile(r".*/hangdoc[/_]agent/\w+\.py")


def dump(pid: int) -> Dump:
    """All threads with their locals. The process is not paused."""
    return pyspy.with_our_thread_ids(_dump(pid), pid)


def whole(pid: int) -> Dump:
    """A read of a running process can end early, before the frames at the bottom that say what it is."""
    end = time.monotonic() + _SECONDS_FOR_A_WHOLE_ONE
    for attempt in range(1, _ATTEMPTS_FOR_A_WHOLE_ONE + 1):
        found = dump(pid)
        is_whole = found.main and any(frame.function in ("_bootstrap", "<module>") for frame in found.main.frames)
        if is_whole or (attempt >= 3 and time.monotonic() > end):
            break
    return found


def _dump(pid: int) -> Dump:
    session = sessions.known(pid)
    if session and session.spares_py_spy and (found := _through_the_agent(pid)):
        return _without_the_agent(found, pid)
    try:
        found = pyspy.dump(pid)
    except SpyFailed as error:
        if error.failure == "timeout" or (found := _through_the_agent(pid)) is None:
            raise
        if session := sessions.known(pid):
            session.spares_py_spy = error.failure == "refused"
    return _without_the_agent(found, pid)


def _through_the_agent(pid: int) -> Dump | None:
    session = sessions.find(pid)
    found = _from_memory(session) if session else None
    if session and found is None:  # it may have called exec, and have a new agent
        session = sessions.find(pid, anew=True)
        found = _from_memory(session) if session else None
    for frame in (frame for thread in found.threads for frame in thread.frames) if found else ():
        frame.short_filename = shortened(frame.filename)
    return found


def _from_memory(session: sessions.Session) -> Dump | None:
    """The process runs on, so a read can catch it halfway through a call."""
    for _ in range(_ATTEMPTS if session.thread_state else 0):
        with open_heap(session.pid, session.python) as heap:
            if heap is None:
                return None
            try:
                threads = frames.read_threads(heap, session.thread_state)
                return Dump(
                    threads, threads[-1], session.python, frames.interpreter_of(heap, session.thread_state), True
                )
            except BadRead:
                continue
    return None


@functools.lru_cache(maxsize=4096)
def shortened(file: str) -> str:
    """From the top of its package, as py-spy gives it. An installed file shows that by its path alone."""
    if "-packages/" in file or not file.startswith("/"):
        return file.rpartition("-packages/")[2]
    folder = os.path.dirname(file)
    while folder != "/" and os.path.exists(f"{folder}/__init__.py"):
        folder = os.path.dirname(folder)
    return os.path.relpath(file, folder)


def _without_the_agent(found: Dump, pid: int) -> Dump:
    own = [thread for thread in found.threads if thread.frames and _AGENT.fullmatch(thread.frames[-1].filename)]
    if (session := sessions.known(pid)) and session.thread_id:  # a read can catch it without frames
        own += [thread for thread in found.threads if thread.os_thread_id == session.thread_id]
    found.threads = [
        thread for thread in found.threads if thread is found.main or not any(thread is each for each in own)
    ]
    for thread in found.threads:
        thread.frames = of_the_job(thread.frames)
    return found


def of_the_job(stack: list[pyspy.SpyFrame]) -> list[pyspy.SpyFrame]:
    """Without the agent's hooks."""
    return [frame for frame in stack if not _AGENT.fullmatch(frame.filename)]
