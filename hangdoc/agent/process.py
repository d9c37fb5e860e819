"""The agent of one process. It hands hangdoc a read-only view of its memory, and so never touches a frame itself."""

from __future__ import annotations

import os
import sys

from . import channel, imports, unseen, wire
from .descriptors import Descriptor
from .faults import is_the_jobs

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_PR_SET_PTRACER = 0x59616D61


class Agent:
    def __init__(self) -> None:
        self.user = os.geteuid()
        self.thread_id = 0
        self.is_open = self.is_announced = self._has_begun = False
        self._is_a_ranks = any(name in os.environ for name in _RANK_VARIABLES)
        self._is_a_ranks |= "--multiprocessing-fork" in getattr(sys, "argv", ())
        self._listener: Descriptor | None = None
        self._memory: Descriptor | None = None
        self._ring: Descriptor | None = None
        try:
            self._run: channel.Run | None = channel.Run(os.environ.get(wire.RUN_VARIABLE, ""))
        except ValueError:
            self._run = None
        self._has_a_framework = False
        unseen.hide()
        self._begin()
        os.register_at_fork(after_in_child=self._drop_the_parents)
        imports.watch(self._on_import)

    def open_to_its_user(self) -> None:
        """For a job that chose the agent. There may be no `run` to hold its memory, so a rank listens at once."""
        self.is_open = True
        if self._is_a_ranks:
            self.listen()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        self._thread_state = _oldest_thread_state()
        try:
            # Now, because a process that later makes itself not dumpable cannot open even its own.
            self._memory = Descriptor(os.open("/proc/self/mem", os.O_RDONLY))
        except OSError:
            self._memory = None
        if self._run and self._run.is_in_sight():
            _allow_tracing(self._run.reader)
        self.announce()

    def listen(self) -> None:
        """Only ranks and their children get the thread, and not before torch, which brings threads of its own.

        Some calls, such as unshare(CLONE_NEWUSER), fail in a process that has more than one.
        """
        self._is_a_ranks = True
        self._begin()
        if self._listener is None:
            try:
                self._listener = channel.listen(self)
            except (OSError, RuntimeError) as error:  # `run` still has its memory, and the recorder needs no thread
                if is_the_jobs(error):
                    raise
            self.announce()

    def greeting(self) -> tuple[bytes, list[int]]:
        held = {"memory": self._memory, "ring": self._ring}
        given = {name: number for name, each in held.items() if each and (number := each.number) is not None}
        if os.geteuid() != self.user:  # its memory may hold what the new user is not meant to see
            given = {}
        python = "{}.{}.{}".format(*sys.version_info) + sys.abiflags.replace("m", "")
        words = (wire.VERSION, python, self._thread_state, self.thread_id, *given)
        return " ".join(map(str, words)).encode(), list(given.values())

    def announce(self) -> None:
        """So that `run` can read a process that no longer answers: stopped, holding the GIL, or crashed."""
        if self._run:
            self.is_announced = self._run.tell(*self.greeting())

    def become_a_rank(self, ring: Descriptor | None) -> None:
        """When it joins a group, and when it has a ring. Ray and notebooks set no variable that would tell sooner."""
        self._ring = ring or self._ring
        if self._has_begun and self._listener is None:  # not after a bare fork: a thread could keep that from ending
            self.listen()
        self._begin()
        self.announce()

    def _on_import(self, name: str) -> None:
        if name == imports.MULTIPROCESSING:
            sys.modules[name].register_after_fork(self, Agent._begin_in_a_worker)
        else:
            from . import recorder

            self._has_a_framework = True
            if self._is_a_ranks and self._has_begun:
                self.listen()
            recorder.attach(name, self.become_a_rank)

    def _drop_the_parents(self) -> None:
        """No more than this: Python loses an exception that a signal's handler raises in here."""
        for inherited in (self._listener, self._memory, self._ring):
            if inherited:
                inherited.close()
        self._listener = self._memory = self._ring = None
        self._has_begun, self.thread_id = False, 0
        unseen.threads.clear()

    def _begin_in_a_worker(self) -> None:
        if self._has_a_framework or (self._is_a_ranks and self.is_open):
            self.listen()
        self._begin()


def _oldest_thread_state() -> int:
    """The main thread's, from which hangdoc finds the others. 0 where this Python does not tell."""
    try:
        import ctypes

        # Our own handle, so that the job's `ctypes.pythonapi` keeps its types.
        python = ctypes.PyDLL(None)
        python.PyThreadState_Get.restype = python.PyThreadState_Next.restype = ctypes.c_void_p
        state: int = python.PyThreadState_Get()
        while older := python.PyThreadState_Next(ctypes.c_void_p(state)):
            state = older
    except (ImportError, AttributeError, OSError):
        return 0
    return state


def _allow_tracing(pid: int) -> None:
    """Under Yama, that process and its children may then attach, so it is not the job's parent."""
    if os.path.exists("/proc/sys/kernel/yama"):
        try:
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
        except (ImportError, AttributeError, OSError):
            pass
