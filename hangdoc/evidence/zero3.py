"""A model's module tree, and one rank's place in it as DeepSpeed's ZeRO-3 coordinator records it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

# In Model.methods, the `forward` that a class's own one overrides.
INHERITED_FORWARD = "super().forward"


class Module(Struct, frozen=True, omit_defaults=True):
    path: str
    type: str
    parent: int | None = None  # modules are named by their index in Model.modules; 0 is the root
    weights: int = 0  # elements of its own parameters
    leaf: bool = False  # ZeRO-3 gathers it whole and does not track what is inside
    frozen: bool = False  # it has weights of its own, and DeepSpeed's optimizer is seen to have none of them
    parameters: tuple[str, ...] = ()  # the names of its own, if it has modules beneath it too


class Method(Struct, frozen=True):
    file: str
    line: int


class Model(Struct, omit_defaults=True):
    modules: list[Module]  # each before its children
    methods: dict[str, dict[str, Method]] = {}  # by Module.type: `forward`, and the methods that it uses
    bytes_per_weight: int | None = None  # of its largest parameter


class Zero3State(Struct, omit_defaults=True):
    model: str  # key in Snapshot.models
    # "complete": the rank follows the recorded order. "record": it is writing one. "invalid": it has left it.
    trace: Literal["record", "complete", "invalid"]
    order: list[int] = []  # modules as entered in a pass, forward and then backward
    entered: int = 0  # modules entered in this pass, not counting the one being entered
    entering: int | None = None
    running: bool = False  # whether this model or its engine is on the rank's stack
    steps: int | None = None
    micro_steps: int | None = None
    # Per module: outputs that forward has made and backward has not yet consumed, since the job began.
    pending: list[int] = []
    gradients: list[int] = []  # modules whose gradients wait in the bucket to be reduced
