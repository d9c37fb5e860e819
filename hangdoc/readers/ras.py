"""The status of NCCL's RAS service, in the JSON of NCCL 2.28.7 and later."""

from __future__ import annotations

import hashlib
import ipaddress
import re
from collections.abc import Mapping

import msgspec

from hangdoc.evidence.operations import operation
from hangdoc.evidence.outside import Communicator
from hangdoc.readers import Unreadable

_Process = tuple[str, int]
# NCCL 2.28.7 and 2.28.9 write none after this field of a missing rank.
_LACKS_A_COMMA = re.compile(r'("nvml_dev": -?\d{1,10})(?=\s{1,40}"status")')


class _Status(msgspec.Struct):
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(msgspec.Struct):
    rank: int  # within its communicator
    host: str
    pid: int
    collective_counts: dict[str, int] = {}
    status: _Status = msgspec.field(default_factory=_Status)


class _Communicator(msgspec.Struct):
    hash: str
    size: int
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []
    secondary_hash: str = ""

    @property
    def members(self) -> list[_Rank]:
        return self.ranks + self.missing_ranks


class _Answer(msgspec.Struct):
    communicators: list[_Communicator]


def read(data: bytes, local: Mapping[int, str], world_size: int | None) -> list[Communicator]:
    """`local` has the ids of one host's ranks by their PIDs. An answer that knows none of them is another job's."""
    communicators = _decode(data)
    return _named(communicators, _ids(communicators, local, world_size))


def read_saved(data: bytes) -> list[Communicator]:
    """With no job to compare, the largest communicator numbers the ranks."""
    communicators = _decode(data)
    ids: dict[_Process, str] = {}
    most = max((each.size for each in communicators), default=0)
    for each in sorted(communicators, key=lambda each: each.size):
        largest = each.size == most
        for rank in each.members:
            ids[rank.host, rank.pid] = str(rank.rank) if largest else unnumbered(rank.host, rank.pid)
    return _named(communicators, ids)


def mended(text: str) -> str:
    """With the same lines, and any answers in it as valid JSON."""
    return _LACKS_A_COMMA.sub(r"\1,", text)


def _decode(data: bytes) -> list[_Communicator]:
    try:
        return msgspec.json.decode(mended(data.decode()), type=_Answer).communicators
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise Unreadable from None


def _named(communicators: list[_Communicator], ids: dict[_Process, str]) -> list[Communicator]:
    return [
        Communicator(
            hashlib.blake2b(f"{each.hash} {each.secondary_hash}".encode(), digest_size=4).hexdigest(),
            {ids[rank.host, rank.pid]: _launches(rank) for rank in each.ranks},
            [
                ids[rank.host, rank.pid]
                for rank in each.missing_ranks
                if rank.status.unresponsive or rank.status.considered_dead
            ],
        )
        for each in communicators
    ]


def _launches(rank: _Rank) -> dict[str, int]:
    return {known: count for name, count in rank.collective_counts.items() if (known := operation(name))}


def _ids(communicators: list[_Communicator], local: Mapping[int, str], world_size: int | None) -> dict[_Process, str]:
    processes = {(rank.host, rank.pid) for each in communicators for rank in each.members}
    ours = {process for process in processes if process[1] in local}
    if processes and not ours:
        raise Unreadable
    ids = {process: unnumbered(*process) for process in processes}
    # Pods repeat their PIDs, so a PID names one of our ranks only if a single host has such PIDs.
    if len({host for host, _ in ours}) == 1:
        ids |= {process: local[process[1]] for process in ours}
    for each in communicators:
        if each.size == world_size:
            numbers = {(rank.host, rank.pid): str(rank.rank) for rank in each.members}
            agreeing = {pid for (_, pid), number in numbers.items() if local.get(pid) == number}
            if agreeing == {pid for _, pid in ours}:
                return ids | numbers
    return ids


def unnumbered(host: str, pid: int) -> str:
    try:
        return f"pid {pid} on {ipaddress.ip_address(host.partition('%')[0])}"
    except ValueError:
        return f"pid {pid} on another host"
