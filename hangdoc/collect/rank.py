"""Reads one rank: a cheap sample at any time, and a close look at one that has stopped moving."""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import suppress

from hangdoc.collect import access, procfs, pyspy, redact
from hangdoc.collect.discovery.job import Member
from hangdoc.collect.memory import zero3
from hangdoc.collect.memory.heap import BadRead, Heap, open_heap
from hangdoc.collect.memory.interpreter import Modules, find_sys
from hangdoc.collect.source import SourceLibrary
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Thread, stack_key


class RankReader:
    def __init__(self, member: Member, library: SourceLibrary) -> None:
        self.pid = member.process.pid
        self.started = member.process.stat.started
        self.rank = Rank(id=member.id, rank=member.rank, host=socket.gethostname(), pid=self.pid)
        self.ended = False
        # These belong to the last sample.
        self.dump: pyspy.Dump | None = None
        self.stacks: dict[str, list[Frame]] = {}
        self.engines: list[int] = []
        self._start_ticks = member.process.stat.start_ticks
        self._sys_dict: int | None = None
        self._library = library

    def sample(self, tree: dict[int, list[tuple[int, procfs.Stat]]]) -> Sample | None:
        """None once the process has ended. Never pauses it."""
        own = procfs.read_stat(self.pid)
        if own is None or not self.is_alive():
            return None
        sample, self.rank.children = procfs.sample(self.pid, own, tree)
        try:
            dump = pyspy.dump(self.pid)
        except pyspy.SpyFailed as error:
            self.dump = None
            self.rank.problem, self.rank.remedy = access.explain(self.pid, error.failure)
            return sample if self.is_alive() else None
        self.dump, self.rank.python = dump, dump.python
        self.rank.uses_cuda = self.rank.uses_cuda or _has_gpu_open(self.pid)
        self.rank.problem = self.rank.remedy = None
        with open_heap(self.pid, dump.python) as heap:
            variables = [self.variables(heap, thread) for thread in dump.threads]
            if heap:
                everything = [address for thread in variables for frame in thread for address in frame.values()]
                self.engines = zero3.find_engines(heap, everything)
                sample.counters = zero3.read_counters(heap, self.engines)
            digests = [
                _digest(heap, list(map(self._own_variables, thread.frames, found)))
                for thread, found in zip(dump.threads, variables, strict=True)
            ]
        for thread, digest in zip(dump.threads, digests, strict=True):
            frames = [self._frame(frame) for frame in thread.frames]
            self.stacks[key := stack_key(frames)] = frames
            sample.threads.append(Thread(key, redact.thread_name(thread.thread_name), thread is dump.main, digest))
        return sample

    def is_alive(self) -> bool:
        self.ended = self.ended or not procfs.is_alive(self.pid, self._start_ticks)
        return not self.ended

    def variables(self, heap: Heap | None, thread: pyspy.SpyThread) -> list[dict[str, int]]:
        """The addresses of each frame's variables. A script's top level has globals, which py-spy does not show."""
        return [
            self._globals(heap, frame.filename) if heap and frame.function == "<module>" else frame.addresses
            for frame in thread.frames
        ]

    def _own_variables(self, frame: pyspy.SpyFrame, variables: dict[str, int]) -> dict[str, int]:
        """A global that a heartbeat thread counts up is no sign that this frame moves."""
        if frame.function != "<module>" or not variables:
            return variables
        assigned = self._library.assigned_around(self._frame(frame), self.pid, self.started)
        return {name: address for name, address in variables.items() if assigned is None or name in assigned}

    def _globals(self, heap: Heap, file: str) -> dict[str, int]:
        if self._sys_dict is None and self.dump:
            self._sys_dict = find_sys(heap, self.dump.interpreter)
        found = Modules(heap, self._sys_dict).script_globals(file)
        return {name: address for name, address in found.items() if not name.startswith("__")}

    def absolute(self, file: str) -> str:
        if file.startswith(("/", "<")):
            return file
        return os.path.normpath(os.path.join(procfs.link(self.pid, "cwd") or "", file))

    def _frame(self, frame: pyspy.SpyFrame) -> Frame:
        _, installed, package_path = frame.filename.rpartition("-packages/")
        short = package_path if installed else frame.short_filename or frame.filename
        return Frame(frame.function, self.absolute(frame.filename), frame.line, short)


def _has_gpu_open(pid: int) -> bool:
    """A CUDA build of torch loads its libraries on any machine. Only a process that uses a GPU maps the device."""
    maps = procfs.read(pid, "maps") or ""
    return "/dev/nvidia" in maps or "/dev/kfd" in maps


def _digest(heap: Heap | None, frames: list[dict[str, int]]) -> str:
    """Numbers go in by value, since a counter's next value often takes the address of its last."""
    seen: list[object] = []
    for variables in frames:
        for name, address in variables.items():
            seen.append(address)
            if heap and not redact.is_secret_name(name):
                with suppress(BadRead):
                    seen.append(held := heap.without_cell(address))
                    kind = heap.type_of(held).name
                    if kind in ("int", "float"):
                        seen.append(heap.integer(held) if kind == "int" else heap.floating(held))
    return hashlib.blake2b(repr(seen).encode(), digest_size=8).hexdigest()
