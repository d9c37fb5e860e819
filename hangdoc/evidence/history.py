"""What a rank did before it came to rest, as its agent recorded it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hangdoc.evidence.values import Value

Sharding = Literal["zero3", "fsdp", "fsdp2"]
# The collectives whose size must be the same on every rank.
OF_ONE_SIZE = frozenset({"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"})


class Route(Struct):
    """The modules that one forward pass entered, in order."""

    modules: list[int]  # indexes in its Model
    sites: list[int | None]  # where each was called: indexes in Snapshot.sites


class Pass(Struct, omit_defaults=True):
    kind: Sharding
    model: str  # key in Snapshot.models
    number: int  # of this model's forward passes, from 1
    route: str  # key in Snapshot.routes
    ended: bool = False  # its route is whole
    step: int | None = None  # DeepSpeed's count of finished steps
    batch: Value | None = None  # the model's arguments, by name


class IssuedOp(Struct, array_like=True):
    """A collective that was called from Python."""

    group: str
    number: int  # of the calls on that group, from 1
    operation: str
    elements: int | None
    site: int | None


class History(Struct, omit_defaults=True):
    passes: list[Pass] = []  # the latest last
    calls: list[IssuedOp] = []
