"""What a job is to be, before it is written: a fault and the distractors add to it, and the skeleton reads it."""

import random
import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from benchmarks.planted.frameworks import FRAMEWORKS, Framework

Slot = Literal[
    "helpers",  # top-level definitions
    "model_init",
    "model_forward",  # may change $hidden
    "getitem",  # has $row
    "before_init",
    "setup",  # the process group exists, and the model does not
    "after_wrap",  # only where the job has its own loop, as is step_last
    "step_start",
    "after_loss",
    "after_backward",
    "step_end",
    "step_last",  # nothing follows it in the loop
    "cleanup",  # the `except` or `finally` of a `try` around the training
]
Intrusion = Literal["stop", "trace", "kill"]


@dataclass
class Stage:
    """What the runner sets up around a job, and how it knows that the fault has struck."""

    env: dict[str, str] = field(default_factory=dict)
    fifos: list[str] = field(default_factory=list)
    held_locks: list[str] = field(default_factory=list)
    silent_server: bool = False
    intrusion: Intrusion | None = None  # done to the suspects from outside, once they reach the step
    rests_in: str | None = None  # a function on a stack of each suspect or of a child of it
    busy: bool = False  # the suspects go on using CPU
    at_exit: bool = False  # the training ends, and so do the other ranks


@dataclass
class Plan:
    rng: random.Random
    framework: Framework
    world: int
    suspects: list[int]
    step: int | None  # counted from 0; None outside the loop
    batches: int  # in a shard
    batch_size: int
    width: int
    epochs: int
    workers: int = 0
    short_shards: bool = False  # the suspects' data ends at the step
    equal_layers: bool = False  # gloo crashes where collectives differ in size, and hangs where they differ in kind
    frees_weights: bool = False  # at once, as ZeRO-3 does with a model too large to keep for backward
    model: str = "$Net()"
    loss: str | None = None
    forward_argument: tuple[str, str] | None = None  # the parameter, and what the caller passes
    columns: dict[str, tuple[object, object]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    stage: Stage = field(default_factory=Stage)
    _code: dict[Slot, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, slot: Slot, code: str) -> None:
        """`#!` ends each line that a finding may rightly point to. See names.py for `$`."""
        self._code[slot].append(textwrap.dedent(code).strip("\n").rstrip())

    def code(self, slot: Slot) -> str:
        return ("\n\n\n" if slot == "helpers" else "\n").join(self._code[slot])

    def column(self, name: str, usual: object, odd: object) -> None:
        """Gives every sample a value: `odd` in the suspects' batch at the step, and `usual` elsewhere."""
        self.columns[name] = (usual, odd)

    def due(self) -> str:
        """A periodic condition that first holds at the step, on every rank."""
        assert self.step is not None
        return f"$nth % {self.step + 1} == 0"

    def on_one_rank(self) -> str:
        """Makes the rank that does the chores the suspect, and gives the condition that selects it."""
        if self.rng.random() < 0.25:
            self.suspects = [self.world - 1]
            return "$rank == $world - 1"
        self.suspects = [0]
        return self.rng.choice(["$rank == 0", "$rank == 0", "not $rank", "dist.get_rank() == 0"])

    def on_every_rank(self) -> None:
        self.suspects = list(range(self.world))


@dataclass(frozen=True)
class Fault:
    kind: str  # the id of the finding that it calls for
    plant: Callable[[Plan], None]
    frameworks: tuple[Framework, ...] = FRAMEWORKS
    worlds: tuple[int, ...] = (2, 3, 4)
    minority: bool = False  # only their number tells the suspects from the others
    first_step: int = 0

    @property
    def variant(self) -> str:
        return self.plant.__name__.replace("_", "-")
