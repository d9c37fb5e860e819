"""What the pipeline needs to know of a signature, beside its check."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Literal


class Tier(IntEnum):
    """Each can explain those after it: an error a missing step, a step a module, a module a call."""

    DEVICE = auto()
    ERROR = auto()
    STOP = auto()
    PROMPT = auto()
    EXIT = auto()
    LOCAL_WAIT = auto()
    KERNEL = auto()
    ENGINE = auto()
    WORK = auto()
    START = auto()
    LINK = auto()
    BRANCH = auto()  # on the rank
    STEP = auto()
    TOKEN = auto()
    MODULE = auto()
    CALL = auto()
    TRANSPORT = auto()

    @property
    def is_a_divergence(self) -> bool:
        """A job has one of these, while several ranks can each be held up by something of their own."""
        return self >= Tier.BRANCH


@dataclass(frozen=True)
class Traits:
    tier: Tier
    is_default: bool = False  # it gives way to any other of its kind
    # Whom it compares a rank with, in a job of stages or groups.
    peers: Literal["job", "stage", "model"] = "job"
    reads_calls: bool = False  # it sees each rank at the op that holds it up, wherever the rank has run on to
    reads_histories: bool = False  # so it can speak of a job that has ended
    of_a_job_that_moves: bool = False  # and of no other
    recurs: bool = False  # on any host, although the ranks do not diverge

    @property
    def is_of_the_code(self) -> bool:
        return self.recurs or Tier.BRANCH <= self.tier < Tier.TRANSPORT
