"""What one of vLLM's processes has in hand."""

from __future__ import annotations

from hangdoc.collect.memory.heap import Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.stacks.pyspy import Dump
from hangdoc.evidence.engine import EngineState

_LIMIT, _DEFAULT_SECONDS = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300.0


def add_work(state: EngineState, heap: Heap, dump: Dump) -> None:
    call = dump.main_frame("_execute_worker_rpc*")
    waits = dump.main_frame("worker_busy_loop*") or dump.main_frame("_process_input_queue*")
    state.in_hand = bool(call or dump.main_frame("_handle_client_request*") or not waits)
    if call:
        state.step = heap.integer(call.addresses["call_id"])


def limit_seconds(heap: Heap, dump: Dump) -> float:
    return float(Modules(heap, dump.interpreter).environment(_LIMIT).get(_LIMIT, _DEFAULT_SECONDS))
