"""Whether the job is hung, apart from why. Each source says what it has seen, and the strongest ground decides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from hangdoc.diagnose.model.result import Verdict


class Ground(IntEnum):
    """The strongest first."""

    NOT_OF_NOW = auto()  # the job is suspended, or has moved since a part of the evidence was taken
    DIVERGENCE = auto()  # in the state of a model that the ranks share
    DEADLOCK = auto()  # among ops, or on a rank that is gone
    TIMEOUT = auto()
    CRASH = auto()
    AWAITED_WORK = auto()
    STALL = auto()
    COUNTS_GROW = auto()
    UNCLEAR_WAIT = auto()
    AWAITED = auto()  # by the others, and it may yet come
    END = auto()
    MOTION = auto()
    UNSEEN = auto()  # those in sight wait
    REST = auto()


PROOFS = (Ground.DIVERGENCE, Ground.DEADLOCK)
_VERDICTS: dict[Ground, Verdict] = {
    **dict.fromkeys((*PROOFS, Ground.TIMEOUT, Ground.STALL), "hung"),
    **dict.fromkeys((Ground.AWAITED_WORK, Ground.AWAITED, Ground.UNSEEN), "waiting"),
    **dict.fromkeys((Ground.COUNTS_GROW, Ground.MOTION), "progressing"),
    Ground.CRASH: "failed",
    Ground.END: "finished",
}


@dataclass(frozen=True)
class Claim:
    ground: Ground
    reason: str

    @property
    def verdict(self) -> Verdict:
        return _VERDICTS.get(self.ground, "inconclusive")


@dataclass(frozen=True)
class Doubt:
    """Against calling a job hung. One with a reason says who may yet end the wait."""

    reason: str | None = None


def decide(claims: Iterable[Claim], doubts: Callable[[Ground], Iterable[Doubt]] = lambda _: ()) -> Claim:
    """Among claims on one ground the first counts. Doubts are asked for only where they matter, since they cost."""
    standing: list[Claim] = []
    for claim in sorted(claims, key=lambda claim: claim.ground):
        doubt = next(iter(doubts(claim.ground)), None) if claim.verdict == "hung" else None
        if doubt is None:
            return min([*standing, claim], key=lambda claim: claim.ground)
        standing[:0] = [Claim(Ground.AWAITED, doubt.reason)] if doubt.reason else []
    return standing[0] if standing else Claim(Ground.REST, "Nothing shows whether the job moves.")
