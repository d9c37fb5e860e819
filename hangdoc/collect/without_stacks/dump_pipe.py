"""Asks a rank for its Flight Recorder, through the pipe that it opened for that."""

from __future__ import annotations

import os
import re
import stat
import time
from contextlib import suppress

from hangdoc.collect.discovery.job import Member
from hangdoc.collect.system import procfs
from hangdoc.evidence import paths, redaction
from hangdoc.evidence.outside import GroupRecord, RecorderGap
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import MASK
from hangdoc.readers import Unreadable, flight_recorder

# PyTorch looks at the pipe once a second, and its first dump can take several more.
SECONDS = 15.0
_POLL_SECONDS = 0.1
_MAX_BYTES = 32 << 20
_FUNCTION = re.compile(r"<?\w{1,80}>?")

_Version = tuple[int, int, int]


def ask(member: Member, may_ask: bool) -> list[GroupRecord] | RecorderGap:
    pid = member.process.pid
    given = procfs.environment(pid)
    if given is None or member.rank is None:
        return "hidden"
    if not (stem := given.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")):
        return "absent"
    if procfs.link(pid, "root") is None:
        return "hidden"
    if not (pipe := _held_pipe(pid, procfs.reach(pid, f"{stem}{member.rank}.pipe"))):
        return "not-held"
    if not may_ask:
        return "not-asked"
    dumps = (procfs.reach(pid, f"{prefix}{member.rank}") for prefix in _prefixes(given))
    before = {path: _version(path) for path in dumps}
    asked_at = time.time()
    return _await_dump(pid, before, asked_at) if _write_to(*pipe) else "not-held"


def _held_pipe(pid: int, path: str) -> tuple[str, os.stat_result] | None:
    """The rank's own descriptor, if that file is a FIFO which it has open for reading."""
    with suppress(OSError):
        named = os.stat(path)
        for descriptor in os.listdir(f"/proc/{pid}/fd") if stat.S_ISFIFO(named.st_mode) else ():
            # By name first: to stat every open file could hang on a dead mount.
            if not (procfs.link(pid, f"fd/{descriptor}") or "").endswith(f"/{os.path.basename(path)}"):
                continue
            flags = int(procfs.status(pid, f"fdinfo/{descriptor}").get("flags", "1"), 8)
            entry = f"/proc/{pid}/fd/{descriptor}"
            if flags & os.O_ACCMODE == os.O_RDONLY and os.path.samestat(named, os.stat(entry)):
                return entry, named
    return None


def _write_to(entry: str, expected: os.stat_result) -> bool:
    with suppress(OSError), open(os.open(entry, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        return os.path.samestat(expected, os.fstat(pipe.fileno())) and bool(pipe.write(b"\n"))
    return False


def _prefixes(given: dict[str, str]) -> list[str]:
    """Which variable counts, and the default, changed between versions of PyTorch."""
    named = filter(None, map(given.get, ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")))
    caches = filter(None, [given.get("XDG_CACHE_HOME"), f"{given.get('HOME', '/tmp')}/.cache"])
    defaults = (f"{cache}/torch/{name}_trace_rank_" for cache in caches for name in ("comm_lib", "nccl"))
    return list(named) or [*defaults, "/tmp/nccl_trace_rank_"]


def _version(path: str) -> _Version | None:
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size:
            return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def _await_dump(pid: int, seen: dict[str, _Version | None], asked_at: float) -> list[GroupRecord] | RecorderGap:
    """Only a file that changed since the request counts. One that does not parse may be half written."""
    gap: RecorderGap = "silent"
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
        for path, earlier in seen.items():
            if (now := _version(path)) in (None, earlier):
                continue
            seen[path] = now
            try:
                with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    records = flight_recorder.read(file.read(_MAX_BYTES), asked_at)
            except (OSError, Unreadable):
                gap = "garbled"
                continue
            for call in (call for record in records for call in record.pending):
                call.frames = [_redacted(pid, place) for place in call.frames]
            return records
    return gap


def _redacted(pid: int, place: Frame) -> Frame:
    file = redaction.path(procfs.code_file(pid, place.file))
    return Frame(
        place.function if _FUNCTION.fullmatch(place.function) else MASK, file, place.line, paths.short_file(file)
    )
