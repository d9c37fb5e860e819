"""One rank's copy or share of a model under DDP, FSDP, ZeRO-1 or ZeRO-2. Modules are indexes in its Model."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

ReplicaKind = Literal["ddp", "fsdp", "fsdp2", "zero1", "zero2"]


class Replica(Struct, omit_defaults=True):
    kind: ReplicaKind
    model: str  # key in Snapshot.models
    ran: list[int] = []  # FSDP's units whose forward has ended since the last backward pass, in that order
    units: list[int] = []  # all that have weights of their own
    ever_ran: list[int] = []  # those of FSDP's first pass, or that FSDP2 has gathered in any
    in_unit: int | None = None  # the one whose hook is on the stack
    gradients: list[int] = []  # modules with a weight that has a gradient
    finds_unused: bool = False  # DDP's find_unused_parameters
