"""One rank's way through the model in its current pass, as far as ZeRO-3's state shows it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.tree import ROOT
from hangdoc.evidence.zero3 import Zero3State

# "outside": not in this model at all. Its state is then that of the pass which it ran last.
Stage = Literal["forward", "backward", "finished", "outside"]


def forward_length(order: list[int]) -> int:
    """Backward starts where the model is entered a second time."""
    return order.index(ROOT, 1) if ROOT in order[1:] else len(order)


@dataclass
class Path:
    state: Zero3State
    stage: Stage
    ranks: list[RankState] = field(default_factory=list)  # all that are in just this place

    @property
    def ids(self) -> list[str]:
        return [rank.id for rank in self.ranks]

    @property
    def length(self) -> int:
        return self.state.entered + (self.state.entering is not None)

    @cached_property
    def sequence(self) -> list[int] | None:
        """The modules entered so far. A rank that has left the recorded order keeps only their number."""
        return None if self.state.trace == "invalid" else self.state.order[: self.length]

    def forward_runs(self, module: int) -> int:
        """With an unknown offset that is the same on all ranks. Holds only while the rank is in forward."""
        return self.state.pending[module] + (module == self.state.entering)


def stage_of(rank: RankState, state: Zero3State) -> Stage:
    # With one engine, a plain `loss.backward()` is that engine's although the engine is not on the stack.
    ours = state.running or (len(rank.rank.zero3) == 1 and rank.phase == "backward")
    if not ours or Role.ZERO3_NEW_PASS in rank.roles:
        return "outside"
    if rank.phase == "backward":
        # On a GPU, an epilogue that runs inside autograd may be followed by more modules before anything blocks.
        may_go_on = Role.AUTOGRAD in rank.roles and rank.rank.uses_cuda
        return "finished" if Role.GRADIENT_EPILOGUE in rank.roles and not may_go_on else "backward"
    return "finished" if rank.phase == "step" else "forward"


def passes_ahead(one: Path, other: Path) -> int | None:
    """By how many passes the state of `one` is later than that of `other`. None where that cannot be told."""
    if one.state.micro_steps is None or other.state.micro_steps is None:
        return None
    steps = one.state.micro_steps - other.state.micro_steps
    # Evaluation, and a step with several forward passes, move no step counter. The model's own counter moves.
    returned = one.state.pending[ROOT] - other.state.pending[ROOT]
    if other.stage == "outside" and one.stage != "outside":
        reverse = passes_ahead(other, one)
        return None if reverse is None else -reverse
    if one.stage == other.stage == "outside":
        return 0 if steps == returned == 0 else None
    if one.stage == "outside":
        if steps != 0:
            return steps - 1
        if other.stage != "forward" or returned > 0:
            return 0
        # Either after this pass's backward, or not yet in this pass. Only a rank about to start one shows which.
        return -1 if Role.ZERO3_NEW_PASS in one.ranks[0].roles else None
    if steps == 0 and one.stage == other.stage == "forward" and returned:
        return None
    return steps


def has_finished(path: Path, other: Path) -> bool:
    """Whether `path` will enter no more modules in the pass that it shares with `other`."""
    stepped = (path.state.micro_steps or 0) > (other.state.micro_steps or 0)
    return path.stage == "finished" or (path.stage == "outside" and stepped)
