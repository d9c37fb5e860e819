"""A process's TCP sockets from /proc/PID/net, which shows its own network namespace."""

from __future__ import annotations

import ipaddress
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from hangdoc.collect.system import procfs, sockets

ESTABLISHED, CONNECTING, LISTENING = 1, 2, 10
End = tuple[str, int]


@dataclass(frozen=True)
class Socket:
    local: End
    remote: End
    state: int
    unacknowledged_bytes: int
    retries: int  # retransmits or probes since the peer last answered
    inode: int


class Tables:
    """Each namespace is read once."""

    def __init__(self) -> None:
        self._by_namespace: dict[str, list[Socket]] = {}
        self._owned: dict[int, list[Socket]] = {}

    def around(self, pid: int) -> list[Socket]:
        namespace = procfs.link(pid, "ns/net") or str(pid)
        if namespace not in self._by_namespace:
            self._by_namespace[namespace] = _read(pid)
        return self._by_namespace[namespace]

    def of(self, pid: int) -> list[Socket]:
        if pid not in self._owned:
            inodes = set(sockets.inodes(pid))
            self._owned[pid] = [entry for entry in self.around(pid) if entry.inode in inodes] if inodes else []
        return self._owned[pid]


def find(pid: int, inode: int) -> Socket | None:
    return next((entry for entry in _read(pid, f" {inode} ") if entry.inode == inode), None)


def _read(pid: int, holding: str = "") -> list[Socket]:
    return [entry for name in ("tcp", "tcp6") for entry in parse(procfs.read(pid, f"net/{name}") or "", holding)]


def parse(table: str, holding: str = "") -> list[Socket]:
    """`holding` is a text by which to pass over the other lines quickly."""
    rows = (line.split() for line in table.splitlines()[1:] if holding in line)
    return [
        Socket(
            _end(row[1]),
            _end(row[2]),
            int(row[3], 16),
            int(row[4].partition(":")[0], 16),
            max(int(row[6], 16), int(row[8])),
            int(row[9]),
        )
        for row in rows
        if len(row) > 9
    ]


def _end(text: str) -> End:
    host, _, port = text.partition(":")
    packed = b"".join(struct.pack("=I", int(host[start : start + 8], 16)) for start in range(0, len(host), 8))
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


def shown(end: End) -> str:
    return f"[{end[0]}]:{end[1]}" if ":" in end[0] else f"{end[0]}:{end[1]}"


def holders(inodes: set[int], among: Iterable[int] | None = None) -> list[int]:
    """Only the names of descriptors are read."""
    pids = procfs.pids() if among is None else among
    return [pid for pid in pids if not inodes.isdisjoint(sockets.inodes(pid))] if inodes else []
