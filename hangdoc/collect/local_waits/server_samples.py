"""What a sample keeps of the servers that a resting rank waits for: enough to tell whether they get on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import lru_cache, partial

from hangdoc.collect.discovery.table import title_of
from hangdoc.collect.frameworks import engines
from hangdoc.collect.gpu import usage
from hangdoc.collect.local_waits import awaited, syscalls, tasks
from hangdoc.collect.local_waits.server_finder import Finder, Server
from hangdoc.collect.local_waits.thread_waits import waits_for_ranks
from hangdoc.collect.memory.heap import Heap, open_heap
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.system import activity, deadline, procfs, sockets
from hangdoc.evidence import paths
from hangdoc.evidence.engine import EngineState
from hangdoc.evidence.host import Companion, Peer, Sleeper
from hangdoc.evidence.snapshot import Sample

# With py-spy's time for the rank itself, this stays within what a sample may take.
_SECONDS = 2.5
_MAX_THREADS = 256
_MAX_DUMPS = 12
_MAX_SLEEPERS = 32
_DUMP_IS_FRESH_SECONDS = 0.4
_DEVICES_ARE_FRESH_SECONDS = 30.0
_SURELY_BUSY_GPU_MEMORY_PERCENT = 10
_dumping = threading.Lock()

ReadSleeper = Callable[[int, Heap, pyspy.Dump, pyspy.SpyThread], Sleeper]


class Waits:
    """Of one rank's threads, and of the children that it waits for."""

    def __init__(self, pid: int, finder: Finder) -> None:
        self.finder = finder
        self._pid = pid
        self._peers: dict[int, list[Peer]] = {}  # by thread
        self._place: object = None
        self._engines: dict[int, EngineState] = {}  # by PID, as last read
        self.receivers: list[int] = []  # as of the last sample

    def add_servers(
        self, sample: Sample, dump: pyspy.Dump, children: dict[int, procfs.Stat], read: ReadSleeper, leaves: bool
    ) -> None:
        """Only for a rank that is where it last was, and not with the other ranks. A healthy job seldom pays for it."""
        # The standard library's frames change with each timeout inside one wait.
        frames = [each for each in dump.main_frames if not paths.in_standard_library(each.filename)]
        before, self._place = self._place, [(each.filename, each.line) for each in frames]
        self.receivers = []
        if before != self._place or (waits_for_ranks(dump) and not leaves):
            self._peers = {}
            return
        asking = (
            own for own, spied in zip(sample.threads, dump.threads, strict=True) if not awaited.fetches_a_batch(spied)
        )
        threads = [(self._pid, thread.usage.id) for thread in asking if thread.usage]
        threads += [(child, child) for child in children] if awaited.waits_for_children(dump.main) else []
        end = time.monotonic() + _SECONDS
        sample.companions = deadline.within(_SECONDS, lambda: _counted(self._servers(threads, leaves))) or []
        if not sample.companions or max(each.gpu_memory_percent for each in sample.companions) >= (
            _SURELY_BUSY_GPU_MEMORY_PERCENT
        ):
            return
        pids = list(dict.fromkeys(each.pid for each in sorted(sample.companions, key=lambda each: not each.runs)))
        stirring: list[tuple[int, pyspy.Dump, dict[int, procfs.Stat]]] = []
        deadline.within(end - time.monotonic(), partial(_add_stirring, pids, self.receivers, stirring, end))
        for process in list(stirring):
            sample.sleepers = sample.sleepers + self._sleepers(*process, read)

    def _servers(self, threads: list[tuple[int, int]], leaves: bool) -> list[Server]:
        """Each thread is a PID and an id. One that is between two calls, or was interrupted, waits as it did."""
        found = {}
        for pid, id in threads[:_MAX_THREADS]:
            call = syscalls.current(pid, id)
            if peers := self.finder.peers_of(call) if call else self._peers.get(id):
                found[id] = peers
        self._peers = found
        self.receivers = self.finder.receivers_of(self._pid) if leaves else []
        return self.finder.servers(found, self.receivers)

    def _sleepers(self, pid: int, dump: pyspy.Dump, stats: dict[int, procfs.Stat], read: ReadSleeper) -> list[Sleeper]:
        ours = {peer.connection for peers in self._peers.values() for peer in peers}
        found, title = [], title_of(pid)
        with open_heap(pid, dump.python) as heap:
            own = ((each, stats.get(pid if each is dump.main else each.os_thread_id or 0)) for each in dump.threads)
            # Before Python 3.11 only the main thread has an id, so any other may be one of these.
            threads = [(each, stat) for each, stat in own if stat or not (each is dump.main or each.os_thread_id)]
            suspended = tasks.suspended(heap, dump)
            threads += [(each, None) for each in suspended if each.frames[0].name == "sleep"]
            for thread, stat in [pair for pair in threads if pair[0].frames][:_MAX_SLEEPERS]:
                found.append(sleeper := read(pid, heap, dump, thread))
                sleeper.thread = thread.thread_id or 0
                sleeper.has_the_request = bool(ours.intersection(tasks.connections(pid, heap, thread)))
                sleeper.cpu_seconds, sleeper.runs = (stat.cpu_seconds, stat.state == "R") if stat else (0.0, False)
                if thread is dump.main and title:
                    sleeper.engine = self._engines[pid] = engines.read(heap, dump, title, self._engines.get(pid))
        return found


def _counted(servers: list[Server]) -> list[Companion]:
    traffic = sockets.traffic([pid for server in servers for pid in server.family]) if servers else {}
    found = []
    for server in servers:
        for pid, stat in server.family.items():
            devices = _devices(pid, int(time.monotonic() / _DEVICES_ARE_FRESH_SECONDS))
            load = usage.load(pid, devices) if devices else None
            counted = Companion(
                pid,
                server.pid,
                round(stat.cpu_seconds + stat.reaped_cpu_seconds * (not server.above_the_job), 2),
                io_bytes=None if server.above_the_job else activity.moved_by(pid),  # it counts reaped children's too
                received_bytes=traffic[pid][0] if pid in traffic else None,
                runs=any(thread.state == "R" for thread in procfs.thread_stats(pid).values()),
                gpu_memory_percent=load.memory_percent if load else 0,
                gpu_kernel_percent=load.least_kernel_percent if load else 0,
                waiters=server.waiters,
                named=server.named,
                receives=server.receives,
            )
            found.append(counted)
    return found


@lru_cache(maxsize=256)
def _devices(pid: int, _moment: int) -> set[str]:
    return usage.mapped_devices(pid)


def _add_stirring(
    pids: list[int], receivers: list[int], found: list[tuple[int, pyspy.Dump, dict[int, procfs.Stat]]], end: float
) -> None:
    """The Python processes that run or sleep somewhere, with those threads. An event loop may be timing a sleep."""
    for pid in pids:
        if len(found) == _MAX_DUMPS or time.monotonic() > end:
            return
        threads = procfs.thread_stats(pid)
        blocked = {id: call for id in list(threads)[:_MAX_THREADS] if (call := syscalls.current(pid, id))}
        chosen = {
            id: stat
            for id, stat in threads.items()
            if stat.state == "R" or (id in blocked and syscalls.is_a_sleep(blocked[id]))
        }
        if title_of(pid):
            chosen |= {id: stat for id, stat in threads.items() if id == pid}
        elif pid in receivers:  # any of its threads may take the weights
            chosen = threads
        has_a_timer = any(call.name == "epoll" and call.signed(3) >= 0 for call in blocked.values())
        is_readable = awaited.runs_python(pid) and all(thread.state != "D" for thread in threads.values())
        if (chosen or has_a_timer) and is_readable:
            with _dumping:  # many ranks may wait for one server
                dump = _stacks(pid, int(time.monotonic() / _DUMP_IS_FRESH_SECONDS))
            found += [(pid, dump, chosen)] if dump else []


@lru_cache(maxsize=_MAX_DUMPS)
def _stacks(pid: int, _moment: int) -> pyspy.Dump | None:
    return awaited.own_stacks(pid)
