"""What one of SGLang's schedulers has in hand."""

from __future__ import annotations

from hangdoc.collect.memory.heap import Heap
from hangdoc.collect.stacks.pyspy import Dump
from hangdoc.evidence.engine import EngineState


def add_work(state: EngineState, heap: Heap, dump: Dump) -> None:
    loop = dump.main_frame("event_loop_*")
    state.in_hand = bool(not loop or dump.main_frame("run_batch") or dump.main_frame("_process_input_request"))
    if loop:
        scheduler = heap.attributes(heap.without_cell(loop.addresses["self"]))
        # Its watchdog counts both: a wait that is meant beats.
        state.step = heap.count(scheduler, "forward_ct") + heap.count(scheduler, "watchdog_heartbeats")
        batch = scheduler.get("cur_batch_for_debug") or scheduler["cur_batch"]
        state.in_hand |= not heap.is_a(batch, "NoneType")


def limit_seconds(heap: Heap, dump: Dump) -> float | None:
    """Its watchdog's thread has it, once the model is loaded. A soft one only logs."""
    for frame in (frame for thread in dump.threads for frame in thread.frames):
        if frame.function.startswith("_watchdog_thread"):
            watchdog = heap.attributes(frame.addresses["self"])
            if not heap.count(watchdog, "soft"):
                limit = watchdog["watchdog_timeout"]
                return heap.floating(limit) if heap.is_a(limit, "float") else heap.integer(limit)
    return None
