"""Ray Train and async actors run the job's code on another thread than the main one. That thread takes its place."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, open_heap
from hangdoc.collect.stacks.pyspy import Dump, SpyThread
from hangdoc.collect.system import procfs
from hangdoc.evidence import ray


def _files(thread: SpyThread) -> list[str]:
    return [frame.filename for frame in thread.frames]


def _worker_loop(dump: Dump) -> SpyThread | None:
    return next((each for each in dump.threads if each.frames and ray.is_worker_loop(each.frames[-1].filename)), None)


def _tasks(dump: Dump) -> list[SpyThread]:
    """The oldest first."""
    return [thread for thread in reversed(dump.threads) if ray.runs_a_task(_files(thread), thread.thread_name)]


def is_idle(dump: Dump) -> bool:
    return _worker_loop(dump) is not None and not _tasks(dump)


def put_the_task_first(dump: Dump, pid: int) -> None:
    """Of several, the one that trains."""
    if _worker_loop(dump) and (tasks := _tasks(dump)):
        dump.main = task = next((each for each in tasks if ray.trains(_files(each))), tasks[0])
        task.os_thread_id = task.os_thread_id or _native_id(dump, task, pid)


def main_id(dump: Dump, pid: int) -> int:
    """The kernel's number for the thread that counts as the main one."""
    stands_in = dump.main is not None and (loop := _worker_loop(dump)) is not None and loop is not dump.main
    return (dump.main.os_thread_id if dump.main and stands_in else None) or pid


def _native_id(dump: Dump, thread: SpyThread, pid: int) -> int | None:
    """Before Python 3.11, py-spy gives none without a pause. A threading.Thread knows its own."""
    with open_heap(pid, dump.python) as heap, suppress(BadRead, KeyError):
        if thread.frames[-1].function == "_bootstrap":
            own = heap.integer(heap.follow(thread.frames[-1].addresses["self"], "_native_id"))
            return procfs.our_thread_ids(pid).get(own) if procfs.has_other_pids(pid) else own
    return None
