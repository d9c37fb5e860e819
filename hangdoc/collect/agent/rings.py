"""Decodes a recorder's memory. The job wrote it and may be writing still, so every index is checked."""

from __future__ import annotations

import os
from dataclasses import dataclass

from hangdoc.agent import wire
from hangdoc.collect.system.agents import Session

_CHUNK = 1 << 18


@dataclass(frozen=True)
class Record:
    kind: int
    scope: int  # the name of its group or model
    name: int  # of the operation; a module's index; a pass's batch
    site: int
    line: int
    number: int
    size: int


@dataclass
class Ring:
    records: list[Record]  # the oldest first
    names: list[list[str]]
    batches: dict[int, str]

    def named(self, number: int, kind: str) -> list[str]:
        """Its fields, or none."""
        fields = self.names[number - 1] if 0 < number <= len(self.names) else []
        return fields[1:] if fields[:1] == [kind] else []

    @property
    def place(self) -> tuple[int, int | None] | None:
        """The rank's number, and the size of the world if it has used that group."""
        groups = [fields[3:] for fields in self.names if fields[0] == "group" and "".join(fields[3:]).isdigit()]
        for index, size, *members in (map(int, group) for group in reversed(groups) if len(group) > 1):
            if not members or index < len(members):
                return (members[index], None) if members else (index, size)
        return None


def read(session: Session) -> Ring | None:
    descriptor = session.descriptors.get("ring")
    if descriptor is None or os.fstat(descriptor).st_size != wire.RING_BYTES:
        return None
    rows = sorted(row for row in wire.RECORD.iter_unpack(os.pread(descriptor, wire.BATCHES_AT, 0)) if row[0] > 0)
    slots = os.pread(descriptor, wire.NAMES_AT - wire.BATCHES_AT, wire.BATCHES_AT)
    batches = {}
    for start in range(0, len(slots), wire.BATCH_BYTES):
        number, _, text = slots[start : start + wire.BATCH_BYTES].rstrip(b"\0").decode(errors="replace").partition("\n")
        if number.isdecimal() and text.endswith("."):  # or it was cut short
            batches[int(number)] = text[:-1]
    return Ring([Record(*row[1:]) for row in rows], _names(descriptor), batches)


def _names(descriptor: int) -> list[list[str]]:
    """In chunks, since most of that memory was never written."""
    text = b""
    while (part := os.pread(descriptor, _CHUNK, wire.NAMES_AT + len(text))) and not text.endswith(b"\0"):
        text += part
    return [line.split("\t") for line in text.partition(b"\0")[0].decode(errors="replace").split("\n")[:-1]]
