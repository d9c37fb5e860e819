"""C++ objects behind pybind11's. Each is known by its class's name, as the Itanium ABI spells it."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.layout import OBJECT_BODY

_NAME_BYTES = 96


def behind(heap: Heap, wrapper: int) -> int:
    return heap.word(wrapper + OBJECT_BODY)


def class_of(heap: Heap, address: int) -> bytes:
    """An object points to its virtual table, and the word before that to its type. Empty for anything else."""
    with suppress(BadRead):
        if address > 0xFFFF and address % 8 == 0:
            type_info = heap.word(heap.word(address) - 8)
            return heap.read(heap.word(type_info + 8), _NAME_BYTES).partition(b"\0")[0]
    return b""


def text(heap: Heap, string: int) -> str:
    """A std::string begins with its address under both of libstdc++'s ABIs."""
    return heap.read(heap.word(string), _NAME_BYTES).partition(b"\0")[0].decode("ascii", errors="replace")
