"""What only the kernel's socket tables show: the bytes through TCP sockets, and the peers of Unix sockets."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect.system import network_namespace, procfs

# From linux/sock_diag.h, inet_diag.h, unix_diag.h and tcp.h.
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_INET_DIAG_INFO = 2
_CONNECTED_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # established, or closed in one direction
_HEADER = struct.Struct("=IHHII")
_SOCKET = struct.Struct("=68xI")  # ends in the inode
_ATTRIBUTE = struct.Struct("=HH")
_ACKED_AND_RECEIVED = struct.Struct("=120xQQ")
_UNIX_SOCKET = struct.Struct("=4xI8x")
_UNIX_NAME, _UNIX_PEER, _UNIX_QUEUED = 0, 2, 3


@dataclass(frozen=True)
class UnixSocket:
    name: str  # an accepted one has its listener's
    peer: int  # these are inodes
    queued: tuple[int, ...]  # the clients that a listener has not accepted yet


def traffic(pids: list[int]) -> dict[int, tuple[int, int]]:
    """Received and sent by each, over the connections that are open now. A shared one counts for the first.

    One whose network namespace we may not enter is left out.
    """
    neighbours: dict[str | None, list[int]] = {}
    for pid in pids:
        neighbours.setdefault(network_namespace.namespace_of(pid), []).append(pid)
    return {pid: counts for group in neighbours.values() for pid, counts in _traffic_in_one_namespace(group).items()}


def _traffic_in_one_namespace(pids: list[int]) -> dict[int, tuple[int, int]]:
    owners = {inode: pid for pid in reversed(pids) for inode in inodes(pid)}
    totals = dict.fromkeys(pids, (0, 0))
    try:
        for family in (socket.AF_INET, socket.AF_INET6) if owners else ():
            query = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _CONNECTED_STATES)
            for entry in _table(pids[0], query):
                if pid := owners.get(_SOCKET.unpack_from(entry)[0]):
                    acked, arrived = _byte_counts(entry)
                    totals[pid] = totals[pid][0] + arrived, totals[pid][1] + acked
    except (OSError, struct.error):
        return {}
    return totals


def inodes(pid: int) -> Iterator[int]:
    return named_by(name for _, name in procfs.open_files(pid))


def named_by(links: Iterable[str]) -> Iterator[int]:
    """The inodes of those that are sockets."""
    return (int(link[8:-1]) for link in links if link.startswith("socket:["))


def unix_table(pid: int) -> dict[int, UnixSocket]:
    """By inode. Of that process's network namespace, and empty on a kernel without unix_diag."""
    shown = 1 << _UNIX_NAME | 1 << _UNIX_PEER | 1 << _UNIX_QUEUED
    found = {}
    with suppress(OSError, struct.error):
        for entry in _table(pid, struct.pack("=B3xi4xI8x", socket.AF_UNIX, -1, shown)):
            given = dict(_attributes(entry[_UNIX_SOCKET.size :]))
            name = bytes(given.get(_UNIX_NAME, b"")).rstrip(b"\0").replace(b"\0", b"@").decode(errors="replace")
            peer = sum(given[_UNIX_PEER].cast("I")) if _UNIX_PEER in given else 0
            queued = tuple(given[_UNIX_QUEUED].cast("I")) if given.get(_UNIX_QUEUED) else ()
            found[_UNIX_SOCKET.unpack_from(entry)[0]] = UnixSocket(name, peer, queued)
    return found


def _table(pid: int, query: bytes) -> Iterator[memoryview]:
    with network_namespace.socket_tables(pid) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + query)
        while messages := memoryview(kernel.recv(1 << 16)):
            while messages:
                length, kind, *_ = _HEADER.unpack_from(messages)
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or a kernel without this family
                    return
                yield messages[_HEADER.size : length]
                messages = messages[_aligned(length) :]


def _byte_counts(entry: memoryview) -> tuple[int, ...]:
    counts = (data for kind, data in _attributes(entry[_SOCKET.size :]) if kind == _INET_DIAG_INFO)
    return next(map(_ACKED_AND_RECEIVED.unpack_from, counts), (0, 0))


def _attributes(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    while data:
        length, kind = _ATTRIBUTE.unpack_from(data)
        yield kind, data[_ATTRIBUTE.size : length]
        data = data[_aligned(length) :]


def _aligned(length: int) -> int:
    return max(4, (length + 3) & ~3)
