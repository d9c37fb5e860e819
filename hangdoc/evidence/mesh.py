"""A rank's place among the job's process groups."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable

from msgspec import Struct

from hangdoc.evidence.outside import Call

UNNAMED_AXIS = re.compile(r"dim\d+")
_WHOLE_JOB = "all"


class Membership(Struct, frozen=True, array_like=True):
    """A set of ranks. All its members name it by the same key, so that none has to list the others."""

    key: str
    size: int

    @classmethod
    def of(cls, members: Collection[int]) -> Membership:
        return cls(hashlib.blake2b(repr(sorted(members)).encode(), digest_size=6).hexdigest(), len(members))

    @classmethod
    def of_the_job(cls, size: int) -> Membership:
        return cls(_WHOLE_JOB, size)

    @property
    def is_the_job(self) -> bool:
        return self.key == _WHOLE_JOB


class ProcessGroup(Struct, omit_defaults=True):
    """One backend of a group, as one of its members has it. None is "not known"."""

    name: str | None
    team: Membership
    backend: str
    timeout_seconds: float | None = None
    issued: int | None = None  # sequence numbers of the last calls
    completed: int | None = None
    operation: str | None = None  # the last one issued, as c10d spells it
    elements: tuple[int, int] | None = None  # of that one, in and out
    started: int | None = None  # the last that the device got to. NCCL tracks that only if asked to.
    completed_operation: str | None = None
    # From the Flight Recorder, which may be off.
    pending: list[Call] = []  # the oldest that have not ended
    ended: list[Call] = []  # the last few collectives before those
    collectives: int | None = None  # how many were issued. Transfers put their own numbers into the status.

    @property
    def key(self) -> str:
        return f"{self.backend}:{self.name or self.team.key}"

    @property
    def is_foreign(self) -> bool:
        """new_group() names its groups by a count or a hash, and no other name is kept."""
        return self.name is None

    @property
    def has_an_open_call(self) -> bool:
        """By the names too, since a transfer's number may be lower than that of the collective before it."""
        differ = self.completed_operation not in (None, self.operation) and self.backend != "gloo"
        return (self.issued or 0) > (self.completed or 0) or (differ and self.issued is not None)


class Axis(Struct, frozen=True, omit_defaults=True):
    name: str
    index: int
    team: Membership  # the ranks that differ from this one along this axis alone
    of_stages: bool = False  # the pipeline's


class Mesh(Struct, omit_defaults=True):
    axes: list[Axis] = []  # those longer than 1. None are known of a job that makes its groups by hand.
    teams: list[Membership] = []  # of its process groups that are neither the whole job nor itself alone
    sharers: Membership | None = None  # those with which DDP, FSDP or ZeRO keeps its model


def shared_place(meshes: Iterable[Mesh | None]) -> dict[str, int]:
    """The coordinates that all of these have."""
    shared: dict[str, int] | None = None
    for mesh in meshes:
        own = {axis.name: axis.index for axis in mesh.axes} if mesh else {}
        shared = own if shared is None else {name: at for name, at in shared.items() if own.get(name) == at}
        if not shared:
            break
    return shared or {}


def with_place(names: str, meshes: Iterable[Mesh | None]) -> str:
    """ "rank 3 (pp 1, dp 1)", "ranks 2-3 (pp 1)"."""
    place = ", ".join(f"{name} {index}" for name, index in shared_place(meshes).items())
    return f"{names} ({place})" if place else names
