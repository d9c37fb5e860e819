"""The recorder's memory. It has no file, so no disk can be full, and `run` holds it, so it outlives a crash."""

from __future__ import annotations

import itertools
import mmap
import os
import struct
import threading

from . import wire
from .descriptors import Descriptor

_RECORDS, _RECORD_BYTES = wire.RECORDS, wire.RECORD.size
_pack_again = struct.Struct(f"<q{wire.EVENT.size}sq8x").pack_into

_NAME = "hangdoc-recorder"
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_MFD_CLOEXEC = 1


def _memory_file() -> int:
    """Conda's Pythons are built for an old C library, and lack the function whatever the host has."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME)
    import ctypes

    call = ctypes.c_long(_MEMFD_CREATE[os.uname().machine])
    number: int = ctypes.CDLL(None).syscall(call, _NAME.encode(), ctypes.c_long(_MFD_CLOEXEC))
    if number < 0:
        raise OSError
    return number


class Ring:
    def __init__(self) -> None:
        number = _memory_file()
        os.ftruncate(number, wire.RING_BYTES)
        self._memory = mmap.mmap(number, wire.RING_BYTES)
        self.descriptor = Descriptor(number)
        self._count = itertools.count(1)
        self._names: dict[str, int] = {}
        self._names_end = wire.NAMES_AT
        self._naming = threading.RLock()

    def add(self, kind: int, scope: int, name: int, site: int, line: int, number: int, size: int) -> None:
        count = next(self._count)
        at = count % wire.RECORDS * wire.RECORD.size
        wire.RECORD.pack_into(self._memory, at, count, kind, scope, name, site, line, number, size)

    def add_again(self, event: bytes, number: int) -> None:
        """One that was packed beforehand, as wire.EVENT, and has no size."""
        count = next(self._count)
        _pack_again(self._memory, count % _RECORDS * _RECORD_BYTES, count, event, number)

    def name(self, *fields: object) -> int:
        """The number of its line, from 1. Raises once there is no room, which ends the recording."""
        text = "\t".join(str(field).replace("\t", " ").replace("\n", " ") for field in fields)
        with self._naming:
            if text not in self._names:
                data = text.encode(errors="replace") + b"\n"
                self._memory[self._names_end : self._names_end + len(data)] = data
                self._names_end += len(data)
                self._names[text] = len(self._names) + 1
            return self._names[text]

    def keep_batch(self, number: int, text: str) -> None:
        at = wire.BATCHES_AT + number % wire.BATCHES * wire.BATCH_BYTES
        data = f"{number}\n{text}".encode(errors="replace")[: wire.BATCH_BYTES]
        self._memory[at : at + wire.BATCH_BYTES] = data.ljust(wire.BATCH_BYTES, b"\0")
