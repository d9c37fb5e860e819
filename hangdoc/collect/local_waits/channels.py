"""What a descriptor or path of a process stands for. Nothing is opened: that would take the job's data."""

from __future__ import annotations

import ipaddress
import os
import re
import stat
import struct
from contextlib import suppress
from typing import Literal

from hangdoc.collect.local_waits import openers
from hangdoc.collect.system import deadline, procfs
from hangdoc.evidence import redaction
from hangdoc.evidence.host import Channel, Party

_STAT_SECONDS = 0.5
_LISTENING = "0A"


def absolute(pid: int, path: str, folder: str = "cwd") -> str:
    return os.path.normpath(os.path.join(procfs.link(pid, folder) or "", path))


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
        peer = _tcp_peer(pid, link[8:-1])
        found = Channel("tcp" if peer else "socket", peer=peer, inode=int(link[8:-1]))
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


def _tcp_peer(pid: int, inode: str) -> str | None:
    """Of a listening socket, its own address."""
    for table in ("net/tcp", "net/tcp6"):
        for line in (procfs.read(pid, table) or "").splitlines():
            fields = line.split() if inode in line else []
            if fields[9:10] == [inode]:
                with suppress(ValueError):
                    return _address(fields[1] if fields[3] == _LISTENING else fields[2])
    return None


def _address(text: str) -> str:
    host, _, port = text.partition(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    address = getattr(address, "ipv4_mapped", None) or address
    return f"{address}:{int(port, 16)}" if address.version == 4 else f"[{address}]:{int(port, 16)}"
