"""What an inference engine's process has in hand, and for how long the engine would wait for it."""

from __future__ import annotations

import math
from contextlib import suppress

from hangdoc.collect.frameworks import sglang, vllm
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.stacks.pyspy import Dump
from hangdoc.evidence.engine import EngineState, is_a_core


def read(heap: Heap, dump: Dump, title: str, before: EngineState | None = None) -> EngineState:
    """The limit is slow to find, so that of an earlier state is kept."""
    engine = sglang if title.startswith("sglang::") else vllm
    state = EngineState(title, limit_seconds=before.limit_seconds if before else None)
    with suppress(BadRead, KeyError, ValueError):
        engine.add_work(state, heap, dump)
    with suppress(BadRead, KeyError, ValueError):
        if heap.is_open and state.limit_seconds is None and not is_a_core(title):  # nothing times a core
            limit = engine.limit_seconds(heap, dump)
            state.limit_seconds = limit if limit and 0 < limit < math.inf else None
    return state
