"""What an inference engine's process has in hand, and for how long the engine would wait for it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules, find_sys
from hangdoc.collect.stacks.pyspy import Dump, SpyFrame
from hangdoc.evidence.engine import EngineState, is_a_core

_DEFAULT_LIMIT_SECONDS = 300.0  # of both engines
_VLLMS_LIMIT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"


def read(heap: Heap | None, dump: Dump, title: str, before: EngineState | None = None) -> EngineState:
    """The limit is slow to find, so that of an earlier state is kept."""
    is_sglang = title.startswith("sglang::")
    state = EngineState(title, limit_seconds=before.limit_seconds if before else None)
    with suppress(BadRead, KeyError, ValueError):
        (_add_sglangs if is_sglang else _add_vllms)(state, heap, dump.main.frames if dump.main else [])
    with suppress(BadRead, KeyError, ValueError):
        if heap and state.limit_seconds is None and not is_a_core(title):  # nothing times a core
            limit = (_sglangs_limit if is_sglang else _vllms_limit)(heap, dump)
            state.limit_seconds = limit if limit and 0 < limit < math.inf else None
    return state


def _named(frames: Iterable[SpyFrame], start: str) -> SpyFrame | None:
    return next((frame for frame in frames if frame.function.startswith(start)), None)


def _add_vllms(state: EngineState, heap: Heap | None, frames: list[SpyFrame]) -> None:
    call = _named(frames, "_execute_worker_rpc")
    waits = _named(frames, "worker_busy_loop") or _named(frames, "_process_input_queue")
    state.in_hand = bool(call or _named(frames, "_handle_client_request") or not waits)
    if heap and call:
        state.step = heap.integer(call.addresses["call_id"])


def _vllms_limit(heap: Heap, dump: Dump) -> float:
    given = Modules(heap, find_sys(heap, dump.interpreter)).environment(_VLLMS_LIMIT)
    return float(given.get(_VLLMS_LIMIT, _DEFAULT_LIMIT_SECONDS))


def _add_sglangs(state: EngineState, heap: Heap | None, frames: list[SpyFrame]) -> None:
    loop = _named(frames, "event_loop_")
    state.in_hand = loop is None or any(frame.function in ("run_batch", "_process_input_request") for frame in frames)
    if heap and loop:
        scheduler = heap.attributes(heap.without_cell(loop.addresses["self"]))
        # Its watchdog counts both: a wait that is meant beats.
        state.step = sum(
            heap.integer(scheduler[name]) for name in ("forward_ct", "watchdog_heartbeats") if name in scheduler
        )
        batch = scheduler.get("cur_batch_for_debug") or scheduler["cur_batch"]
        state.in_hand |= not heap.is_a(batch, "NoneType")


def _sglangs_limit(heap: Heap, dump: Dump) -> float | None:
    """Its watchdog's thread has it, once the model is loaded. A soft one only logs."""
    for frame in filter(None, (_named(thread.frames, "_watchdog_thread") for thread in dump.threads)):
        watchdog = heap.attributes(frame.addresses["self"])
        if not ("soft" in watchdog and heap.integer(watchdog["soft"])):
            limit = watchdog["watchdog_timeout"]
            return heap.floating(limit) if heap.is_a(limit, "float") else heap.integer(limit)
    return None
