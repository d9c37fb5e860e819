"""One rank's dump of PyTorch's Flight Recorder."""

from __future__ import annotations

import hashlib
import math
import re
import zlib
from typing import Any

import msgspec

from hangdoc.evidence.lifecycle import Place
from hangdoc.evidence.operations import operation
from hangdoc.evidence.outside import Call, GroupRecord
from hangdoc.readers import Refused, Unreadable, plain_pickle

_MAX_PENDING = 16
_MAX_FRAMES = 64
_MAX_RECENT = 2000
_MAX_TENSORS = 4096
_MAX_DIMENSIONS = 16
# What every rank must pass in equal size. The others' parts may be uneven.
_EQUAL_SIZES = {"all_reduce": "input", "broadcast": "input", "reduce_scatter": "input", "all_gather": "output"}


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Entry(msgspec.Struct):
    """The lists stay unchecked until they are needed: a pickle can repeat a long one at no cost."""

    process_group: tuple[str, str]
    profiling_name: str
    time_created_ns: int
    state: str
    retired: bool
    collective_seq_id: int = 0
    seq_id: int = 0  # its name before PyTorch 2.4
    time_discovered_completed_ns: int | None = None
    is_p2p: bool = False
    input_sizes: Any = None
    output_sizes: Any = None
    frames: Any = None


class _Group(msgspec.Struct):
    ranks: str = ""


class _Dump(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}


def read(data: bytes, now: float) -> list[GroupRecord]:
    """Ages count back from `now`, in seconds since the epoch."""
    return _records(_load(data), now)


class Saved(msgspec.Struct):
    groups: list[GroupRecord]
    world_size: int | None
    on_gloo: bool


def read_saved(data: bytes) -> Saved:
    """A pickle or JSON of unknown age. What the watchdog gave up is still open in it."""
    dump = _load(data)
    for entry in dump.entries:
        entry.retired &= bool(entry.time_discovered_completed_ns) or not entry.profiling_name.startswith("nccl")
    members = (int(rank) for group in dump.pg_config.values() for rank in re.findall(r"\b\d{1,5}\b", group.ranks))
    backends = {entry.profiling_name[:4] for entry in dump.entries}
    return Saved(_records(dump, 0, True), max(members, default=-1) + 1 or None, backends == {"gloo"})


def _load(data: bytes) -> _Dump:
    try:
        if data.lstrip()[:1] == b"{":
            return msgspec.json.decode(data, type=_Dump)
        return msgspec.convert(plain_pickle.load(data), _Dump)
    except RecursionError:
        raise Refused("is nested too deep") from None
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError):
        raise Unreadable from None


def _records(dump: _Dump, now: float, with_recent: bool = False) -> list[GroupRecord]:
    try:
        by_group: dict[str, list[_Entry]] = {}
        for entry in dump.entries:
            entry.collective_seq_id = entry.collective_seq_id or entry.seq_id
            by_group.setdefault(entry.process_group[0], []).append(entry)
        records = []
        for name, entries in by_group.items():
            records.append(record := _record(name, dump.pg_config.get(name, _Group()), entries, now))
            if with_recent and record.pending and not record.has_transfers:
                record.recent = _recent(entries, record.last_sequence)
        return records
    except (msgspec.ValidationError, TypeError, KeyError, OverflowError):
        raise Unreadable from None


def _record(name: str, group: _Group, entries: list[_Entry], now: float) -> GroupRecord:
    collectives = [entry for entry in entries if not _is_a_transfer(entry)]
    pending: dict[int, _Entry] = {}
    for entry in collectives:
        if entry.state != "completed" and not entry.retired:
            pending.setdefault(entry.collective_seq_id, entry)  # coalesced calls share a number
    # The parts of a split group can share a name.
    key = hashlib.blake2b(f"{name} {group.ranks}".encode(errors="replace"), digest_size=4).hexdigest()
    calls = [_call(pending[sequence], now) for sequence in sorted(pending)[:_MAX_PENDING]]
    last = max(entry.collective_seq_id for entry in collectives or entries)
    return GroupRecord(key, last, calls, len(collectives) < len(entries))


def _recent(entries: list[_Entry], last: int) -> list[int]:
    by_number = {entry.collective_seq_id: entry for entry in reversed(entries)}
    marks: list[int] = []
    while len(marks) < _MAX_RECENT and (entry := by_number.get(last - len(marks))):
        call = _call(entry, 0)
        stack = [(place.function[:100], place.line) for place in call.frames]
        marks.append(zlib.crc32(ascii((call.operation, call.elements, stack)).encode()))
    return marks[::-1]


def _is_a_transfer(entry: _Entry) -> bool:
    return entry.is_p2p or operation(entry.profiling_name) in ("send", "recv")


def _call(entry: _Entry, now: float) -> Call:
    call = Call(entry.collective_seq_id, operation(entry.profiling_name), round(now - entry.time_created_ns / 1e9, 1))
    if side := _EQUAL_SIZES.get(call.operation or ""):
        given = (entry.input_sizes if side == "input" else entry.output_sizes) or []
        shapes = msgspec.convert([shape[:_MAX_DIMENSIONS] for shape in given[:_MAX_TENSORS]], list[list[int]])
        elements = sum(map(math.prod, shapes))
        call.elements = elements if 0 < elements < 1 << 63 else None
    frames = msgspec.convert((entry.frames or [])[:_MAX_FRAMES], list[_Frame])
    call.frames = [Place(frame.name, frame.filename, frame.line) for frame in frames]
    return call
