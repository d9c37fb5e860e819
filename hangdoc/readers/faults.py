"""What NVIDIA's driver writes to the kernel's log, and the errors of CUDA that no code causes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hangdoc.evidence.device import CUDA_ERRORS, Fault, LoggedFault
from hangdoc.readers.cleanup import Squeezed, phrase

_OFF_THE_BUS = 79
_MAX_FAULTS = 256
_ADDRESS = r"(?P<address>[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})"
# NVLink 5 logs the errors that it recovers from under the same numbers as the others.
_XID = phrase(
    rf"nvrm: xid \( (?:pci:)? {_ADDRESS} [^()]{{0,40}} \): (?P<number>\d{{1,3}}), (?:pid='?(?P<pid>\d{{1,8}}))?"
    r"(?![^()]{0,100}?nonfatal)"
)
_FALLEN = phrase(
    rf"nvrm: (?:the nvidia)? gpu (?:at)? {_ADDRESS} (?:(?!nvrm:(?:gpu|xid)).){{0,120}}? fallen off the bus"
)
_QUOTED = phrase("gpu has fallen off the bus")
_FROM_CUDA = {kind: phrase(words) for kind, words in CUDA_ERRORS.items()}


class Xid(NamedTuple):
    address: str
    number: int
    pid: int | None  # in the host's numbering


def xids_in(text: str) -> Iterator[tuple[tuple[int, int], Xid]]:
    """In squeezed text, with the span of each."""
    for found in _XID.finditer(text):
        yield found.span(), Xid(f"{found['address']}.0", int(found["number"]), int(found["pid"] or 0) or None)
    for found in _FALLEN.finditer(text):
        yield found.span(), Xid(f"{found['address']}.0", _OFF_THE_BUS, None)


def read(text: Squeezed, rank: int | None) -> list[LoggedFault]:
    """`rank` is that of the whole file."""
    found = [
        LoggedFault(Fault("xid", xid.number), text.claim(*span).number, xid.address) for span, xid in xids_in(text.text)
    ]
    if not any(each.fault.xid == _OFF_THE_BUS for each in found):
        found += [LoggedFault(Fault("xid", _OFF_THE_BUS), line.number) for line, _ in text.find(_QUOTED)]
    for kind, pattern in _FROM_CUDA.items():
        lines = (line for line, _ in text.find(pattern))
        found += [LoggedFault(Fault(kind), line.number, "", rank if line.rank is None else line.rank) for line in lines]
    last = {(each.fault, each.address, each.rank): each for each in sorted(found, key=lambda each: each.line)}
    return list(last.values())[:_MAX_FAULTS]
