"""The stacks of one process, by whichever way is open: py-spy, or else its agent."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

from hangdoc.collect.memory.heap import BadRead, Heap, open_heap
from hangdoc.collect.stacks import frames, pyspy
from hangdoc.collect.stacks.interpreters import Interpreters
from hangdoc.collect.stacks.pyspy import Dump, SpyFailed
from hangdoc.collect.system import agents, procfs
from hangdoc.evidence import paths

_ATTEMPTS = 12
# An idle engine spins through short calls, so that about one read in three ends early.
_ATTEMPTS_FOR_A_WHOLE_ONE, _SECONDS_FOR_A_WHOLE_ONE = 10, 1.5
_AGENT = re.compile(r".*/hangdoc[/_]agent/\w+\.py")


def dump(pid: int) -> Dump:
    """All threads with their locals. The process is not paused."""
    return pyspy.with_our_thread_ids(_dump(pid), pid)


def whole(pid: int, read: Callable[[], Dump] | None = None) -> Dump:
    """A read of a running process can end early, before the frames at the bottom that say what it is."""
    end = time.monotonic() + _SECONDS_FOR_A_WHOLE_ONE
    for attempt in range(1, _ATTEMPTS_FOR_A_WHOLE_ONE + 1):
        found = read() if read else dump(pid)
        is_whole = found.main and any(frame.function in ("_bootstrap", "<module>") for frame in found.main.frames)
        if is_whole or (attempt >= 3 and time.monotonic() > end):
            break
    return found


class StackReader:
    """For a process that is read again and again. Once its interpreter is found, that needs no run of py-spy."""

    def __init__(self, pid: int, interpreters: Interpreters) -> None:
        self._pid, self._interpreters = pid, interpreters
        self._threads: frames.Threads | None = None
        self._python: str | None = None
        self._by_agent = False
        self._root = ""

    def heap(self) -> AbstractContextManager[Heap | None]:
        return open_heap(self._pid, self._python) if self._threads else nullcontext()

    def dump(self) -> Dump:
        if found := self._read():
            return found
        self._root = procfs.through(self._pid, "root") if procfs.has_another_root(self._pid) else ""
        known = self._interpreters.of(self._pid)
        if known and procfs.may_read_memory(self._pid) and (found := self._start(*known, by_agent=False)):
            return found
        first = dump(self._pid)
        if first.interpreter and first.python and not first.by_agent:
            self._interpreters.learn(self._pid, first.interpreter, first.python)
        # Read again, so that all its samples are made alike.
        return self._start(first.interpreter, first.python, first.by_agent) or first

    def _start(self, interpreter: int | None, python: str | None, by_agent: bool) -> Dump | None:
        self._python, self._by_agent = python, by_agent
        with open_heap(self._pid, python) as heap, suppress(BadRead):
            self._threads = (
                frames.Threads.of(heap, interpreter, self._interpreters.codes) if heap and interpreter else None
            )
        return self._read()

    def _read(self) -> Dump | None:
        found = _from_memory(self._pid, self._python, self._threads, self._root) if self._threads else None
        if found is None:  # it may have called exec
            self._threads = None
            return None
        found.by_agent = self._by_agent
        return pyspy.with_our_thread_ids(_without_the_agent(found, self._pid), self._pid)

    def stack_of(self, heap: Heap, thread: pyspy.SpyThread) -> list[pyspy.SpyFrame]:
        """As it is now, and without locals. Empty if the read has not got down to the same outermost frame."""
        state = self._threads.states.get(thread.thread_id or 0) if self._threads else None
        stack = self._threads.stack(heap, state, with_locals=False) if self._threads and state else []
        outermost = ((each.name, each.filename) for each in reversed(stack))
        is_whole = thread.frames and (thread.frames[-1].name, thread.frames[-1].filename) in outermost
        return of_the_job(stack) if is_whole else []

    def shortened(self, file: str) -> str:
        return shortened(file, self._root)


def _dump(pid: int) -> Dump:
    session = agents.known(pid)
    if session and session.spares_py_spy and (found := _through_the_agent(pid)):
        return _without_the_agent(found, pid)
    try:
        found = pyspy.dump(pid)
    except SpyFailed as error:
        if error.failure == "timeout" or (found := _through_the_agent(pid)) is None:
            raise
        if session := agents.known(pid):
            session.spares_py_spy = error.failure == "refused"
    return _without_the_agent(found, pid)


def _through_the_agent(pid: int) -> Dump | None:
    session = agents.find(pid)
    found = _lent_by(session) if session else None
    if session and found is None:  # it may have called exec, and have a new agent
        session = agents.find(pid, anew=True)
        found = _lent_by(session) if session else None
    return found and replace(found, by_agent=True)


def _lent_by(session: agents.Session) -> Dump | None:
    with open_heap(session.pid, session.python) as heap, suppress(BadRead):
        if heap and session.thread_state:
            return _from_memory(session.pid, session.python, frames.Threads(heap, session.thread_state, frames.Codes()))
    return None


def _from_memory(pid: int, python: str | None, threads: frames.Threads, root: str = "") -> Dump | None:
    """The process runs on, so a read can catch it halfway through a call."""
    with open_heap(pid, python) as heap:
        for _ in range(_ATTEMPTS) if heap else ():
            assert heap
            heap.forget_memory()
            with suppress(BadRead):
                found = threads.read(heap)
                for frame in (frame for thread in found for frame in thread.frames):
                    frame.short_filename = shortened(frame.filename, root)
                return Dump(found, pyspy.main_thread(found, procfs.own_pid(pid)), python, threads.interpreter)
    return None


@functools.lru_cache(maxsize=4096)
def shortened(file: str, root: str = "") -> str:
    """From the top of its package, as py-spy gives it. An installed file shows that by its path alone."""
    if paths.is_installed(file) or not file.startswith("/"):
        return paths.in_packages(file) or file
    folder = os.path.dirname(file)
    while folder != "/" and os.path.exists(f"{root}{folder}/__init__.py"):
        folder = os.path.dirname(folder)
    return os.path.relpath(file, folder)


def _without_the_agent(found: Dump, pid: int) -> Dump:
    own = [thread for thread in found.threads if thread.frames and _AGENT.fullmatch(thread.frames[-1].filename)]
    if (session := agents.known(pid)) and session.thread_id:  # a read can catch it without frames
        own += [thread for thread in found.threads if thread.os_thread_id == session.thread_id]
    found.threads = [
        thread for thread in found.threads if thread is found.main or not any(thread is each for each in own)
    ]
    for thread in found.threads:
        thread.frames = of_the_job(thread.frames)
    return found


def of_the_job(stack: list[pyspy.SpyFrame]) -> list[pyspy.SpyFrame]:
    """Without the agent's hooks."""
    return [frame for frame in stack if not ("hangdoc" in frame.filename and _AGENT.fullmatch(frame.filename))]
