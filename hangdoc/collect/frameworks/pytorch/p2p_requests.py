"""Whether one of gloo's requests is a send or a receive. Python has one class for both, and C++ has two."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect.memory import cpp
from hangdoc.collect.memory.heap import BadRead, Heap

_CLASSES = {b"N4c10d16ProcessGroupGloo8SendWorkE": "send", b"N4c10d16ProcessGroupGloo8RecvWorkE": "recv"}


def direction(heap: Heap, work: int) -> str | None:
    with suppress(BadRead):
        if heap.is_a(work, "Work"):
            return _CLASSES.get(cpp.class_of(heap, cpp.behind(heap, work)))
    return None
