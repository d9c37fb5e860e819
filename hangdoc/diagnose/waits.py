"""Who waits for whom in send and recv."""

from __future__ import annotations

from hangdoc.diagnose.calls import call_of
from hangdoc.diagnose.code.evaluate import integer
from hangdoc.diagnose.meaning import Role, role
from hangdoc.diagnose.meaning.training import AWAITED_REQUESTS
from hangdoc.diagnose.state import RankState

_PEER = {"send": "dst", "recv": "src"}


def peer(rank: RankState) -> int | None:
    """The global rank that it names. None where it names none, or that could not be read."""
    name = _PEER.get(rank.operation or "")
    for frame, variables in zip(rank.frames, rank.variables, strict=True):
        if name and role(frame) is Role.POINT_TO_POINT:
            if (number := integer(variables.get(name))) is not None:
                return number
            if (index := integer(variables.get(f"group_{name}"))) is not None:
                members = call_of(rank).members
                return index if members is None else members[index] if 0 <= index < len(members) else None
    return None


def direction(rank: RankState) -> str | None:
    """Of a transfer: "send" or "recv". None where it is not known, or a schedule has started both at once."""
    if rank.operation in _PEER:
        return rank.operation
    if rank.state != "collective" or role(rank.frames[0]) is not Role.POINT_TO_POINT:
        return None
    ways = (rank.variables[0][name].transfer for name in AWAITED_REQUESTS if name in rank.variables[0])
    return next((way for way in ways if way in _PEER), None)


def unanswered(ranks: list[RankState]) -> list[RankState]:
    """The ranks in send or recv, if no two of them can be each other's counterpart."""
    sides = {name: [rank for rank in ranks if rank.operation == name] for name in _PEER}
    if sides["send"] and sides["recv"]:
        if any(rank.rank.rank is None for side in sides.values() for rank in side):
            return []
        sources = {rank.rank.rank: peer(rank) for rank in sides["recv"]}
        tags = {rank.rank.rank: call_of(rank).tag for rank in sides["recv"]}
        for sender in sides["send"]:
            target = peer(sender)
            other_tag = len({tags.get(target), call_of(sender).tag} - {None}) > 1
            if target is None or (target in sources and sources[target] in (None, sender.rank.rank) and not other_tag):
                return []
    return [rank for rank in ranks if rank.operation in _PEER]
