"""C++ objects behind pybind11's. Each is known by its class's name, as the Itanium ABI spells it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.layout import OBJECT_BODY

STRING_BYTES, OLD_STRING_BYTES = 32, 8  # of a std::string. PyPI's torch has libstdc++'s old ABI through 2.6.
_NAME_BYTES = 96
_MAX_NODES = 1 << 16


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
    return characters(heap, heap.word(string))


def characters(heap: Heap, address: int) -> str:
    return heap.read(address, _NAME_BYTES).partition(b"\0")[0].decode("ascii", errors="replace")


def string_bytes(heap: Heap, strings: int) -> int:
    """For the first of two short strings in a row. After its address comes its length, or the next one's address."""
    return OLD_STRING_BYTES if heap.word(strings + 8) > _NAME_BYTES else STRING_BYTES


def in_a_map(heap: Heap, address: int) -> Iterator[int]:
    """The address of each key of a std::map that is not empty. Every node of its tree points back to its parent."""
    root, _first, _last, count = heap.words(address + 16, 4)
    waiting = [(root, address + 8)]
    for _ in range(count if count <= _MAX_NODES else 0):
        if not waiting:
            raise BadRead(f"no map at {address:#x}")
        node, expected = waiting.pop()
        parent, *children = heap.words(node + 8, 3)
        if parent != expected:
            raise BadRead(f"no map at {address:#x}")
        waiting += [(child, node) for child in children if child]
        yield node + 32
    if waiting:
        raise BadRead(f"no map at {address:#x}")
