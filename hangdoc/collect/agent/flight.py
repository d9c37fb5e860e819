"""The collective that a rank has not finished, from PyTorch's Flight Recorder. It sees those of DDP's C++ too."""

from __future__ import annotations

import re

import msgspec

from hangdoc.agent import wire
from hangdoc.collect.agent import sessions

_OPERATION = re.compile(r"\w+:_?(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|barrier|reduce)\w*")


class _Entry(msgspec.Struct):
    profiling_name: str = ""
    retired: bool = True


class _Record(msgspec.Struct):
    entries: list[_Entry] = []


def unfinished(pid: int) -> str | None:
    """The operation of the oldest."""
    try:
        record = msgspec.json.decode(sessions.ask(pid, wire.FLIGHT) or b"{}", type=_Record)
    except msgspec.MsgspecError:
        return None
    oldest = next((entry.profiling_name for entry in record.entries if not entry.retired), "")
    return found[1] if (found := _OPERATION.fullmatch(oldest)) else None
