"""The op that a rank's stack shows, with the arguments that must agree among the ranks."""

from __future__ import annotations

import math
from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.frameworks.pytorch import AWAITED_REQUESTS, FUNCTIONAL_COLLECTIVES
from hangdoc.diagnose.model.ops import TRANSFERS, WORLD, Op
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.model.roles import CALLS, Role
from hangdoc.diagnose.source.evaluate import integer
from hangdoc.evidence.history import OF_ONE_SIZE

_DATA = ("tensor", "input_tensor", "input")
_ROOT = {"broadcast": "src", "reduce": "dst"}
_PEER = {"send": "dst", "recv": "src"}


def arguments_of(rank: RankState) -> list[Variables]:
    """The variables of each frame of the call that it is in, innermost first."""
    frames = zip(rank.frames, rank.variables, strict=True)
    return [variables for frame, variables in frames if frameworks.role(frame) in CALLS]


def is_in_a_foreign_group(rank: RankState) -> bool:
    """Its call is in one that was made by hand, whose other members need not be ranks."""
    if any(group.is_foreign and group.has_an_open_call for group in rank.rank.process_groups):
        return True
    # Without a frame of torch's, it may be `group.broadcast(...).wait()`.
    held = arguments_of(rank) or (rank.variables[:1] if rank.state in ("collective", "engine") else [])
    return any(value.holds_a_foreign_group for variables in held for value in variables.values())


def in_a_transfer(rank: RankState) -> bool:
    """On a GPU the wait is for the device, inside the call that started it."""
    return rank.waits and (rank.operation in TRANSFERS or Role.POINT_TO_POINT in rank.roles)


def op_of(rank: RankState) -> Op:
    rank.op = rank.op or _on_the_stack(rank)
    return rank.op


def _on_the_stack(rank: RankState) -> Op:
    op = Op(rank.operation, is_transfer=in_a_transfer(rank))
    if rank.state != "collective" or not rank.frames:
        return op
    innermost = frameworks.innermost(rank.frames)
    op = replace(
        op,
        operation=rank.operation or _direction(rank),
        is_functional=innermost.short_file.endswith(FUNCTIONAL_COLLECTIVES),
        may_be_a_transfer=rank.operation is None and frameworks.is_user_code(innermost),
    )
    inside = arguments_of(rank)
    return _with_arguments(op, inside) if inside and inside[0] else op


def _with_arguments(op: Op, inside: list[Variables]) -> Op:
    given, name = inside[0], op.operation or ""
    group = next((found for variables in inside if (found := variables.get("group")) and found.members), None)
    members = tuple(group.members) if group and group.members else None
    data = next((given[each] for each in _DATA if each in given and name in OF_ONE_SIZE), None)
    # The world's group is not kept among the variables, and neither is one that could not be read.
    of_the_world = "async_op" in given or "tag" in given
    return replace(
        op,
        group=(group.group or str(group.members)) if group else WORLD if of_the_world else None,
        members=members,
        elements=math.prod(data.shape) if data and data.shape is not None else None,
        dtype=data.dtype if data else None,
        root=integer(given.get(_ROOT.get(name, ""))),
        peer=_peer(_PEER[name], inside, members) if name in _PEER else None,
        tag=integer(given.get("tag")),
    )


def _peer(argument: str, inside: list[Variables], members: tuple[int, ...] | None) -> int | None:
    """As a rank of the job."""
    for variables in inside:
        if (number := integer(variables.get(argument))) is not None:
            return number
        if (index := integer(variables.get(f"group_{argument}"))) is not None:
            return index if members is None else members[index] if 0 <= index < len(members) else None
    return None


def _direction(rank: RankState) -> str | None:
    """Of the requests that a schedule waits for. None where it has started both at once."""
    if frameworks.role(rank.frames[0]) is not Role.POINT_TO_POINT:
        return None
    ways = (rank.variables[0][name].transfer for name in AWAITED_REQUESTS if name in rank.variables[0])
    return next((way for way in ways if way in TRANSFERS), None)
