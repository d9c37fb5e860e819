"""Which process of this host has the other end of a socket. Only the kernel's tables are read: nothing connects."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hangdoc.collect.discovery.markers import is_loopback
from hangdoc.collect.system import procfs, sockets, tcp
from hangdoc.evidence import redaction

_SEARCH_SECONDS = 1.5
_ANY_ADDRESS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class FarEnd:
    inode: int  # of the other side's socket, or of its listener until that has accepted the connection
    address: str
    serves: bool  # we connected to it
    accepted: bool = True


class FarEnds:
    """Of one process's sockets, at one moment."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def of(self, inode: int) -> FarEnd | None:
        """None for another host, and for a pair that a process made for itself and its children."""
        own = next((each for each in self._tcp if each.inode == inode), None)
        return self._of_tcp(own) if own else self._of_unix(inode)

    @cached_property
    def _tcp(self) -> list[tcp.Socket]:
        return tcp.Tables().around(self._pid)

    @cached_property
    def _unix(self) -> dict[int, sockets.UnixSocket]:
        return sockets.unix_table(self._pid)

    def _of_tcp(self, own: tcp.Socket) -> FarEnd | None:
        host, port = own.remote
        mirror = next((each for each in self._tcp if (each.local, each.remote) == (own.remote, own.local)), None)
        if own.state == tcp.LISTENING or not (mirror or is_loopback(host) or host == own.local[0]):
            return None
        listeners = (each for each in self._tcp if each.state == tcp.LISTENING and each.local[1] == port)
        listener = next((each for each in listeners if each.local[0] in (host, *_ANY_ADDRESS)), None)
        address = tcp.shown(own.remote)
        if mirror and mirror.inode:
            return FarEnd(mirror.inode, address, serves=listener is not None)
        return FarEnd(listener.inode, address, serves=True, accepted=False) if listener else None

    def _of_unix(self, inode: int) -> FarEnd | None:
        if (own := self._unix.get(inode)) is None:
            return None
        if peer := self._unix.get(own.peer):
            name = peer.name or own.name
            return FarEnd(own.peer, redaction.path(name), serves=bool(peer.name)) if name else None
        listeners = (pair for pair in self._unix.items() if inode in pair[1].queued)
        return next((FarEnd(key, redaction.path(each.name), True, accepted=False) for key, each in listeners), None)


class SearchCutShort(Exception):
    pass


def holder(inode: int, likely: Iterable[int], user: int | None) -> int | None:
    """The user's process that has this socket open. Of several, the one that the others were forked from."""
    for pid in _candidates(list(likely), user):
        if inode in sockets.inodes(pid):
            while (stat := procfs.read_stat(pid)) and inode in sockets.inodes(stat.parent):
                pid = stat.parent
            return pid
    return None


def _candidates(likely: Collection[int], user: int | None) -> Iterator[int]:
    yield from likely
    end = time.monotonic() + _SEARCH_SECONDS
    for pid in reversed(procfs.pids()):
        if time.monotonic() > end:
            raise SearchCutShort
        if pid not in likely and procfs.owner(pid) == user:
            yield pid
