"""Whether one of gloo's requests is a send or a receive. Python has one class for both, and C++ has two."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.layout import OBJECT_BODY

# As the Itanium C++ ABI spells c10d::ProcessGroupGloo::SendWork and RecvWork.
_CLASSES = {b"N4c10d16ProcessGroupGloo8SendWorkE": "send", b"N4c10d16ProcessGroupGloo8RecvWorkE": "recv"}
_NAME_BYTES = max(map(len, _CLASSES))


def direction(heap: Heap, work: int) -> str | None:
    """pybind11 points to the object, that to its virtual table, and the word before that to its type."""
    with suppress(BadRead):
        if heap.is_a(work, "Work"):
            type_info = heap.word(heap.word(heap.word(work + OBJECT_BODY)) - 8)
            return _CLASSES.get(heap.read(heap.word(type_info + 8), _NAME_BYTES))
    return None
