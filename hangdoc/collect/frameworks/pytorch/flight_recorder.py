"""PyTorch's Flight Recorder, as it lies in memory. That needs neither the GIL nor the CUDA driver, as a dump does.

Each backend's library has one: `FlightRecorder<Event>` in FlightRecorder.hpp, `NCCLTraceBuffer` before torch 2.6.
A call from autograd's own thread has no stack. Before torch 2.8 an uneven all_gather has no operation, and in 2.5 a
batch of transfers counts as a collective.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from hangdoc.collect.memory import cpp
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.statics import Statics
from hangdoc.collect.stacks import frames
from hangdoc.collect.stacks.pyspy import SpyFrame
from hangdoc.evidence.outside import MAX_PENDING, Call
from hangdoc.evidence.snapshot import Frame
from hangdoc.readers import open_calls
from hangdoc.readers.open_calls import Entry, Launch

_MUTEX_WORDS = (5, 6)  # on x86-64 and on AArch64
_HEAD_WORDS = 13
_SEARCHED_WORDS = 16  # between the counters and the map of statuses
_MAX_CAPACITY = 1 << 24
_NEWEST = 4096  # of a larger buffer, only so many entries are read
_CALLS_WITH_FRAMES = 4
_ENDED_CALLS = 8
_MAX_FRAMES = 1024
_MAX_NUMBERS = 1 << 20
_TRACEBACK = b"N5torch17CapturedTracebackE"
_SMALL_VECTOR = struct.Struct("<qII")  # its address, size and capacity
_DTYPES = {number: name for number, name, _ in open_calls.DTYPES}

# Where it was in each library, since the ranks of a host share theirs.
_offsets: dict[tuple[str, str], int] = {}


class _Layout:
    """Of an entry."""

    def __init__(self, string: int, has_thread: bool = False, has_epoch: bool = False, dims: str = "q") -> None:
        self.has_epoch, self.dims = has_epoch, dims
        dims_bytes = _SMALL_VECTOR.size + 4 * struct.calcsize(dims)
        self.group = 16 if has_epoch else 8
        self.numbers = self.group + 8 + 2 * string
        self.name = self.numbers + 24
        self.traceback = self.name + string
        self.input_dims = self.traceback + 96
        self.input_dtypes = self.input_dims + dims_bytes
        self.output_dims = self.input_dtypes + 24
        self.sizes = self.output_dims + dims_bytes + 24
        retired = self.sizes + 80 + (8 + string if has_thread else 0)
        self.size = retired + 8
        # The numbers, the name's address, when it was made, is P2P, has completed, is retired.
        self.fields = struct.Struct(f"<{self.numbers}xqq8xq{string + 24}xq8x?39x?{retired - self.input_dims + 7}x?")

    def fits(self, heap: Heap, entry: int) -> bool:
        """A SmallVector points into itself until it outgrows that room."""
        for offset, room in ((self.input_dims, 4), (self.output_dims, 4), (self.sizes, 8)):
            start, size, capacity = _SMALL_VECTOR.unpack(heap.read(entry + offset, _SMALL_VECTOR.size))
            if size > capacity or not (capacity > room or start == entry + offset + _SMALL_VECTOR.size):
                return False
        return ":" in cpp.text(heap, entry + self.name)


_LAYOUTS = [
    _Layout(cpp.STRING_BYTES, has_thread=True, has_epoch=True),  # from torch 2.10
    _Layout(cpp.STRING_BYTES, has_thread=True),  # 2.8 and 2.9
    *(_Layout(string) for string in (cpp.STRING_BYTES, cpp.OLD_STRING_BYTES)),  # 2.6 and 2.7
    *(_Layout(string, dims="i") for string in (cpp.STRING_BYTES, cpp.OLD_STRING_BYTES)),  # 2.5
]


@dataclass(frozen=True)
class _Head:
    start: int  # of the entries, which form a ring
    end: int
    capacity: int
    next: int  # before torch 2.10, it stays 0 until the ring is full
    made: int  # in this epoch
    epoch: int  # in a layout that has one
    rest: int  # the address of the members after those


@dataclass
class Recorded:
    """Of one group."""

    pending: list[Call]
    ended: list[Call]
    collectives: int | None


def find(heap: Heap, statics: Statics, statuses: Collection[int]) -> int | None:
    """The recorder that holds one of these groups' statuses. It takes each with the group's first call, if it is on."""

    def holds_one(address: int) -> bool:
        with suppress(BadRead):
            return (head := _head(heap, address)) is not None and bool(_group_ids(heap, head, statuses))
        return False

    if statics.file in _offsets and holds_one(address := heap.word(statics.start + _offsets[statics.file])):
        return address
    for offset, address in statics.pointers(heap):
        if holds_one(address):
            _offsets[statics.file] = offset
            return address
    return None


def _head(heap: Heap, address: int) -> _Head | None:
    words = heap.words(address, _HEAD_WORDS)
    for at in (1 + mutex for mutex in _MUTEX_WORDS) if words[0] & 0xFEFF == 1 else ():  # two flags, the first "enabled"
        start, end, room, capacity, next_, made = words[at : at + 6]
        if 0xFFFF < start < end <= room and 0 <= next_ < capacity <= _MAX_CAPACITY:
            return _Head(start, end, capacity, next_, made, heap.word(rest := address + 8 * (at + 6)), rest)
    return None


def _group_ids(heap: Heap, head: _Head, statuses: Collection[int]) -> dict[int, int]:
    """By the address of the status. A group's name would not do: a group that replaces it can have the same."""
    for at in range(head.rest, head.rest + 8 * _SEARCHED_WORDS, 8):
        with suppress(BadRead):
            pairs = (heap.words(item, 2) for item in cpp.in_a_map(heap, at))
            return {status: id for id, status in pairs if status in statuses}
    return {}


def read(
    heap: Heap, address: int, members: dict[int, Sequence[int]], places: Callable[[list[SpyFrame]], list[Frame]]
) -> dict[int, Recorded]:
    """The groups are given, and returned, by the address of their status. Of one that made no call, it has nothing."""
    if (head := _head(heap, address)) is None:
        raise BadRead(f"no recorder at {address:#x}")
    layout, now = _layout(heap, head), time.time()
    entries, addresses = _entries(heap, head, layout)

    def as_call(entry: Entry, launch: Launch, status: int) -> Call:
        _add_tensors(heap, addresses[entry.record_id], layout, entry)
        return open_calls.as_call(entry, launch, now, members[status])

    found = {}
    for status, id in _group_ids(heap, head, members).items():
        if not (own := [entry for entry in entries if entry.pg_id == id]):
            continue
        waiting = ((entry, launch) for launch in open_calls.open_launches(own) for entry in launch.calls)
        pending = [as_call(*each, status) for each in islice(waiting, MAX_PENDING)]
        ended = [as_call(each.calls[0], each, status) for each in open_calls.ended_launches(own, _ENDED_CALLS)]
        # On NCCL a wrong call can end: on one side only, or as a barrier that has met a sum of one number.
        may_be_wrong = [
            call for call in ended if call is ended[-1] or call.operation == "barrier" or call.elements == 1
        ]
        for call in pending[:_CALLS_WITH_FRAMES] + may_be_wrong * own[0].profiling_name.startswith("nccl"):
            call.frames = places(_frames(heap, heap.word(addresses[call.order] + layout.traceback)))
        found[status] = Recorded(pending, ended, own[-1].collective_seq_id)
    heap.forget_memory()
    if _head(heap, address) != head:
        raise BadRead("the recorder has moved on")
    return found


def _layout(heap: Heap, head: _Head) -> _Layout:
    for layout in _LAYOUTS:
        with suppress(BadRead):
            fills_it = head.end - head.start in (layout.size * each for each in (head.next, head.made, head.capacity))
            if fills_it and layout.fits(heap, head.start) and layout.fits(heap, head.end - layout.size):
                return layout
    raise BadRead("the recorder's entries have an unknown layout")


def _entries(heap: Heap, head: _Head, layout: _Layout) -> tuple[list[Entry], dict[int | None, int]]:
    """Oldest first, without their tensors and frames. And the address of each, by its id."""
    count = (head.end - head.start) // layout.size
    entries: list[Entry] = []
    addresses: dict[int | None, int] = {}
    for slot in range(head.next - min(count, _NEWEST), head.next):
        data = heap.read(at := head.start + slot % count * layout.size, layout.size)
        id, epoch, group = struct.unpack_from("<3q", data)
        if layout.has_epoch and epoch != head.epoch:
            continue
        if entries and entries[-1].record_id != id - 1:
            raise BadRead("the recorder's entries are not in order")
        collective, p2p, name, created, is_p2p, completed, retired = layout.fields.unpack_from(data)
        state = "completed" if completed else "scheduled"
        entry = Entry(("", ""), cpp.characters(heap, name), created, state, retired, id, is_p2p=is_p2p)
        entry.pg_id, entry.collective_seq_id, entry.p2p_seq_id = group if layout.has_epoch else epoch, collective, p2p
        entries.append(entry)
        addresses[id] = at
    return entries, addresses


def _add_tensors(heap: Heap, address: int, layout: _Layout, entry: Entry) -> None:
    def numbers(offset: int, kind: str) -> tuple[int, ...]:
        start, size, _ = _SMALL_VECTOR.unpack(heap.read(address + offset, _SMALL_VECTOR.size))
        if size > _MAX_NUMBERS:
            raise BadRead(f"implausible size {size}")
        return struct.unpack(f"<{size}{kind}", heap.read(start, size * struct.calcsize(kind)))

    inputs, outputs = numbers(layout.input_dims, layout.dims), numbers(layout.output_dims, layout.dims)
    sizes = numbers(layout.sizes, "q")
    if min((*inputs, *outputs), default=0) < 0 or sum(inputs) + sum(outputs) != len(sizes):
        raise BadRead("an entry's sizes do not add up")
    left = iter(sizes)
    entry.input_sizes, entry.output_sizes = ([list(islice(left, dims)) for dims in side] for side in (inputs, outputs))
    if inputs:
        entry.input_dtypes = [_DTYPES.get(heap.read(heap.word(address + layout.input_dtypes), 1)[0])]


def _frames(heap: Heap, traceback: int) -> list[SpyFrame]:
    """Innermost first. The entry keeps each frame's code alive, and the offset of its instruction."""
    if cpp.class_of(heap, traceback) == _TRACEBACK:
        with suppress(BadRead):
            start, end = heap.words(traceback + 8, 2)
            pairs = struct.iter_unpack("<qi4x", heap.read(start, 16 * min(max(end - start, 0) // 16, _MAX_FRAMES)))
            return [frame for code, offset in pairs if (frame := frames.place_in(heap, code, offset))]
    return []
