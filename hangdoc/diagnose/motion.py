"""Whether a rank moves between samples."""

from __future__ import annotations

from hangdoc.diagnose.meaning import Role, origin, role
from hangdoc.evidence.snapshot import Frame, Sample, Snapshot, Thread

# Of one core. A blocked gloo rank stays below 1%: its socket thread only wakes on a timer.
BUSY_SHARE = 0.1
# Bytes a second. Less is a log line or a heartbeat.
BUSY_IO_RATE = 64 * 1024


def working_threads(snapshot: Snapshot, sample: Sample) -> list[Thread]:
    """The thread that trains, not heartbeats and loggers. On a GPU, backward's own thread comes before it."""
    main = next((thread for thread in sample.threads if thread.main), None)
    others = [thread for thread in sample.threads if thread is not main and snapshot.stacks[thread.stack]]
    if main is None or not _trains(snapshot.stacks[main.stack]):
        main = next((thread for thread in others if thread.name and _trains(snapshot.stacks[thread.stack])), main)
    if main is None:
        return []
    frames = snapshot.stacks[main.stack]
    if frames and role(frames[0]) is Role.AUTOGRAD:
        # Python knows nothing of autograd's threads: no frame of `threading` lies beneath their hooks.
        hooks = (thread for thread in others if origin(snapshot.stacks[thread.stack][-1]) != "stdlib")
        if backward := next((thread for thread in hooks if thread is not main and not _is_python_thread(thread)), None):
            return [backward, main]
    return [main]


def _is_python_thread(thread: Thread) -> bool:
    return thread.name is not None and not thread.name.startswith("Dummy-")


def _trains(frames: list[Frame]) -> bool:
    return any(role(frame) not in (None, Role.WRAPPER, Role.DATA_LOADING, Role.HOST_WORK) for frame in frames)


def _place(snapshot: Snapshot, sample: Sample) -> object:
    return [(thread.stack, thread.locals_digest) for thread in working_threads(snapshot, sample)], sample.counters


def still_since(snapshot: Snapshot, samples: list[Sample]) -> int:
    """The index of the first sample from which on the rank is in one place."""
    index = len(samples) - 1
    last = _place(snapshot, samples[index])
    while index > 0 and _place(snapshot, samples[index - 1]) == last:
        index -= 1
    return index


def _rate(before: float | None, after: float | None, seconds: float) -> float:
    return (after - before) / seconds if before is not None and after is not None and seconds > 0 else 0.0


def cpu_share(first: Sample, last: Sample) -> float:
    return _rate(first.cpu_seconds, last.cpu_seconds, last.time - first.time)


def children_work(first: Sample, last: Sample) -> bool:
    return _rate(first.children_cpu_seconds, last.children_cpu_seconds, last.time - first.time) > BUSY_SHARE


def moves_data(first: Sample, last: Sample) -> bool:
    return _rate(first.io_bytes, last.io_bytes, last.time - first.time) > BUSY_IO_RATE
