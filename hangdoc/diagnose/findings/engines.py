"""Where the cause is in a trainer, the engine that waits for its weights is a link of the chain too."""

from __future__ import annotations

from hangdoc.diagnose.facts import engines
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named
from hangdoc.diagnose.facts.local.wait_chain import wait_chains
from hangdoc.diagnose.model.engines import Stance
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Link


def awaited_senders(case: Case) -> list[RankState]:
    """The ranks in a sync that have not come to their send, while an engine has come to its receive."""
    apart = (rank for rank in case.readable if rank.state != "engine" and not engines.is_in_a_foreign_call(rank))
    return [rank for rank in apart if Stance.AWAITS_WEIGHTS in engines.receivers(case.snapshot, rank)]


def add_the_waiting_engine(case: Case, finding: Finding) -> None:
    senders = awaited_senders(case)
    if finding.chain and senders and not any(chain.to_an_engine for chain in wait_chains(case)):
        finding.chain.insert(0, Link("the engine", f"waits for weights from {named(senders)}"))
