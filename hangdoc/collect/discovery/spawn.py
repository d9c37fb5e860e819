"""Jobs started by torch.multiprocessing.spawn. It sets no variable, so the children's stacks have to tell."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect import deadline, procfs, pyspy
from hangdoc.collect.discovery.job import Job, Member
from hangdoc.collect.discovery.markers import number
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.memory.heap import BadRead, open_heap
from hangdoc.collect.memory.interpreter import Modules, find_sys


@dataclass
class _Spawned:
    index: int | None = None  # the first argument of the spawned function
    rank: int | None = None  # what the child put in os.environ
    world_size: int | None = None


def candidates(parent: Process) -> list[Process]:
    if not parent.is_python or parent.is_launcher:
        return []
    children = [
        child
        for child in parent.children
        if child.is_python and not child.stat.ended and (child.is_spawned or child.stat.forked)
    ]
    return children if children and procfs.has_library(parent.pid, "libtorch") else []


def find(parent: Process) -> Job | None:
    children = candidates(parent)
    probes = deadline.each(_probe, children, pyspy.SECONDS + 1)
    found = [(child, probe) for child, probe in zip(children, probes, strict=True) if probe]
    if not found:
        return None
    world_size = next((probe.world_size for _, probe in found if probe.world_size), None)
    started = _started_count(parent)
    # On several hosts the index is only the local rank, and the offset is in the user's code.
    index_is_rank = world_size is None or started is None or started == world_size
    members = [
        Member(probe.rank if probe.rank is not None else probe.index if index_is_rank else None, child)
        for child, probe in found
    ]
    if len({member.id for member in members}) < len(members):  # RANK was inherited, not set
        members = [Member(probe.index if index_is_rank else None, child) for child, probe in found]
    members.sort(key=lambda member: member.rank or 0)
    expected = set(range(started)) if started and index_is_rank else set()
    return Job(members, world_size or started, [parent], expected)


def _spawn_frame(dump: pyspy.Dump, function: str) -> pyspy.SpyFrame | None:
    frames = dump.main.frames if dump.main else []
    for frame in frames:
        if frame.filename.endswith("torch/multiprocessing/spawn.py") and frame.function == function:
            return frame
        if frame.function == "_worker_loop":  # a forked DataLoader worker has its parent's frames beneath its own
            break
    return None


def _probe(child: Process) -> _Spawned | None:
    try:
        dump = pyspy.dump(child.pid)
    except pyspy.SpyFailed as error:
        # It cannot be told from a worker. Counting it lets the user hear of the refusal.
        return _Spawned() if error.failure == "refused" and child.is_spawned else None
    if (frame := _spawn_frame(dump, "_wrap")) is None:
        return None
    probe = _Spawned()
    with open_heap(child.pid, dump.python) as heap, suppress(BadRead, KeyError):
        if heap:
            probe.index = heap.integer(frame.addresses["i"])
            modules = Modules(heap, find_sys(heap, dump.interpreter))
            environment = modules.environment("RANK", "WORLD_SIZE")
            probe.rank = number(environment, "RANK")
            probe.world_size = modules.default_group_size() or number(environment, "WORLD_SIZE")
    return probe


def _started_count(parent: Process) -> int | None:
    with suppress(pyspy.SpyFailed, BadRead, KeyError):
        dump = pyspy.dump(parent.pid)
        with open_heap(parent.pid, dump.python) as heap:
            if heap and (frame := _spawn_frame(dump, "start_processes")):
                return heap.integer(heap.without_cell(frame.addresses["nprocs"]))
    return None
