"""Jobs started by torch.multiprocessing.spawn. It sets no variable, so the children's stacks have to tell."""

from __future__ import annotations

from contextlib import suppress

from msgspec import Struct

from hangdoc.collect.discovery import deputies
from hangdoc.collect.discovery.job import Job, Member, in_order
from hangdoc.collect.discovery.markers import number
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.frameworks.pytorch import group_table
from hangdoc.collect.memory.heap import BadRead, Heap, open_heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.stacks import pyspy, reader
from hangdoc.collect.system import procfs

_PARENT_SECONDS = 3 * pyspy.SECONDS


class _Spawned(Struct):
    index: int | None = None  # the first argument of the spawned function
    rank: int | None = None  # what the child put in os.environ
    world_size: int | None = None


def _candidates(parent: Process) -> list[Process]:
    if not parent.is_python or parent.is_launcher:
        return []
    children = [
        child
        for child in parent.children
        if child.is_python and not child.stat.ended and (child.is_spawned or child.stat.forked)
    ]
    return children if children and procfs.has_library(parent.pid, "libtorch") else []


def find(parent: Process) -> Job | None:
    if not (children := _candidates(parent)):
        return None
    probes = deputies.each(probe_child, [child.pid for child in children], pyspy.SECONDS + 1)
    started, indices = deputies.each(started_by, [parent.pid], _PARENT_SECONDS)[0] or (None, {})
    # A deep stack that changes fast, as in torch.compile, may not be readable. Such a rank must not pass for dead.
    probes = [probe or _listed(child, indices) for child, probe in zip(children, probes, strict=True)]
    found = [(child, probe) for child, probe in zip(children, probes, strict=True) if probe]
    if not found:
        return None
    world_size = next((probe.world_size for _, probe in found if probe.world_size), None)
    # On several hosts the index is only the local rank, and the offset is in the user's code.
    index_is_rank = world_size is None or started is None or started == world_size
    members = [
        Member(probe.rank if probe.rank is not None else probe.index if index_is_rank else None, child)
        for child, probe in found
    ]
    if len({member.id for member in members}) < len(members):  # RANK was inherited, not set
        members = [Member(probe.index if index_is_rank else None, child) for child, probe in found]
    expected = set(range(started)) if started and index_is_rank else set()
    return Job(in_order(members), world_size or started, [parent], expected)


def _spawn_frame(dump: pyspy.Dump, function: str) -> pyspy.SpyFrame | None:
    for frame in dump.main_frames:
        if frame.filename.endswith("torch/multiprocessing/spawn.py") and frame.function == function:
            return frame
        if frame.function == "_bootstrap":  # a forked worker has its parent's frames beneath its own
            break
    return None


def _process_object(heap: Heap, dump: pyspy.Dump) -> dict[str, int]:
    return heap.attributes(frame.addresses["self"]) if (frame := dump.main_frame("_bootstrap")) else {}


def _was_adopted(heap: Heap, dump: pyspy.Dump, pid: int) -> bool:
    """What a rank forked has that rank's frames, and gets a new parent when the rank dies."""
    with suppress(BadRead, KeyError, IndexError):
        parent = procfs.status(int(procfs.status(pid)["PPid"]))["NSpid"].split()[-1]
        return heap.integer(_process_object(heap, dump)["_parent_pid"]) != int(parent)
    return False


def _index_at_exit(heap: Heap, dump: pyspy.Dump) -> int | None:
    """A rank whose function has returned may wait long for a thread. Its Process object still says what it ran."""
    with suppress(BadRead, KeyError, IndexError):
        process = _process_object(heap, dump)
        if heap.function_place(process["_target"])[0].endswith("torch/multiprocessing/spawn.py"):
            return heap.integer(heap.sequence(process["_args"])[1])
    return None


def probe_child(pid: int) -> _Spawned | None:
    try:
        dump = reader.whole(pid)
    except pyspy.SpyFailed as error:
        # It cannot be told from a worker. Counting it lets the user hear of the refusal.
        return _Spawned() if error.failure == "refused" and procfs.is_spawned(pid) else None
    frame, probe = _spawn_frame(dump, "_wrap"), _Spawned()
    with open_heap(pid, dump.python) as heap, suppress(BadRead, KeyError):
        if _was_adopted(heap, dump, pid):
            return None
        probe.index = heap.integer(frame.addresses["i"]) if frame else _index_at_exit(heap, dump)
        if probe.index is not None:
            modules = Modules(heap, dump.interpreter)
            environment = modules.environment("RANK", "WORLD_SIZE")
            probe.rank = number(environment, "RANK")
            probe.world_size = group_table.world_size(heap, modules) or number(environment, "WORLD_SIZE")
    return probe if frame or probe.index is not None else None


def started_by(parent: int) -> tuple[int | None, dict[int, int]]:
    """How many the parent has started, and the index of each by its PID as the parent sees it."""
    count, indices = None, {}
    with suppress(pyspy.SpyFailed, BadRead, KeyError), reader.opened(parent) as (dump, heap):
        if frame := _spawn_frame(dump, "start_processes"):
            count = heap.integer(heap.without_cell(frame.addresses["nprocs"]))
            for index, process in enumerate(heap.sequence(heap.without_cell(frame.addresses["processes"]))):
                indices[heap.integer(heap.follow(process, "_popen.pid"))] = index
    return count, indices


def _listed(child: Process, indices: dict[int, int]) -> _Spawned | None:
    own_pid = procfs.own_pid(child.pid)
    return _Spawned(indices[own_pid]) if own_pid in indices else None
