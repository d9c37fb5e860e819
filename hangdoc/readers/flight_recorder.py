"""One rank's dump of PyTorch's Flight Recorder."""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Collection

import msgspec

from hangdoc.evidence.lifecycle import Place
from hangdoc.evidence.outside import MAX_PENDING, Call, GroupRecord
from hangdoc.readers import Refused, Unreadable, open_calls, plain_pickle
from hangdoc.readers.open_calls import Entry, Launch

_MAX_FRAMES = 64
_MAX_RECENT = 2000


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Status(msgspec.Struct):
    """JSON has these as strings."""

    last_enqueued_collective: int | str = -1
    last_completed_collective: int | str = -1


class _Group(msgspec.Struct):
    ranks: str = ""


class _Dump(msgspec.Struct):
    version: str
    entries: list[Entry] = []
    pg_config: dict[str, _Group] = {}
    pg_status: dict[str, _Status] = {}  # by the group's number in this process, which only its entries tell
    comm_lib_version: str = ""  # gloo gives none
    nccl_version: str = ""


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
        by_group: dict[str, list[Entry]] = {}
        for entry in dump.entries:
            entry.collective_seq_id = entry.collective_seq_id or entry.seq_id
            by_group.setdefault(entry.process_group[0], []).append(entry)
        records = []
        for name, entries in by_group.items():
            status = dump.pg_status.get(str(entries[-1].pg_id), _Status())
            records.append(record := _record(_key(dump, name), entries, status, now))
            if with_recent and record.pending and not record.has_transfers:
                record.recent = _recent(entries, record.last_sequence)
        return records + _without_entries(dump, by_group.keys())
    except (TypeError, KeyError, OverflowError, ValueError, msgspec.ValidationError):
        raise Unreadable from None


def _key(dump: _Dump, name: str) -> str:
    """The parts of a split group can share a name."""
    ranks = dump.pg_config.get(name, _Group()).ranks
    return hashlib.blake2b(f"{name} {ranks}".encode(errors="replace"), digest_size=4).hexdigest()


def _record(key: str, entries: list[Entry], status: _Status, now: float) -> GroupRecord:
    last = max(entry.collective_seq_id for entry in [each for each in entries if not each.is_a_transfer] or entries)
    has_transfers = any(entry.is_a_transfer for entry in entries)
    launches = [launch for launch in open_calls.open_launches(entries) if not launch.is_a_transfer]
    # Transfers write their own numbers into the status, and gloo records none.
    if not has_transfers and entries[-1].profiling_name.startswith("nccl"):
        issued, completed = int(status.last_enqueued_collective), int(status.last_completed_collective)
        if completed <= issued <= last:
            launches = [launch for launch in launches if launch.parts[0].collective_seq_id > completed]
    calls = [_call(launch.calls[0], launch, now) for launch in launches[:MAX_PENDING]]
    return GroupRecord(key, last, calls, has_transfers)


def _without_entries(dump: _Dump, recorded: Collection[str]) -> list[GroupRecord]:
    """A group of NCCL's whose entries were left out or overwritten, where it is clear which status is whose."""
    names = dump.pg_config.keys() - recorded
    numbers = dump.pg_status.keys() - {str(entry.pg_id) for entry in dump.entries}
    if not (dump.comm_lib_version or dump.nccl_version):
        return []
    pairs = zip(names, numbers, strict=True) if len(names) == len(numbers) == 1 else [("0", "0")]  # the world
    statuses = [(name, dump.pg_status[number]) for name, number in pairs if name in names and number in numbers]
    lasts = [(name, int(status.last_enqueued_collective)) for name, status in statuses]
    # The number may be a transfer's.
    return [GroupRecord(_key(dump, name), last, has_transfers=True) for name, last in lasts if 0 < last < 1 << 63]


def _recent(entries: list[Entry], last: int) -> list[int]:
    by_number = {entry.collective_seq_id: entry for entry in reversed(entries)}
    marks: list[int] = []
    while len(marks) < _MAX_RECENT and (entry := by_number.get(last - len(marks))):
        call = _call(entry, Launch([entry]), 0)
        stack = [(place.function[:100], place.line) for place in call.frames]
        marks.append(zlib.crc32(ascii((call.operation, call.elements, stack)).encode()))
    return marks[::-1]


def _call(entry: Entry, launch: Launch, now: float) -> Call:
    call = open_calls.as_call(entry, launch, now)
    frames = msgspec.convert((entry.frames or [])[:_MAX_FRAMES], list[_Frame])
    call.frames = [Place(frame.name, frame.filename, frame.line) for frame in frames]
    return call
