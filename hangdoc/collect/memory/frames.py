"""The stacks of a process, read from its memory as py-spy would. For a process whose agent has lent us that."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress

from hangdoc.collect.memory import layout as at
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules, find_sys
from hangdoc.collect.memory.lines import line_at
from hangdoc.collect.pyspy import Local, SpyFrame, SpyThread

_MAX_THREADS = 1024
_MAX_FRAMES = 4096
_MAX_LOCALS = 4096
_MAX_TABLE = 1 << 22
_OWNED_BY_THE_INTERPRETER = 3


def interpreter_of(heap: Heap, thread_state: int) -> int:
    return heap.word(thread_state + at.THREAD_INTERPRETER)


def read_threads(heap: Heap, oldest: int) -> list[SpyThread]:
    """The oldest last."""
    names = _thread_names(heap, interpreter_of(heap, oldest))
    threads: list[SpyThread] = []
    state = oldest
    while state:
        if len(threads) == _MAX_THREADS:
            raise BadRead("the threads form a cycle")
        ident = heap.word(state + heap.layout.frames.thread_ident) % 2**64
        name, native = names.get(ident, (None, None))
        if heap.layout.frames.has_native_id:
            native = heap.word(state + heap.layout.frames.thread_ident + 8)
        threads.insert(0, SpyThread(list(_frames(heap, state)), name, ident, native))
        state = heap.word(state + at.THREAD_NEWER)
    return threads


def _thread_names(heap: Heap, interpreter: int) -> dict[int, tuple[str, int]]:
    found = {}
    with suppress(BadRead, KeyError):
        for ident, thread in heap.pairs(Modules(heap, find_sys(heap, interpreter)).globals_of("threading")["_active"]):
            with suppress(BadRead, KeyError):
                fields = heap.attributes(thread)
                found[heap.integer(ident)] = heap.text(fields["_name"]), heap.integer(fields["_native_id"])
    return found


def _frames(heap: Heap, state: int) -> Iterator[SpyFrame]:
    where = heap.layout.frames
    frame = state
    for offset in where.current:
        frame = heap.word(frame + offset)
    for _ in range(_MAX_FRAMES):
        if not frame:
            return
        is_shim = where.owner and heap.read(frame + where.owner, 1)[0] >= _OWNED_BY_THE_INTERPRETER
        if not is_shim and (found := frame_at(heap, frame)):
            yield found
        frame = heap.word(frame + where.caller)
    raise BadRead("the frames form a cycle")


def frame_at(heap: Heap, frame: int) -> SpyFrame | None:
    where = heap.layout.frames
    code = heap.word(frame + where.code) & ~where.tag_bits
    if where.instruction_bytes:
        offset = _int32(heap, frame + where.instruction) * where.instruction_bytes
    else:
        offset = heap.word(frame + where.instruction) - code - heap.type_of(code).basic_size
    if (found := place_in(heap, code, offset)) is None:
        return None
    names = heap.sequence(heap.word(code + where.local_names), min(_int32(heap, code + where.local_count), _MAX_LOCALS))
    slots = zip(names, heap.words(frame + where.locals, len(names)), strict=True)
    found.locals = [
        Local(heap.text(name), held) for name, slot in slots if (held := slot & ~where.tag_bits) and slot & 3 != 3
    ]
    return found


def place_in(heap: Heap, code: int, offset: int) -> SpyFrame | None:
    """Of the instruction so many bytes into a code object."""
    layout, where = heap.layout, heap.layout.frames
    if not heap.is_a(code, "code"):
        raise BadRead(f"no code at {code:#x}")
    first_line = _int32(heap, code + layout.code_first_line)
    table = heap.word(code + where.line_table)
    if not first_line or not heap.is_a(table, "bytes") or heap.length(table) > _MAX_TABLE:
        return None  # the interpreter's own clean-up after __init__
    line = line_at(heap.read(table + at.BYTES_DATA, heap.length(table)), where.line_format, first_line, offset)
    function, file = (heap.text(heap.word(code + field)) for field in (layout.code_filename + 8, layout.code_filename))
    return SpyFrame(function, file, line)


def _int32(heap: Heap, address: int) -> int:
    value: int = struct.unpack("<i", heap.read(address, 4))[0]
    return value
