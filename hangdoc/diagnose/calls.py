"""The collective that a rank is in, with the arguments that must agree among the ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hangdoc.diagnose.code.evaluate import integer
from hangdoc.diagnose.meaning import Role, role
from hangdoc.diagnose.state import RankState, Variables
from hangdoc.evidence.history import OF_ONE_SIZE

WORLD = "world"
_DATA = ("tensor", "input_tensor", "input")


@dataclass(frozen=True)
class Call:
    """None is "not known"."""

    operation: str | None
    group: str | None = None
    members: tuple[int, ...] | None = None  # of a group that is not WORLD
    elements: int | None = None
    dtype: str | None = None
    root: int | None = None
    tag: int | None = None

    def includes(self, rank: RankState) -> bool:
        return self.members is None or rank.rank.rank in self.members

    def differences(self, other: Call) -> list[str]:
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in _COMPARED)
        return [name for name, ours, theirs in pairs if None not in (ours, theirs) and ours != theirs]


_COMPARED = ("operation", "group", "elements", "dtype", "root")


def arguments_of(rank: RankState) -> list[Variables]:
    """The variables of each frame of the call that it is in, innermost first."""
    frames = zip(rank.frames, rank.variables, strict=True)
    return [variables for frame, variables in frames if role(frame) in (Role.COLLECTIVE, Role.POINT_TO_POINT)]


def call_of(rank: RankState) -> Call:
    inside = arguments_of(rank)
    if rank.state != "collective" or not inside or not inside[0]:
        return Call(rank.operation)
    given = inside[0]
    group = next((found for variables in inside if (found := variables.get("group")) and found.members), None)
    data = next((given[name] for name in _DATA if name in given and rank.operation in OF_ONE_SIZE), None)
    # The world's group is not kept among the variables, and neither is one that could not be read.
    of_the_world = "async_op" in given or "tag" in given
    return Call(
        rank.operation,
        (group.group or str(group.members)) if group else WORLD if of_the_world else None,
        tuple(group.members) if group and group.members else None,
        math.prod(data.shape) if data and data.shape is not None else None,
        data.dtype if data else None,
        integer(given.get({"broadcast": "src", "reduce": "dst"}.get(rank.operation or "", ""))),
        integer(given.get("tag")),
    )


def unanswerable(ranks: list[RankState]) -> str | None:
    """Of ranks that all sleep in calls of one operation: how they differ, if no group has all its members in one."""
    by_call: dict[Call, list[RankState]] = {}
    for rank in ranks:
        by_call.setdefault(call_of(rank), []).append(rank)
    found = set()
    for call in by_call:
        others = (other for other, theirs in by_call.items() if any(map(call.includes, theirs)))
        differences = {name for other in others for name in call.differences(other)}
        if not differences:
            return None
        found |= differences
    return next((name for name in _COMPARED if name in found), None)
