"""A shared folder as the way between the nodes of `run --share`. No port, no lock, and no clock but each node's own.

One node leads. Its term is a subfolder, which only one mkdir can make. Files are rewritten in place, since NFS shows
a renamed file late, and compressed, so that one caught half written fails its checksum.
"""

from __future__ import annotations

import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from hangdoc.collect.remote import framing
from hangdoc.evidence.hosts import HOST_NAME, Gap

REQUEST, SIGN_OF_LIFE, RESIGNED = "request", "alive", "resigned"
_TERM = re.compile(r"term-([0-9]{1,9})")
_NODE = re.compile(r"([0-9a-f]{16})\.node")
_SIGN_SECONDS = 1.0


def write(path: Path, data: bytes) -> None:
    with open(
        os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600), "wb"
    ) as file:
        file.write(zlib.compress(data))


def read(path: Path) -> bytes | None:
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return framing.unpacked(file.read(framing.MOST_BYTES))
    return None


def make_private(folder: Path) -> None:
    """What is written there can end the job, so it must be the user's alone."""
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022 or found.st_uid != _owner_of_our_files(folder.parent):
        raise PermissionError(0, f"{folder} is not yours alone")


def _owner_of_our_files(folder: Path) -> int:
    """Not always our own id: NFS maps root to nobody."""
    probe = folder / f".probe-{os.urandom(8).hex()}"
    write(probe, b"")
    try:
        return probe.stat().st_uid
    finally:
        probe.unlink()


def latest_term(folder: Path) -> int:
    """0 if there has been none."""
    return max((int(found[1]) for name in os.listdir(folder) if (found := _TERM.fullmatch(name))), default=0)


def term_folder(folder: Path, number: int) -> Path:
    return folder / f"term-{number}"


def nodes_in(term: Path, known: Collection[str] = ()) -> Iterator[tuple[str, bytes]]:
    """The token and the name of each node that has joined it."""
    for found in filter(None, map(_NODE.fullmatch, sorted(os.listdir(term)))):
        if found[1] not in known and (given := read(term / found[0])):
            yield found[1], given


class Term:
    """The leader's side."""

    def __init__(self, folder: Path) -> None:
        self.gaps: dict[str, Gap] = {}
        self.tokens: dict[str, str] = {}  # by host
        self._folder = folder
        self._last: dict[str, int] = {}  # the checksum of each host's last message
        self._awaited: set[str] = set()
        self._signed_at = 0.0

    @property
    def answering(self) -> list[str]:
        self.note_who_joined()
        return [host for host in self.tokens if host not in self.gaps]

    def note_who_joined(self) -> None:
        for token, given in nodes_in(self._folder, set(self.tokens.values())):
            name = given.decode(errors="replace") if HOST_NAME.fullmatch(given.decode(errors="replace")) else "node"
            # With one task for each GPU, a host has several.
            self.tokens[f"{name}/{token[:4]}" if name in self.tokens else name] = token

    def send(self, request: Callable[[list[str] | None], bytes], hosts: Collection[str]) -> None:
        """All read it, those that were late too. That is how they come back."""
        self._awaited = set(hosts)
        is_for_all = len(self._awaited | self.gaps.keys()) >= len(self.tokens)
        write(self._folder / REQUEST, request(None if is_for_all else [self.tokens[host] for host in hosts]))

    def listen(self, seconds: float) -> Iterator[tuple[str, bytes | None]]:
        time.sleep(min(seconds, _SIGN_SECONDS))
        if time.monotonic() - self._signed_at >= _SIGN_SECONDS:
            self._signed_at = time.monotonic()
            write(self._folder / SIGN_OF_LIFE, os.urandom(8))
        for host in self._awaited | self.gaps.keys():
            data = read(self._folder / f"{self.tokens[host]}.reply")
            if data and self._last.get(host) != (checksum := zlib.crc32(data)):
                self._last[host] = checksum
                yield host, data
