"""Reads one rank: a cheap sample at any time, and a close look at one that has stopped moving."""

from __future__ import annotations

import socket
import time
import zlib
from contextlib import AbstractContextManager, suppress

from hangdoc.collect.discovery import access
from hangdoc.collect.discovery.job import Member
from hangdoc.collect.frameworks import deepspeed, engines, ray
from hangdoc.collect.frameworks.pytorch import group_tracker
from hangdoc.collect.gpu import usage
from hangdoc.collect.gpu.card_faults import Devices
from hangdoc.collect.local_waits import awaited, server_samples
from hangdoc.collect.local_waits.server_finder import Finder
from hangdoc.collect.local_waits.thread_waits import HostLook
from hangdoc.collect.memory.heap import BadRead, Heap, open_heap
from hangdoc.collect.memory.interpreter import Modules, module_globals
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.stacks import pyspy, reader
from hangdoc.collect.stacks.interpreters import Interpreters
from hangdoc.collect.system import activity, procfs
from hangdoc.evidence import paths, redaction
from hangdoc.evidence.engine import EngineState
from hangdoc.evidence.host import HostWaits, Sleeper
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Thread, stack_key
from hangdoc.evidence.values import Value

_ROUTINE_SAMPLES = 8
_MAX_SLEEPERS = 4


class RankReader:
    def __init__(self, member: Member, library: SourceLibrary, finder: Finder, interpreters: Interpreters) -> None:
        self.pid = member.process.pid
        self.started = member.process.stat.started
        self.rank = Rank(id=member.id, rank=member.rank, host=socket.gethostname(), pid=self.pid)
        self.ended_at: float | None = None  # when that was noticed
        self.devices = Devices(self.pid)
        self.is_refused = self.by_agent = False
        self.reads_stacks = True  # not where another process of ours does
        self.stack_reader = reader.StackReader(self.pid, interpreters)
        # These belong to the last sample.
        self.working_thread: tuple[pyspy.SpyThread, int] | None = None  # with the kernel's number for it
        self.dump: pyspy.Dump | None = None
        self.main_id = self.pid
        self.stacks: dict[str, list[Frame]] = {}
        self.engines: list[int] = []
        self.groups = group_tracker.GroupReader(self.pid)
        self._start_ticks = member.process.stat.start_ticks
        self._apart = member.apart
        self._title = member.process.title
        self._engine: EngineState | None = None
        self._step_began = 0.0
        self._main_module: int | None = None
        self._sys_dict: int | None = None
        self._devices: set[str] = set()
        self._wakeups_by_us = self._routine_samples = 0
        self._engine_keys: dict[int, str | None] = {}
        self._library = library
        self._waits = server_samples.Waits(self.pid, finder)

    def sample(self, with_stacks: bool = True, routine: bool = False) -> Sample | None:
        """None once the process has ended. Never pauses it. A routine one trusts what earlier ones found out."""
        own = procfs.read_stat(self.pid)
        if own is None or not self.is_alive():
            return None
        counted = activity.read(self.pid, own, self._apart)
        sample, self.rank.children = counted.sample, counted.children
        self.dump = dump = self._dump() if with_stacks and self.reads_stacks else None
        self.main_id = ray.main_id(dump, self.pid) if dump else self.pid
        if self.main_id != self.pid and (task := procfs.read_stat(self.pid, f"task/{self.main_id}/stat")):
            sample.state, sample.wakeups = task.state, activity.wakeups(self.pid, self.main_id)
            sample.kernel_wait = (procfs.read(self.pid, f"task/{self.main_id}/wchan") or "").strip("0\n")
        if sample.wakeups is not None:
            sample.wakeups -= self._wakeups_by_us
        if dump is None:
            activity.add_children_and_sockets(sample, self.pid, own, counted.descendants)
            if not self.is_alive():
                return None
            self.rank.process_groups = self.groups.unread()
            return sample
        with self.heap() as heap:
            self._add_threads(counted, heap, dump, routine)
            self._add_groups(sample, heap)
            self._add_engine(sample, heap, dump)
            children = awaited.children(heap, dump.main, counted.descendants)
        activity.add_children_and_sockets(sample, self.pid, own, children)
        threads = [thread.usage.id for thread in sample.threads if thread.usage]
        sample.output_blocked = activity.output_is_blocked(self.pid, threads)
        self._add_gpu(sample)
        sample.sleepers = [*filter(None, map(self._sleeper, awaited.asleep(dump.main, children)[:_MAX_SLEEPERS]))]
        self._waits.add_servers(sample, dump, children, self._asleep, self._leaves(sample))
        return sample

    def _dump(self) -> pyspy.Dump | None:
        try:
            read = self.stack_reader.dump
            dump = reader.whole(self.pid, read) if self._title else read()  # an idle engine may spin
        except pyspy.SpyFailed as error:
            self.rank.problem, self.rank.remedy = access.explain(self.pid, error.failure)
            self.is_refused = error.failure in ("refused", "unsupported") and self.is_alive()
            return None
        self.rank.python, self.is_refused, self.by_agent = dump.python, False, dump.by_agent
        self.rank.problem = self.rank.remedy = None
        ray.put_the_task_first(dump, self.pid)
        return awaited.without_its_parents_frames(dump) if self._title else dump

    def _add_engine(self, sample: Sample, heap: Heap, dump: pyspy.Dump) -> None:
        if self._title:
            before, now = self._engine, engines.read(heap, dump, self._title, self._engine)
            if before is None or now.step is None or (before.step, before.in_hand) != (now.step, now.in_hand):
                self._step_began = sample.time
            now.step_seconds = round(sample.time - self._step_began, 1)
            sample.engine = self._engine = now

    def _leaves(self, sample: Sample) -> bool:
        """Whether its call may leave the job: for an engine, or through a process group made by hand."""
        frames = [frame for thread in sample.threads if thread.main for frame in self.stacks[thread.stack]]
        by_hand = any(group.is_foreign for group in self.rank.process_groups)
        # A group that torch does not list shows only among the variables of a close look.
        known = (thread.locals for each in self.rank.samples[-1:] for thread in each.threads if thread.main)
        by_hand = by_hand or any(
            value.holds_a_foreign_group for own in known for each in own.values() for value in each.values()
        )
        return not self._title and (by_hand or any(map(self._waits.finder.turns_to_an_engine, frames)))

    def _add_threads(self, counted: activity.Activity, heap: Heap, dump: pyspy.Dump, routine: bool) -> None:
        variables = [self.variables(heap, thread) for thread in dump.threads]
        if heap.is_open:
            everything = [address for thread in variables for frame in thread for address in frame.values()]
            counted.sample.counters = self._counters(heap, everything, routine)
        joined = awaited.joined_thread(heap, dump.main, dump.threads) if dump.main else None
        self.working_thread = (dump.main, self.main_id) if dump.main else None
        if joined and joined.os_thread_id:
            self.working_thread = joined, joined.os_thread_id
        for spied, found in zip(dump.threads, variables, strict=True):
            thread = self._thread(heap, spied, found)
            thread.main, thread.joined = spied is dump.main, spied is joined
            thread.usage = counted.threads.get(self.main_id if thread.main else spied.os_thread_id or 0)
            if thread.usage:
                woken = counted.sample.wakeups if thread.main else activity.wakeups(self.pid, thread.usage.id)
                thread.usage.wakeups = woken
            counted.sample.threads.append(thread)

    def _add_groups(self, sample: Sample, heap: Heap) -> None:
        found = self.groups.read(heap, lambda: self.modules(heap)) if heap.is_open else self.groups.unread()
        self.rank.process_groups, sample.calls = found, group_tracker.counts(found)

    def heap(self) -> AbstractContextManager[Heap]:
        return open_heap(self.pid, self.rank.python)

    def add_open_calls(self) -> None:
        """The close look at the Flight Recorder."""
        with self.heap() as heap:
            self.groups.add_open_calls(heap, self._places)

    def _places(self, stack: list[pyspy.SpyFrame]) -> list[Frame]:
        """As they would be on a live stack."""
        live = (frame for thread in self.dump.threads for frame in thread.frames) if self.dump else ()
        short = {frame.filename: frame.short_filename for frame in live if not frame.filename.startswith("<")}
        for frame in stack:
            frame.short_filename = short.get(frame.filename) or reader.shortened(frame.filename)
        return list(map(self.frame, reader.of_the_job(stack)))

    def _counters(self, heap: Heap, variables: list[int], routine: bool) -> dict[str, int]:
        """To find the engines, and the names of their hundreds of attributes, costs half as much as py-spy."""
        self._routine_samples = (self._routine_samples + 1) % _ROUTINE_SAMPLES if routine else 0
        if self._routine_samples == 0:
            self.engines, self._engine_keys = deepspeed.find_engines(heap, variables), {}
        with heap.remembering(self._engine_keys):
            return deepspeed.read_counters(heap, self.engines)

    def _thread(self, heap: Heap, spied: pyspy.SpyThread, variables: list[dict[str, int]]) -> Thread:
        frames = [self.frame(frame) for frame in spied.frames]
        self.stacks[key := stack_key(frames)] = frames
        thread = Thread(key, redaction.thread_name(spied.thread_name))
        for index, own in enumerate(map(self._own_variables, spied.frames, variables)):
            contents = _contents(heap, own)
            thread.frame_digests.append(zlib.crc32(repr((own, contents)).encode()))
            integers = {name: Value("int", scalar=held[1]) for name, held in contents.items() if type(held[1]) is int}
            if integers and self._library.is_user_code(frames[index]):
                thread.locals[index] = integers
        return thread

    def _sleeper(self, pid: int) -> Sleeper | None:
        dump = awaited.own_stacks(pid)
        if dump is None or dump.main is None:
            return None
        with open_heap(pid, dump.python) as heap:
            return self._asleep(pid, heap, dump, dump.main)

    def _asleep(self, pid: int, heap: Heap, dump: pyspy.Dump, thread: pyspy.SpyThread) -> Sleeper:
        frames = [self.frame(frame, pid) for frame in thread.frames]
        self.stacks[key := stack_key(frames)] = frames
        self._library.add_users_frames(frames, pid, self.started)
        variables = [frame.addresses for frame in thread.frames]
        if heap.is_open and frames and frames[-1].function == "<module>":
            variables[-1] = Modules(heap, dump.interpreter).globals_of("__main__")
        return Sleeper(pid, key, [zlib.crc32(repr(_contents(heap, own)).encode()) for own in variables])

    def _add_gpu(self, sample: Sample) -> None:
        if not any(name[-1].isdigit() for name in self._devices):  # a rank opens the driver before it picks a card
            self._devices = usage.mapped_devices(self.pid)
        self.rank.uses_cuda = bool(self._devices)
        sample.gpu = self.devices.load(self.pid, self._devices) if self._devices else None

    def unwind_main(self) -> pyspy.SpyThread | None:
        """The pause wakes the rank, which must not pass for progress."""
        main, before = self.dump and self.dump.main, activity.wakeups(self.pid, self.main_id) or 0
        try:
            dump = pyspy.dump_native(self.pid)
            return next((each for each in dump.threads if main and each.thread_id == main.thread_id), dump.main)
        except pyspy.SpyFailed:
            return None
        finally:
            end, entry = time.monotonic() + 1, f"task/{self.main_id}/stat"
            while (now := procfs.read_stat(self.pid, entry)) and now.state in "Rt" and time.monotonic() < end:
                time.sleep(0.005)
            self._wakeups_by_us += (activity.wakeups(self.pid, self.main_id) or before) - before

    def add_waits(self) -> None:
        """The close look at what the rank waits for on its host."""
        look = HostLook(self._library, self.frame, self.started, self._waits.finder)
        began = round(time.monotonic(), 3)
        receivers = self._waits.receivers
        if not receivers and self.rank.samples and self._leaves(self.rank.samples[-1]):
            receivers = self._waits.finder.receivers_of(self.pid)
        processes = look.processes(self.pid, self.dump, receivers)
        self.stacks = self.stacks | look.stacks  # not in place: this may have been abandoned, and be late
        self.rank.host_waits = HostWaits(began, processes) if processes else None

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    def is_alive(self) -> bool:
        if not self.ended and not procfs.is_alive(self.pid, self._start_ticks):
            self.ended_at = time.monotonic()
        return not self.ended

    def variables(self, heap: Heap, thread: pyspy.SpyThread) -> list[dict[str, int]]:
        """The addresses of each frame's variables. A script's top level has globals, which py-spy does not show."""
        return [
            self._globals(heap, frame.filename) if heap.is_open and frame.function == "<module>" else frame.addresses
            for frame in thread.frames
        ]

    def all_variables(self, heap: Heap) -> list[int]:
        """Of all threads, each innermost first."""
        threads = self.dump.threads if self.dump else []
        return [address for thread in threads for own in self.variables(heap, thread) for address in own.values()]

    def _own_variables(self, frame: pyspy.SpyFrame, variables: dict[str, int]) -> dict[str, int]:
        """A global that a heartbeat thread counts up is no sign that this frame moves."""
        if frame.function != "<module>" or not variables:
            return variables
        assigned = self._library.assigned_around(self.frame(frame), self.pid, self.started)
        return {name: address for name, address in variables.items() if assigned is None or name in assigned}

    def _globals(self, heap: Heap, file: str) -> dict[str, int]:
        if not (found := module_globals(heap, self._main_module, file)) and self.dump:
            self._main_module = self.modules(heap).find("__main__")
            found = module_globals(heap, self._main_module, file)
        return {name: address for name, address in found.items() if not name.startswith("__")}

    def modules(self, heap: Heap) -> Modules:
        """The search is slow, and a rank that is inside an import would need it in every sample."""
        found = Modules(heap, self.dump.interpreter if self.dump else None, self._sys_dict)
        self._sys_dict = found.sys_dict
        return found

    def absolute(self, file: str) -> str:
        return procfs.code_file(self.pid, file)

    def frame(self, frame: pyspy.SpyFrame, pid: int | None = None) -> Frame:
        short = paths.in_packages(frame.filename) or frame.short_filename or frame.filename
        return Frame(frame.function, procfs.code_file(pid or self.pid, frame.filename), frame.line, short)


def _contents(heap: Heap, variables: dict[str, int]) -> dict[str, tuple[int, float | None]]:
    """The object in each, and its number: a counter's next value often takes the address of its last."""
    found: dict[str, tuple[int, float | None]] = {}
    for name, address in variables.items():
        with suppress(BadRead):
            found[name] = (held := heap.without_cell(address)), None
            kind = heap.type_of(held).name
            # Of a name like `token`, only whether it is still the same object.
            if kind in ("int", "float") and not redaction.is_secret_name(name):
                found[name] = held, heap.integer(held) if kind == "int" else heap.floating(held)
    return found
