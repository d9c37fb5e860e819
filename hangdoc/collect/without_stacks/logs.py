"""The regular files that a job's output goes to."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.system import procfs
from hangdoc.collect.system.files import read_end
from hangdoc.evidence import redaction
from hangdoc.evidence.outside import Log
from hangdoc.readers.timeouts import final_timeouts

_OUTPUTS = ("fd/1", "fd/2")
_TEE_FILES = ("fd/1", "fd/3", "fd/4")


@dataclass
class LogFile:
    name: str
    entry: str  # in /proc, which reaches it in a container and after it was moved
    size: int
    ids: list[str] = field(default_factory=list)


def find(job: Job) -> list[LogFile]:
    writers = [(member.process.pid, [member.id]) for member in job.members]
    writers += [(launcher.pid, []) for launcher in job.own_launchers]
    tees = _tees()
    found: dict[tuple[int, int], LogFile] = {}
    for writer, ids in writers:
        for pid, entry in _destinations(writer, tees):
            with suppress(OSError):
                status = os.stat(path := f"/proc/{pid}/{entry}")
                if stat.S_ISREG(status.st_mode):
                    new = LogFile(redaction.path(procfs.link(pid, entry) or "?"), path, status.st_size)
                    file = found.setdefault((status.st_dev, status.st_ino), new)
                    file.ids += [id for id in ids if id not in file.ids]
    return list(found.values())


def _tees() -> dict[str, int]:
    """By the name of the pipe that each reads."""
    pids = (pid for pid in procfs.pids() if procfs.read(pid, "comm") == "tee\n")
    return {name: pid for pid in pids if (name := procfs.link(pid, "fd/0") or "").startswith("pipe:")}


def _destinations(pid: int, tees: dict[str, int]) -> Iterator[tuple[int, str]]:
    for entry in _OUTPUTS:
        if tee := tees.get(procfs.link(pid, entry) or ""):
            yield from ((tee, copy) for copy in _TEE_FILES)
        else:
            yield pid, entry


def read(file: LogFile, ranks_started: float) -> Log | None:
    try:
        status = os.stat(file.entry)
    except OSError:
        return None
    if not status.st_size:
        return None
    log = Log(file.name, file.ids, round(max(0.0, time.time() - status.st_mtime), 1), status.st_size != file.size)
    if status.st_mtime > ranks_started:  # else its last lines are an earlier attempt's
        log.timeouts = final_timeouts(read_end(file.entry))
    return log
