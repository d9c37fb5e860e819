"""What a descriptor or path of a process stands for. Nothing is opened: that would take the job's data."""

from __future__ import annotations

import os
import re
import stat
from typing import Literal

from hangdoc.collect.local_waits import openers
from hangdoc.collect.system import deadline, procfs, tcp
from hangdoc.evidence import redaction
from hangdoc.evidence.host import Channel, Party

_STAT_SECONDS = 0.5


def seen_by(pid: int, path: str) -> str:
    return deadline.within(_STAT_SECONDS, lambda: procfs.reach(pid, path)) or procfs.through(pid, "root") + path


def status_of(path: str) -> os.stat_result | Literal["absent"] | None:
    """None where the file system does not answer, or refuses."""

    def ask() -> os.stat_result | Literal["absent"] | None:
        try:
            return os.stat(path)
        except FileNotFoundError:
            return "absent"
        except (OSError, ValueError):
            return None

    return deadline.within(_STAT_SECONDS, ask)


def mount_of(pid: int, path: str) -> tuple[str | None, str | None]:
    """Its mount point and the type of its file system, without asking that file system."""
    found: tuple[str | None, str | None] = None, None
    for line in (procfs.read(pid, "mountinfo") or "").splitlines():
        before, _, after = line.partition(" - ")
        point = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), before.split()[4])
        if f"{path}/".startswith(point.rstrip("/") + "/") and len(point) >= len(found[0] or ""):
            found = point, after.partition(" ")[0]
    return found


def of_descriptor(pid: int, descriptor: int, writes: bool, may_ask: bool) -> Channel | None:
    link = procfs.link(pid, f"fd/{descriptor}") or ""
    if link.startswith("pipe:"):
        found = Channel("pipe", other_end=_other_end(pid, openers.open_files().of_pipe(link), writes))
    elif link.startswith("socket:"):
        own = tcp.find(pid, inode := int(link[8:-1]))
        peer = tcp.shown(own.local if own.state == tcp.LISTENING else own.remote) if own else None
        found = Channel("tcp" if peer else "socket", peer=peer, inode=inode)
    elif link.startswith("/"):
        found = of_path(pid, link.removesuffix(" (deleted)"), writes, may_ask, procfs.through(pid, f"fd/{descriptor}"))
    else:
        return None
    if link in (procfs.link(pid, f"fd/{standard}") for standard in ((1, 2) if writes else (0,))):
        found.standard = "output" if writes else "input"
    return found


def of_path(pid: int, path: str, writes: bool, may_ask: bool, through: str | None = None) -> Channel:
    """Without `may_ask` its file system is left alone: it has already swallowed the job's thread."""
    if path.startswith(("/dev/pts/", "/dev/tty")):
        return Channel("terminal", path)
    status = status_of(through or seen_by(pid, path)) if may_ask else None
    if isinstance(status, os.stat_result) and stat.S_ISFIFO(status.st_mode):
        ends = deadline.within(2.5, lambda: _other_end(pid, openers.open_files().of_file(path, status), writes))
        return Channel("fifo", redaction.path(path), other_end=ends)
    if path.startswith("/dev/") and not path.startswith("/dev/shm/"):
        return Channel("device", path)
    mount, file_system = mount_of(pid, path)
    return Channel("file", redaction.path(path), mount=mount and redaction.path(mount), file_system=file_system)


def _other_end(pid: int, everyone: list[openers.Opener], we_write: bool) -> list[Party] | None:
    found = openers.parties({each.pid for each in everyone if each.can(os.O_RDONLY if we_write else os.O_WRONLY)})
    return found if found or openers.open_files().hides_none_of(procfs.owner(pid)) else None
