"""What drivers and their tools say of a failed GPU, and the errors of CUDA that no code causes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from hangdoc.evidence.device import CUDA_ERRORS, Fault, FaultKind, LoggedFault
from hangdoc.readers.cleanup import Line, Squeezed, phrase

_OFF_THE_BUS = 79
_MAX_FAULTS = 256
_ADDRESS = r"(?:0000)?(?P<address>[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})"
# NVLink 5 logs the errors that it recovers from under the same numbers as the others.
_XID = phrase(
    rf"xid(?<!sxid) \( (?:pci:)? {_ADDRESS} [^()]{{0,40}} \): (?P<number>\d{{1,3}}), (?:pid='?(?P<pid>\d{{1,8}}))?"
    r"(?![^()]{0,100}?nonfatal)"
)
_FALLEN = phrase(
    rf"nvrm: (?:the nvidia)? gpu (?:at)? {_ADDRESS} (?:(?!nvrm:(?:gpu|xid)).){{0,120}}? fallen off the bus"
)
_AMDGPU = rf"amdgpu {_ADDRESS} \.\d: (?:amdgpu:)? (?:\{{\d{{1,6}}\}})?"
_SAID: tuple[tuple[Fault, re.Pattern[str]], ...] = tuple(
    (fault, phrase(pattern))
    for fault, pattern in (
        (Fault("xid", _OFF_THE_BUS), r"gpu has fallen off the bus"),
        # nvidia-smi, and NVML's own words for its errors.
        (
            Fault("lost"),
            rf"unable to determine the device handle for gpu (?:(?P<index>\d{{1,2}}):)? (?:{_ADDRESS})?"
            r"(?!.{0,30}? insufficient perm)",
        ),
        (Fault("lost"), r"gpu is lost"),
        (Fault("reset"), r"gpu requires reset"),
        # An NVSwitch's own address is no card's.
        (Fault("link"), r"sxid \( [^()]{0,40} \): \d{1,6}, fatal"),
        (Fault("reset"), rf"{_AMDGPU} gpu reset begin"),
        (Fault("lost"), rf"{_AMDGPU} device lost from bus"),
        (Fault("ecc"), rf"{_AMDGPU} (?:[1-9]\d{{0,8}} (?:new)?)? uncorrectable hardware error"),
        (Fault("ecc"), r"hbm multi-bit ecc error"),  # torch_npu
    )
)
_FROM_CUDA = {kind: phrase(words) for kind, words in CUDA_ERRORS.items()}
_OF_THE_PLUGIN = phrase(r"xidcriticalerror: xid=(\d{1,3})")  # Kubernetes' device plugin
_OF_THE_EXPORTER = re.compile(r'DCGM_FI_DEV_XID_ERRORS\{(?:gpu="(?P<index>\d{1,2})")?[^{}]{0,2000}\} ([1-9]\d{0,2})\b')
_OF_THE_WATCHDOG = re.compile(r"\[Rank (\d{1,5})\] ")
_CARD_ROW = re.compile(rf"\| +(?P<index>\d{{1,2}}) [^|]{{1,60}}\| +{_ADDRESS}", re.IGNORECASE)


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
    found += [_of_a_card(fault, line, said) for fault, pattern in _SAID for line, said in text.find(pattern)]
    found += [LoggedFault(Fault("xid", int(said[1])), line.number) for line, said in text.find(_OF_THE_PLUGIN)]
    found += _from_tables(text)
    placed = {each.fault for each in found if each.address or each.index is not None}
    found = [each for each in found if each.address or each.index is not None or each.fault not in placed]
    for kind, pattern in _FROM_CUDA.items():
        found += [LoggedFault(Fault(kind), line.number, "", _writer(line, rank)) for line, _ in text.find(pattern)]
    last = {(each.fault, each.address, each.rank, each.index): each for each in sorted(found, key=lambda one: one.line)}
    return list(last.values())[:_MAX_FAULTS]


def _writer(line: Line, of_the_file: int | None) -> int | None:
    """Older versions of PyTorch have no prefix, and name the rank only in the watchdog's line."""
    said = _OF_THE_WATCHDOG.search(line.text)
    return line.rank_or(of_the_file, int(said[1]) if said else None)


def _from_tables(text: Squeezed) -> Iterator[LoggedFault]:
    """dcgm-exporter's metrics, and nvidia-smi's table. There, one ERR! is a broken sensor of a card that works."""
    for line in text.lines if "dcgm_fi_dev_xid_errors{" in text.text else ():
        if said := _OF_THE_EXPORTER.search(line.text):
            line.known = True
            yield _of_a_card(Fault("xid", int(said[2])), line, said)
    for above, line in pairwise(text.lines) if "err!" in text.text else ():
        if (count := line.raw.count("ERR!") - line.raw.count("/ ERR!")) > 1 and "|" in line.raw:
            line.known = True
            kind: FaultKind = "lost" if count > 2 else "mute"
            yield _of_a_card(Fault(kind), line, _CARD_ROW.search(above.raw))


def _of_a_card(fault: Fault, line: Line, found: re.Match[str] | None) -> LoggedFault:
    said = found.groupdict() if found else {}
    address = f"{said['address'].lower()}.0" if said.get("address") else ""
    return LoggedFault(fault, line.number, address, index=int(said["index"]) if said.get("index") else None)
