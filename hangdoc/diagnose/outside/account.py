"""What one way in makes of the job."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from hangdoc.diagnose.describe import conjugate, sentence
from hangdoc.diagnose.result import Finding, Verdict
from hangdoc.evidence.ranges import name_ranks

UNKNOWN, MISMATCH = "unknown", "collective-mismatch"
SAME_ORDER = "Every rank of a group must make the same collective calls, in the same order."


@dataclass
class Account:
    verdict: Verdict
    reason: str
    finding: Finding | None = None


@dataclass
class Lag:
    """In one group."""

    behind: list[str]
    ahead: list[str]
    call: str  # the first that those behind have not made
    evidence: str


def in_order(ids: Iterable[str]) -> list[str]:
    return sorted(set(ids), key=lambda id: (len(id), id))


def lagging(lags: list[Lag]) -> Account:
    """A rank may be behind in one group only because it waits in another. Those that wait nowhere are the cause."""
    behind, ahead = {id for lag in lags for id in lag.behind}, {id for lag in lags for id in lag.ahead}
    evidence = [lag.evidence for lag in lags[:4]]
    if not (last := in_order(behind - ahead)):
        summary = f"{sentence(name_ranks(in_order(behind)))} are each ahead in one group and behind in another."
        finding = Finding(MISMATCH, "low", summary, SAME_ORDER, in_order(behind), evidence=evidence)
        return Account("inconclusive", "The ranks seem to wait for each other in different groups.", finding)
    first = next(lag for lag in lags if set(lag.behind) & set(last))
    named = [id for id in last if id in first.behind]
    summary = (
        f"{sentence(name_ranks(named))} {conjugate(named, 'has', 'have')} not reached {first.call}, "
        f"which {name_ranks(first.ahead)} {conjugate(first.ahead, 'has', 'have')} called."
    )
    explanation = "A rank that is behind may be slow, stuck, or on another path. Only its stack would say which."
    finding = Finding(UNKNOWN, "medium", summary, explanation, last, evidence=evidence)
    return Account("waiting", f"The other ranks wait for {name_ranks(last)}, which may yet come.", finding)
