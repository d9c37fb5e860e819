"""One rank's dump of PyTorch's Flight Recorder."""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

import msgspec

from hangdoc.evidence.outside import MAX_CALL_FRAMES, MAX_PENDING, Call, GroupRecord
from hangdoc.evidence.snapshot import Frame
from hangdoc.readers import Refused, Unreadable, open_calls, plain_pickle
from hangdoc.readers.open_calls import Entry, Launch

_MAX_RECENT = 2000
_PURPOSE = re.compile(r"(?!undefined|default_pg)[A-Za-z][A-Za-z_]{0,58}\d?")


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Status(msgspec.Struct):
    """JSON has these as strings."""

    last_enqueued_collective: int | str = -1
    last_completed_collective: int | str = -1

    @property
    def numbers(self) -> tuple[int, int]:
        return int(self.last_enqueued_collective), int(self.last_completed_collective)


class _Group(msgspec.Struct):
    ranks: str = ""
    desc: str = ""


class _Dump(msgspec.Struct):
    version: str
    entries: list[Entry] = []
    pg_config: dict[str, _Group] = {}
    pg_status: dict[str, _Status] = {}  # by the group's number in this process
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
        entry.retired &= bool(entry.time_discovered_completed_ns) or not entry.is_on_a_device
    most = max((max(_members(group.ranks), default=-1) for group in dump.pg_config.values()), default=-1)
    backends = {entry.profiling_name[:4] for entry in dump.entries}
    return Saved(_records(dump, 0, True), most + 1 or None, backends == {"gloo"})


def _load(data: bytes) -> _Dump:
    try:
        if data.lstrip()[:1] == b"{":
            return msgspec.json.decode(data, type=_Dump)
        return msgspec.convert(plain_pickle.load(data), _Dump)
    except RecursionError:
        raise Refused("is nested too deep") from None
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError):
        raise Unreadable from None


def _records(dump: _Dump, now: float, is_saved: bool = False) -> list[GroupRecord]:
    try:
        by_group: dict[str, list[Entry]] = {}
        for entry in dump.entries:
            entry.collective_seq_id = entry.collective_seq_id or entry.seq_id
            by_group.setdefault(entry.process_group[0], []).append(entry)
        records = {}
        for name, entries in by_group.items():
            status = dump.pg_status.get(str(entries[-1].pg_id), _Status())
            records[name] = _record(_key(dump, name), entries, status, now)
        for name, status in _without_entries(dump).items():
            records[name] = _of_a_status(_key(dump, name), status, is_saved)
        has_frames = any(entry.frames for entry in dump.entries)
        for name, record in records.items() if is_saved else ():
            record.has_frames = has_frames
            _add_what_a_file_needs(record, dump.pg_config.get(name, _Group()), by_group.get(name, []))
        return list(records.values())
    except (TypeError, KeyError, OverflowError, ValueError, msgspec.ValidationError):
        raise Unreadable from None


def _key(dump: _Dump, name: str) -> str:
    """The parts of a split group can share a name."""
    ranks = dump.pg_config.get(name, _Group()).ranks
    return hashlib.blake2b(f"{name} {ranks}".encode(errors="replace"), digest_size=4).hexdigest()


@lru_cache(maxsize=1024)  # every member's dump lists them
def _members(listed: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\b\d{1,5}\b", listed)))


def _record(key: str, entries: list[Entry], status: _Status, now: float) -> GroupRecord:
    last = max(entry.collective_seq_id for entry in [each for each in entries if not each.is_a_transfer] or entries)
    has_transfers = any(entry.is_a_transfer for entry in entries)
    launches = [launch for launch in open_calls.open_launches(entries) if not launch.is_a_transfer]
    overwritten = []
    # Transfers write their own numbers into the status, and gloo records none.
    if not has_transfers and entries[-1].is_on_a_device:
        issued, completed = status.numbers
        if completed <= issued <= last:
            launches = [launch for launch in launches if launch.parts[0].collective_seq_id > completed]
            if launches and 0 < completed < entries[0].collective_seq_id - 1:
                overwritten = [Call(completed + 1, None, _call(entries[0], launches[0], now).age_seconds)]
    calls = [_call(launch.calls[0], launch, now) for launch in launches[:MAX_PENDING]]
    return GroupRecord(key, last, overwritten + calls, has_transfers)


def _without_entries(dump: _Dump) -> dict[str, _Status]:
    """NCCL's groups whose entries were left out or overwritten, where it is clear which status is whose."""
    if not (dump.comm_lib_version or dump.nccl_version):
        return {}
    known = {(entry.process_group[0], str(entry.pg_id)) for entry in dump.entries}
    names = dump.pg_config.keys() - {name for name, _ in known}
    numbers = dump.pg_status.keys() - {number for _, number in known}
    pairs = {("0", "0")}  # the world
    if len(names) == len(numbers) == 1:
        pairs = set(zip(names, numbers, strict=True))
    elif len(dump.pg_config) == len(dump.pg_status) and all(map(str.isdecimal, (*dump.pg_config, *dump.pg_status))):
        # The job counts all groups as they are made, and a process those that it is in.
        in_order = set(zip(sorted(dump.pg_config, key=int), sorted(dump.pg_status, key=int), strict=True))
        pairs = in_order if known <= in_order else pairs
    found = {name: dump.pg_status[number] for name, number in sorted(pairs) if name in names and number in numbers}
    return {name: status for name, status in found.items() if 0 < status.numbers[0] < 1 << 63}


def _of_a_status(key: str, status: _Status, is_saved: bool) -> GroupRecord:
    """Its numbers may be a transfer's, which only the other members' entries can show."""
    issued, completed = status.numbers
    if not is_saved:
        return GroupRecord(key, issued, has_transfers=True)
    oldest = [Call(max(completed, 0) + 1, None, 0)] * (completed < issued)
    return GroupRecord(key, issued, oldest, on_device=True, is_of_its_status=True)


def _add_what_a_file_needs(record: GroupRecord, group: _Group, entries: list[Entry]) -> None:
    record.members = _members(group.ranks)
    record.purpose = group.desc if _PURPOSE.fullmatch(group.desc) else ""
    record.on_device |= any(entry.is_on_a_device for entry in entries[-1:])
    if record.has_transfers:
        launches = (launch for launch in open_calls.open_launches(entries) if launch.is_a_transfer)
        calls = (_call(entry, launch, 0, record.members) for launch in launches for entry in launch.calls)
        record.transfers = list(islice(calls, MAX_PENDING))
    elif record.pending:
        record.recent = _recent(entries, record.last_sequence)


def _recent(entries: list[Entry], last: int) -> list[int]:
    by_number = {entry.collective_seq_id: entry for entry in reversed(entries)}
    marks: list[int] = []
    while len(marks) < _MAX_RECENT and (entry := by_number.get(last - len(marks))):
        call = _call(entry, Launch([entry]), 0)
        stack = [(place.function[:100], place.line) for place in call.frames]
        marks.append(zlib.crc32(ascii((call.operation, call.elements, stack)).encode()))
    return marks[::-1]


def _call(entry: Entry, launch: Launch, now: float, members: Sequence[int] = ()) -> Call:
    call = open_calls.as_call(entry, launch, now, members)
    frames = msgspec.convert((entry.frames or [])[:MAX_CALL_FRAMES], list[_Frame])
    call.frames = [Frame(frame.name, frame.filename, frame.line) for frame in frames]
    return call
