"""A shared library's static variables. Wheels are stripped, so one is found by what it points to."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.collect.memory.heap import BadRead, Heap

_MAX_BYTES = 256 << 20
_PIECE = 1 << 14
_ZEROS = bytes(_PIECE)
_HEADER = struct.Struct("<5s27xQ14xHH")
_SEGMENT = struct.Struct("<II8xQ8xQQ")
_ELF_64, _LOADED, _WRITABLE = b"\x7fELF\x02", 1, 2


@dataclass(frozen=True)
class _Mapping:
    start: int
    end: int
    offset: int
    file: tuple[str, str]  # device and inode


@dataclass(frozen=True)
class Statics:
    """Those that start as zero, which is the library's .bss."""

    file: tuple[str, str]
    start: int
    size: int

    def pointers(self, heap: Heap) -> Iterator[tuple[int, int]]:
        """The offset and value of each that may lead to an object made with `new`.

        A function's static stands beside the guard that says it is set, so those with a 1 beside them come first.
        """
        others = []
        for first in range(0, self.size, _PIECE):
            data = heap.read(self.start + first, min(_PIECE, self.size - first))
            if data == _ZEROS:  # as nearly all of libtorch_cuda's 14 MB are
                continue
            words = memoryview(data).cast("q")
            for at in [at for at, word in enumerate(words) if 0xFFFF < word < 1 << 56 and not word % 8]:
                if 1 in words[max(at - 1, 0) : at + 2]:
                    yield first + 8 * at, words[at]
                else:
                    others.append((first + 8 * at, words[at]))
        yield from others


def statics_beside(heap: Heap, maps: str, address: int) -> Statics:
    """Of the library that holds this address. `maps` is the text of /proc/PID/maps."""
    rows = [line.split(maxsplit=5) for line in maps.splitlines() if "/" in line]
    mappings = [_Mapping(*_span(row[0]), int(row[2], 16), (row[3], row[4])) for row in rows]
    file = next((each.file for each in mappings if each.start <= address < each.end), None)
    own = [each for each in mappings if each.file == file]
    base = max((each.start for each in own if each.offset == 0 and each.start <= address), default=None)
    if file is None or base is None:
        raise BadRead(f"no library at {address:#x}")
    magic, offset, size, count = _HEADER.unpack(heap.read(base, _HEADER.size))
    # patchelf may have moved the table of segments to the end of the file.
    holders = (each for each in own if each.start >= base and 0 <= offset - each.offset < each.end - each.start)
    if magic != _ELF_64 or (holder := next(holders, None)) is None:
        raise BadRead(f"no library at {base:#x}")
    for at in range(count):
        row = heap.read(holder.start + offset - holder.offset + at * size, _SEGMENT.size)
        kind, flags, start, in_the_file, in_memory = _SEGMENT.unpack(row)
        if kind == _LOADED and flags & _WRITABLE and 0 < in_memory - in_the_file <= _MAX_BYTES:
            first = (start + in_the_file) // 8 * 8
            return Statics(file, base + first, (start + in_memory - first) // 8 * 8)
    raise BadRead(f"no statics in the library at {base:#x}")


def _span(text: str) -> tuple[int, int]:
    start, _, end = text.partition("-")
    return int(start, 16), int(end, 16)
