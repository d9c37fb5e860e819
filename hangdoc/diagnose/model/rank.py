"""One rank: where it is in the step, what it waits for, and whether it moved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from hangdoc.diagnose.model.ops import Op, Record
from hangdoc.diagnose.model.roles import Role
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Thread
from hangdoc.evidence.values import Value

Work = Literal["cpu", "gpu", "child", "files", "receiving", "sending", "server"]
State = Literal[
    "collective", "device", "rendezvous", "running", "sleeping", "blocked", "prompt", "stopped", "unknown",
    "idle",  # a Ray worker without a call, or an engine's without a request
    "engine",  # in a weight sync or a generation, for an engine or another process that is no rank
    "weights",  # an engine's worker, for a trainer
    "ray",  # in ray.get() or the like
]  # fmt: skip
Variables = dict[str, Value]


@dataclass
class RankState:
    rank: Rank
    frames: list[Frame] = field(default_factory=list)  # of the working thread, innermost first
    variables: list[Variables] = field(default_factory=list)  # one for each frame
    roles: set[Role | None] = field(default_factory=set)
    user_frames: list[tuple[Frame, Variables]] = field(default_factory=list)
    native: list[str] = field(default_factory=list)
    awaits: str | None = None
    batch: Value | None = None  # the model's arguments, of a rank as it was in an earlier pass
    thread: str | None = None
    state: State = "unknown"
    operation: str | None = None
    still_seconds: float = 0.0  # in one place
    still_samples: int = 0
    quiet_seconds: float = 0.0  # in one place and without work: no progress of any kind
    quiet_samples: int = 0
    quiet_since: float = 0.0  # the time of the first of those samples
    moved: bool = False  # at any time in the samples
    work: Work | None = None
    polls: bool = False  # in a loop that does nothing else
    asleep: bool = False  # every sample in this place but the first finds it off the CPU

    op: Op | None = None  # kept by op_of()
    record: Record = field(default_factory=Record)
    behind_its_device: bool = False  # the other ranks wait for it while it waits for kernels of its own
    ran_on_to: RankState | None = None  # of a rank as it was when it made the call that holds it up

    @property
    def id(self) -> str:
        return self.rank.id

    @property
    def last(self) -> Sample | None:
        return self.rank.samples[-1] if self.rank.samples else None

    @property
    def threads(self) -> list[Thread]:
        return self.last.threads if self.last else []

    @property
    def own_frame(self) -> Frame | None:
        return self.user_frames[0][0] if self.user_frames else None

    @property
    def busy(self) -> bool:
        return self.work is not None

    @property
    def readable(self) -> bool:
        return bool(self.frames)

    @property
    def waits(self) -> bool:
        """For other ranks, as far as can be told: a wait on the device may be for its own kernels."""
        return self.state in ("collective", "device", "rendezvous") and not self.behind_its_device

    @property
    def runs_ahead(self) -> bool:
        """Its stack need not show the op that it waits for: that call may have returned long ago."""
        is_at_it = self.ran_on_to is not None or (self.record.is_whole and not self.record.on_device)
        return self.rank.uses_cuda and not is_at_it

    @property
    def phase(self) -> Literal["forward", "backward", "step"] | None:
        if self.roles & {Role.AUTOGRAD, Role.ENGINE_BACKWARD}:
            return "backward"
        if Role.OPTIMIZER_STEP in self.roles:
            return "step"
        return "forward" if Role.MODULE_CALL in self.roles else None
