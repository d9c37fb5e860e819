"""Which thread or child a rank waits for, as the standard library's own frames tell."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import pairwise

from hangdoc.collect.discovery.table import title_of
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.stacks import pyspy, reader
from hangdoc.collect.stacks.pyspy import SpyFrame, SpyThread
from hangdoc.collect.system import agents, procfs

_ONE_CHILD = re.compile(r".*/(subprocess|multiprocess(ing)?/popen_\w+)\.py")
_WORKERS = re.compile(r".*/(multiprocess(ing)?/|torch/utils/data/dataloader\.py)")
_PROCESS = re.compile(r".*/multiprocess(ing)?/process\.py")
_QUEUES = re.compile(r".*/multiprocess(ing)?/queues\.py")
_POLLS_WORKERS = re.compile(r".*/datasets/utils/py_utils\.py:iflatmap_unordered")
_SHARER = re.compile(r".*/multiprocess(ing)?/resource_sharer\.py")
_JOIN = re.compile(r".*/threading\.py")
_TASK_LOOPS = ("_worker_loop", "worker", "_process_worker")


def _number_of_self(heap: Heap, thread: SpyThread, file: re.Pattern[str], attribute: str) -> int | None:
    for frame in thread.frames:
        if file.match(frame.filename) and frame.function not in ("run", "_bootstrap", "_bootstrap_inner"):
            with suppress(BadRead, KeyError):
                return heap.integer(heap.follow(frame.addresses["self"], attribute))
    return None


def joined_thread(heap: Heap, main: SpyThread, threads: list[SpyThread]) -> SpyThread | None:
    ident = _number_of_self(heap, main, _JOIN, "_ident")
    return next((thread for thread in threads if ident and thread.thread_id == ident), None)


def named_child(heap: Heap, thread: SpyThread) -> int | None:
    return _number_of_self(heap, thread, _ONE_CHILD, "pid")


def polls_workers(thread: SpyThread) -> SpyFrame | None:
    """The frame in which datasets asks for its workers' results, 20 times a second."""
    return next((each for each in thread.frames if _POLLS_WORKERS.fullmatch(f"{each.filename}:{each.function}")), None)


def is_loader_code(file: str) -> bool:
    return "/torch/utils/data/" in file


def fetches_a_batch(thread: SpyThread) -> bool:
    """A tensor's memory comes through a socket of the DataLoader's worker, which makes no server of that worker."""
    files = [frame.filename for frame in thread.frames]
    return any(map(_SHARER.match, files)) and any(map(is_loader_code, files))


def _polled_manager(heap: Heap, thread: SpyThread) -> int | None:
    """The child that keeps the workers' queue. It answers each poll, which is no work."""
    with suppress(BadRead, KeyError):
        if frame := polls_workers(thread):
            return heap.integer(heap.follow(frame.addresses["manager"], "_process._popen.pid"))
    return None


def children(heap: Heap, main: SpyThread | None, descendants: dict[int, procfs.Stat]) -> dict[int, procfs.Stat]:
    """All of them, unless the stack narrows it down. That keeps a log shipper from passing for a stuck child."""
    if main is None or not descendants:
        return descendants
    number = named_child(heap, main)
    if number and (named := {pid for pid in descendants if procfs.own_pid(pid) == number}):
        chosen = named
    elif polls_workers(main) or any(_WORKERS.match(frame.filename) for frame in main.frames[:3]):
        chosen = {pid for pid, found in descendants.items() if found.forked or procfs.is_spawned(pid)}
        if manager := _polled_manager(heap, main):
            chosen = {pid for pid in chosen if procfs.own_pid(pid) != manager}
    else:
        return descendants
    for pid, found in descendants.items():  # parents come first
        if found.parent in chosen:
            chosen.add(pid)
    return {pid: found for pid, found in descendants.items() if pid in chosen}


def runs_python(pid: int) -> bool:
    program = procfs.link(pid, "exe")
    return os.path.basename(program).startswith(("python", "pypy")) if program else agents.find(pid) is not None


def own_stacks(pid: int) -> pyspy.Dump | None:
    """Of a child."""
    try:
        return without_its_parents_frames((reader.whole if title_of(pid) else reader.dump)(pid))
    except pyspy.SpyFailed:
        return None


def without_its_parents_frames(dump: pyspy.Dump) -> pyspy.Dump:
    """A fork has copied those."""
    for thread in dump.threads:
        for index, frame in enumerate(thread.frames):
            if frame.function == "_bootstrap" and _PROCESS.match(frame.filename):
                thread.frames = thread.frames[: index + 1]
                break
    return dump


def is_idle(dump: pyspy.Dump) -> bool:
    """A worker of a DataLoader or a pool that waits for its next task."""
    return any(
        inner.function == "get" and _QUEUES.match(inner.filename) and _hands_out_tasks(outer)
        for inner, outer in pairwise(dump.main_frames)
    )


def _hands_out_tasks(frame: SpyFrame) -> bool:
    return frame.function in _TASK_LOOPS and bool(re.search(r"/(_utils/worker|pool|process)\.py$", frame.filename))


def waits_for_children(main: SpyThread | None) -> bool:
    if main and polls_workers(main):
        return True
    frames = main.frames[:4] if main else []
    return any(_ONE_CHILD.match(each.filename) or _WORKERS.match(each.filename) for each in frames)


def asleep(main: SpyThread | None, children: dict[int, procfs.Stat]) -> list[int]:
    """The awaited Python children that are in time.sleep()."""
    if not waits_for_children(main):
        return []
    return [pid for pid in children if "nanosleep" in (procfs.read(pid, "wchan") or "") and runs_python(pid)]
