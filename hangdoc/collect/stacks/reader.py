"""The stacks of one process, by whichever way is open: py-spy, or else its agent."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from hangdoc.collect.memory.heap import BadRead, Heap, open_heap
from hangdoc.collect.memory.interpreter import oldest_thread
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
    return StackReader(pid, Interpreters()).by_py_spy_or_agent()


def whole(pid: int, read: Callable[[], Dump] | None = None) -> Dump:
    """A read of a running process can end early, before the frames at the bottom that say what it is."""
    end = time.monotonic() + _SECONDS_FOR_A_WHOLE_ONE
    for attempt in range(1, _ATTEMPTS_FOR_A_WHOLE_ONE + 1):
        found = read() if read else dump(pid)
        is_whole = found.main_frame("_bootstrap") or found.main_frame("<module>")
        if is_whole or (attempt >= 3 and time.monotonic() > end):
            break
    return found


@contextmanager
def opened(pid: int, read: Callable[[int], Dump] = dump) -> Iterator[tuple[Dump, Heap]]:
    """Its stacks, and the objects that they lead to."""
    with open_heap(pid, (found := read(pid)).python) as heap:
        yield found, heap


class StackReader:
    """For a process that is read again and again. Once its interpreter is found, that needs no run of py-spy."""

    def __init__(self, pid: int, interpreters: Interpreters) -> None:
        self._pid, self._interpreters = pid, interpreters
        self._threads: frames.Threads | None = None
        self._python: str | None = None
        self._by_agent = False
        self._root = ""

    def heap(self) -> AbstractContextManager[Heap]:
        return open_heap(self._pid, self._python) if self._threads else nullcontext(Heap(None, None))

    def dump(self) -> Dump:
        if found := self._read():
            return found
        self._root = procfs.through(self._pid, "root") if procfs.has_another_root(self._pid) else ""
        known = self._interpreters.of(self._pid)
        if known and procfs.may_read_memory(self._pid) and (found := self._start(*known)):
            return found
        first = self.by_py_spy_or_agent()
        if first.by_agent or not (first.interpreter and first.python):
            return first
        self._interpreters.learn(self._pid, first.interpreter, first.python)
        return self._start(first.interpreter, first.python) or first  # again, so that all its samples are made alike

    def by_py_spy_or_agent(self) -> Dump:
        session = agents.known(self._pid)
        if session and session.spares_py_spy and (found := self._through_the_agent()):
            return found
        try:
            return _tidied(pyspy.dump(self._pid), self._pid)
        except SpyFailed as error:
            if error.failure == "timeout" or (found := self._through_the_agent()) is None:
                raise
            if session := agents.known(self._pid):
                session.spares_py_spy = error.failure == "refused"
            return found

    def _through_the_agent(self) -> Dump | None:
        for anew in (False, True):  # it may have called exec, and have a new agent
            if (session := agents.find(self._pid, anew)) is None:
                break
            if found := self._start(session.thread_state, session.python, by_agent=True):
                return found
        return None

    def _start(self, address: int, python: str, by_agent: bool = False) -> Dump | None:
        """py-spy gives the address of the interpreter, and an agent that of its oldest thread."""
        self._python, self._by_agent = python, by_agent
        with open_heap(self._pid, python) as heap, suppress(BadRead):
            oldest = address if by_agent else oldest_thread(heap, address)
            self._threads = frames.Threads(heap, oldest, self._interpreters.codes)
        return self._read()

    def _read(self) -> Dump | None:
        """The process runs on, so a read can catch it halfway through a call."""
        if (threads := self._threads) is None:
            return None
        with self.heap() as heap:
            for _ in range(_ATTEMPTS):
                heap.forget_memory()
                with suppress(BadRead):
                    found = threads.read(heap)
                    for frame in (frame for thread in found for frame in thread.frames):
                        frame.short_filename = self.shortened(frame.filename)
                    main = pyspy.main_thread(found, procfs.own_pid(self._pid))
                    return _tidied(Dump(found, main, self._python, threads.interpreter, self._by_agent), self._pid)
        self._threads = None  # it may have called exec
        return None

    def stack_of(self, heap: Heap, thread: pyspy.SpyThread) -> list[pyspy.SpyFrame]:
        """As it is now, and without locals. Empty if the read has not got down to the same outermost frame."""
        state = self._threads.states.get(thread.thread_id or 0) if self._threads else None
        stack = self._threads.stack(heap, state, with_locals=False) if self._threads and state else []
        outermost = ((each.name, each.filename) for each in reversed(stack))
        is_whole = thread.frames and (thread.frames[-1].name, thread.frames[-1].filename) in outermost
        return of_the_job(stack) if is_whole else []

    def shortened(self, file: str) -> str:
        return shortened(file, self._root)


@functools.lru_cache(maxsize=4096)
def shortened(file: str, root: str = "") -> str:
    """From the top of its package, as py-spy gives it. An installed file shows that by its path alone."""
    if paths.is_installed(file) or not file.startswith("/"):
        return paths.in_packages(file) or file
    folder = os.path.dirname(file)
    while folder != "/" and os.path.exists(f"{root}{folder}/__init__.py"):
        folder = os.path.dirname(folder)
    return os.path.relpath(file, folder)


def _tidied(found: Dump, pid: int) -> Dump:
    """Without the agent's thread and hooks, and with our numbers for the other threads."""
    own = [thread for thread in found.threads if thread.frames and _AGENT.fullmatch(thread.frames[-1].filename)]
    if (session := agents.known(pid)) and session.thread_id:  # a read can catch it without frames
        own += [thread for thread in found.threads if thread.os_thread_id == session.thread_id]
    found.threads = [
        thread for thread in found.threads if thread is found.main or not any(thread is each for each in own)
    ]
    for thread in found.threads:
        thread.frames = of_the_job(thread.frames)
    if procfs.has_other_pids(pid):  # those in its memory are its PID namespace's
        ours = procfs.our_thread_ids(pid)
        for thread in found.threads:
            thread.os_thread_id = ours.get(thread.os_thread_id or 0)
    return found


def of_the_job(stack: list[pyspy.SpyFrame]) -> list[pyspy.SpyFrame]:
    """Without the agent's hooks."""
    return [frame for frame in stack if not ("hangdoc" in frame.filename and _AGENT.fullmatch(frame.filename))]
