"""The close look at a rank's threads, and at the children and servers that they wait for."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from hangdoc.collect.discovery import servers
from hangdoc.collect.discovery.table import lineage, title_of
from hangdoc.collect.frameworks import ray
from hangdoc.collect.local_waits import awaited, channels, lock_files, syscalls, tasks
from hangdoc.collect.local_waits.objects import LockFinder, path_in
from hangdoc.collect.local_waits.server_finder import Finder, Server
from hangdoc.collect.memory.heap import BadRead, Heap, open_heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.source.values import ValueReader
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.system import procfs
from hangdoc.evidence import redaction
from hangdoc.evidence.host import HostThread, Process
from hangdoc.evidence.snapshot import Frame, stack_key
from hangdoc.evidence.zero3 import Method

_SECONDS = 4.0
_MAX_CHILDREN = 256
_MAX_STACKS = 6  # of children that are not idle
_MAX_FILES = 3
_MAX_SERVER_THREADS = 64
_WAITS_FOR_RANKS = re.compile(r".*/(torch/(distributed/distributed_c10d|autograd/\w+)\.py|deepspeed/comm/)")
_BUILD_SETTING = re.compile(r"(TORCHINDUCTOR|TRITON)_CACHE_DIR|TORCHINDUCTOR_COMPILE_THREADS")
_WAITS_NATIVELY = re.compile(r".*/(torch|deepspeed)/")
_WAITS_FOR_CHILDREN = re.compile(
    r".*/(multiprocess(ing)?/|concurrent/futures/|subprocess\.py|torch/utils/data/|datasets/utils/py_utils\.py)"
)


@dataclass
class HostLook:
    library: SourceLibrary
    frame_of: Callable[[pyspy.SpyFrame, int], Frame]
    started: float  # of the rank, whose code its children run
    finder: Finder
    stacks: dict[str, list[Frame]] = field(default_factory=dict)
    _end: float = field(default_factory=lambda: time.monotonic() + _SECONDS)

    def processes(self, pid: int, dump: pyspy.Dump | None, receivers: list[int]) -> list[Process]:
        """Nothing for a rank that plainly waits for other ranks."""
        own = procfs.read_stat(pid)
        if own is None or (own.state != "D" and dump and waits_for_ranks(dump) and not receivers):
            return []
        rank = self._process(pid, own, dump, is_child=False)
        rank.build_settings = [name for name in procfs.environment(pid) or () if _BUILD_SETTING.fullmatch(name)]
        found = {each.pid: each for each in (rank, *(self._children(pid) if self._may_wait_for_a_child(rank) else []))}
        awaited_peers = {each.id or 0: each.peers for process in found.values() for each in process.threads}
        for server in self.finder.servers(awaited_peers, receivers) if dump else ():
            read = {key for key, process in found.items() if process.server}
            found |= {each.pid: each for each in self._server(server, read)}
        return list(found.values())

    def _server(self, server: Server, read: set[int]) -> list[Process]:
        """Those that are on a core come first, since not all may be read. Any worker of an engine may be the one."""
        processes, stacks_left = {}, _MAX_STACKS
        for pid, found in sorted(server.family.items(), key=lambda pair: (pair[0] != server.pid, pair[1].state != "R")):
            if pid in read or found.ended:
                continue
            title = title_of(pid)
            reads = (stacks_left > 0 or bool(title)) and time.monotonic() < self._end and awaited.runs_python(pid)
            dump = awaited.own_stacks(pid) if reads else None
            stacks_left -= reads and not title
            process = processes[pid] = self._process(pid, found, dump, is_child=False, server=server.pid)
            process.idle, process.title = dump is not None and awaited.is_idle(dump), title
        if top := processes.get(server.pid):
            top.script = next((redaction.path(each.program) for each in lineage(top.pid)[:1] if each.is_python), None)
            top.named = server.pid in servers.named()
        return list(processes.values())

    def _may_wait_for_a_child(self, rank: Process) -> bool:
        for thread in rank.threads:
            frames, call = self.stacks.get(thread.stack or "", []), thread.call
            if thread.main or any(map(self.library.is_user_code, frames)):
                on_a_pipe = call and call.channel and call.channel.other_end
                if on_a_pipe or (call and call.action == "child") or thread.state == "D":
                    return True
                if any(_WAITS_FOR_CHILDREN.match(frame.file) for frame in frames[:4]):
                    return True
        return False

    def _children(self, pid: int) -> list[Process]:
        """There may be dozens of workers. Those that do not look idle are read first."""
        living = [(child, found) for child, found in procfs.descendants([pid]).items() if not found.ended]
        living.sort(key=lambda pair: "poll" in (procfs.read(pair[0], "wchan") or ""))
        children, stacks_left = [], _MAX_STACKS
        for child, found in living[:_MAX_CHILDREN]:
            process = Process(child, procfs.program(child), found.parent, found.state, found.forked)
            is_python = awaited.runs_python(child)
            if time.monotonic() < self._end and (stacks_left or not is_python):
                dump = awaited.own_stacks(child) if is_python else None
                process.idle = dump is not None and awaited.is_idle(dump)
                frames = dump.main_frames if dump and process.idle else []
                process.of_a_pool = any(frame.function in ("worker", "_process_worker") for frame in frames)
                if not process.idle:
                    process = self._process(child, found, dump, is_child=True)
                    stacks_left -= bool(dump and any(self._is_users(thread) for thread in process.threads))
            children.append(process)
        return children

    def _is_users(self, thread: HostThread) -> bool:
        return any(map(self.library.is_user_code, self.stacks.get(thread.stack or "", [])))

    def _process(
        self, pid: int, found: procfs.Stat, dump: pyspy.Dump | None, is_child: bool, server: int | None = None
    ) -> Process:
        process = Process(pid, procfs.program(pid), found.parent, found.state, found.forked, server=server)
        started = found.started if server else self.started
        if dump is None:
            process.threads = [HostThread(main=True, id=pid)]
            _add_call(pid, process.threads[0])
            return process
        pairs = [(spied, self._thread(pid, spied, dump, started)) for spied in dump.threads if spied.frames]
        process.threads = [thread for _, thread in pairs]
        blocked = [_add_call(pid, thread) for thread in process.threads]
        for (spied, thread), syscall in zip(pairs, blocked, strict=True):
            thread.peers = self.finder.peers_of(syscall) if syscall and not awaited.fetches_a_batch(spied) else []
        with open_heap(pid, dump.python) as heap:
            if not heap.is_open:
                return process
            for spied, thread in pairs:
                self._add_from_memory(pid, heap, dump, spied, thread)
                if is_child:
                    self._add_values(heap, spied, thread)
            if any(self._may_wait_on_a_lock(thread) for thread in process.threads):
                finder = LockFinder(heap, dump, self.library.vocabulary.names)
                for (spied, thread), syscall in zip(pairs, blocked, strict=True):
                    self._add_locks(pid, heap, finder, spied, thread, syscall)
                used = {thread.waits_on for thread in process.threads}
                used |= {
                    key for each in process.threads for names in each.lock_names.values() for key in names.values()
                }
                process.locks = {key: lock for key, lock in finder.locks.items() if key in used}
            if server:
                self._add_requests(process, heap, dump, pairs, started)
        return process

    def _add_requests(
        self,
        process: Process,
        heap: Heap,
        dump: pyspy.Dump,
        pairs: list[tuple[pyspy.SpyThread, HostThread]],
        started: float,
    ) -> None:
        """Which thread or task of a server has which connection."""
        waiting = [(task, self._thread(process.pid, task, dump, started)) for task in tasks.suspended(heap, dump)]
        for _, thread in waiting:
            thread.is_a_task = True
            process.threads.append(thread)
        for spied, thread in [*pairs[:_MAX_SERVER_THREADS], *waiting]:
            thread.connections = tasks.connections(process.pid, heap, spied)

    def _thread(self, pid: int, spied: pyspy.SpyThread, dump: pyspy.Dump, started: float) -> HostThread:
        frames = [self.frame_of(frame, pid) for frame in spied.frames]
        self.stacks[key := stack_key(frames)] = frames
        for frame in frames:
            self.library.add_frame(frame, pid, started)
        is_main = spied is dump.main
        id = ray.main_id(dump, pid) if is_main else spied.os_thread_id
        return HostThread(key, is_main, redaction.thread_name(spied.thread_name), id, spied.thread_id)

    def _add_from_memory(
        self, pid: int, heap: Heap, dump: pyspy.Dump, spied: pyspy.SpyThread, thread: HostThread
    ) -> None:
        if joined := awaited.joined_thread(heap, spied, dump.threads):
            thread.joins = joined.thread_id
        thread.awaits_child = procfs.our_pid(pid, awaited.named_child(heap, spied))
        if polled := lock_files.polled_for(heap, spied):
            thread.lock_file = lock_files.read(pid, *polled)
        if thread.call and (channel := thread.call.channel) and channel.peer:
            port = Modules(heap, dump.interpreter).environment("MASTER_PORT").get("MASTER_PORT")
            channel.to_store = channel.peer.endswith(f":{port}")
        if thread.state != "D" and any(awaited.is_loader_code(frame.filename) for frame in spied.frames[1:]):
            thread.files = self._files_named(pid, heap, spied)

    def _files_named(self, pid: int, heap: Heap, spied: pyspy.SpyThread) -> list[str]:
        """A string is kept only if it is the path of a file. The frames are those that the loader has called."""
        files: list[str] = []
        for frame in spied.frames:
            if frame.function == "fetch" and awaited.is_loader_code(frame.filename):
                return list(dict.fromkeys(files))[:_MAX_FILES]
            is_users = self.library.is_user_code(self.frame_of(frame, pid))
            for name, address in frame.addresses.items() if is_users else ():
                text = None if redaction.is_secret_name(name) else path_in(heap, address)
                if text and time.monotonic() < self._end:
                    path = procfs.absolute(pid, text)
                    status = channels.status_of(channels.seen_by(pid, path))
                    if isinstance(status, os.stat_result) and not stat.S_ISDIR(status.st_mode):
                        files.append(redaction.path(path))
        return []

    def _add_values(self, heap: Heap, spied: pyspy.SpyThread, thread: HostThread) -> None:
        values = ValueReader(heap, self.library.vocabulary, {})
        for index, frame in enumerate(self.stacks[thread.stack or ""]):
            if self.library.is_user_code(frame) or awaited.is_loader_code(frame.file):
                thread.locals[index] = values.variables(spied.frames[index].addresses, 0)

    def _may_wait_on_a_lock(self, thread: HostThread) -> bool:
        """Or for a child, which may have been forked while another thread held one."""
        frames = self.stacks[thread.stack or ""]
        if any(_WAITS_FOR_CHILDREN.match(frame.file) for frame in frames[:4]):
            return thread.main
        in_a_futex = thread.call.action == "futex" if thread.call else thread.state != "R"
        return in_a_futex and (thread.main or self._is_users(thread)) and not _WAITS_NATIVELY.match(frames[0].file)

    def _add_locks(
        self,
        pid: int,
        heap: Heap,
        finder: LockFinder,
        spied: pyspy.SpyThread,
        thread: HostThread,
        syscall: syscalls.Syscall | None,
    ) -> None:
        frames = self.stacks[thread.stack or ""]
        for index, frame in enumerate(frames):
            if self.library.is_user_code(frame) and (names := finder.names(spied, spied.frames[index])):
                thread.lock_names[index] = names
        futex = syscall.arguments[0] if syscall and syscall.name == "futex" else None
        thread.waits_on = finder.awaited(spied, futex) if thread.main or self._is_users(thread) else None
        if 0 in thread.lock_names and (futex or not thread.call):
            self._keep_where_locks_are_made(pid, heap, spied.frames[0], frames[0])

    def _keep_where_locks_are_made(self, pid: int, heap: Heap, spied: pyspy.SpyFrame, frame: Frame) -> None:
        """A fix goes there: the top level of the file, and the `__init__` of the frame's object."""
        self.library.add_frame(Frame("<module>", frame.file, frame.line, frame.short_file), pid, self.started)
        with suppress(BadRead, KeyError):
            own_class = heap.type_of(heap.without_cell(spied.addresses["self"]))
            file, line = heap.function_place(heap.class_attributes(own_class)["__init__"])
            if file == spied.filename:
                self.library.add_method("__init__", Method(frame.file, line), pid, self.started)


def waits_for_ranks(dump: pyspy.Dump) -> bool:
    """On a GPU the main thread rests in backward() while hooks run on a thread that `threading` did not start."""
    main = dump.main_frames[:1]
    hooks = [
        thread.frames[0]
        for thread in dump.threads
        if thread is not dump.main and thread.frames and not thread.frames[-1].filename.endswith("/threading.py")
    ]
    innermost = hooks if hooks and main and "/torch/autograd/" in main[0].filename else main
    return bool(innermost) and all(_WAITS_FOR_RANKS.match(frame.filename) for frame in innermost)


def _add_call(pid: int, thread: HostThread) -> syscalls.Syscall | None:
    if thread.id is None:
        return None
    thread.state = found.state if (found := procfs.read_stat(pid, f"task/{thread.id}/stat")) else ""
    if syscall := syscalls.current(pid, thread.id):
        thread.call = syscalls.explain(syscall, may_ask=thread.state != "D")
        link = f"fd/{syscall.locked_descriptor}"
        if syscall.locked_descriptor is not None and (path := procfs.link(pid, link)):
            thread.lock_file = lock_files.read(
                pid, path.removesuffix(" (deleted)"), "kernel", procfs.through(pid, link)
            )
    return syscall
