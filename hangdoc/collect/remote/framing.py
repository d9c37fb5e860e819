"""Messages as short lines that survive banners, noisy profiles, a terminal, and srun's mixing of its tasks' output."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc import __version__

# Raised when the messages change within a version.
PROTOCOL = 2
MOST_BYTES = 256 << 20
# Slurm keeps a line whole up to 1,024 bytes.
_PIECE = 900
NO_INPUT = b"#hangdoc-no-input"  # from a collector whose input ended before any request
# Its form never changes, so that any two versions can tell that they differ.
_GREETING = re.compile(rb"#hangdoc-hello ([!-~]{1,40}) ([0-9]{1,6}) ([0-9a-f]{16}) ([!-~]{0,255});")
_LINE = re.compile(rb"#hangdoc ([0-9a-f]{16}) ([0-9]{1,9}) ([+.])([A-Za-z0-9+/=]*);")


@dataclass(frozen=True)
class Greeting:
    token: str  # names one collector
    node: str  # as Slurm calls its host, or empty
    version: str = __version__
    protocol: int = PROTOCOL

    @property
    def is_ours(self) -> bool:
        return (self.version, self.protocol) == (__version__, PROTOCOL)

    def line(self) -> bytes:
        return f"\n#hangdoc-hello {self.version} {self.protocol} {self.token} {self.node};\n".encode()


def greeting_in(line: bytes) -> Greeting | None:
    found = _GREETING.search(line)
    return found and Greeting(found[3].decode(), found[4].decode(), found[1].decode(), int(found[2]))


def lines(token: str, message: bytes) -> Iterator[bytes]:
    text = base64.b64encode(zlib.compress(message)).decode()
    for index, start in enumerate(range(0, len(text), _PIECE)):
        sign = "+" if start + _PIECE < len(text) else "."
        yield f"#hangdoc {token} {index} {sign}{text[start : start + _PIECE]};\n".encode()


def unpacked(data: bytes) -> bytes | None:
    """None if it is damaged, cut short or too large."""
    unpacker = zlib.decompressobj()
    try:
        message = unpacker.decompress(data, MOST_BYTES)
    except zlib.error:
        return None
    return message if unpacker.eof else None


class Reassembly:
    """Of one stream, which may carry several collectors."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[bytes]] = {}

    def expect(self, token: str) -> None:
        self._pieces[token] = []

    @staticmethod
    def is_a_piece(line: bytes) -> bool:
        return bool(_LINE.search(line))

    def add(self, line: bytes) -> tuple[str, bytes | None] | None:
        """The token and the message, once it has ended. That is None if it came damaged."""
        found = _LINE.search(line)
        if not found or (pieces := self._pieces.get(token := found[1].decode())) is None:
            return None
        if found[2] == b"0":
            pieces.clear()
        if len(pieces) < MOST_BYTES // _PIECE:
            pieces.append(found[4])
        if found[3] == b"+":
            return None
        self._pieces[token] = []
        try:
            return token, unpacked(base64.b64decode(b"".join(pieces)))
        except ValueError:
            return token, None
