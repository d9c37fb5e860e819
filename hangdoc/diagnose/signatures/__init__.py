"""One module per signature id."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Finding, Hint
from hangdoc.diagnose.model.traits import Traits
from hangdoc.diagnose.signatures import (
    blocking_io,
    busy_rank,
    collective_mismatch,
    compile_stall,
    dataloader_stall,
    debugger_prompt,
    device_fault,
    engine_stall,
    fsdp_divergent_module,
    p2p_deadlock,
    rank_conditional_collective,
    rank_died,
    rank_stopped,
    rendezvous_incomplete,
    stale_lock,
    straggler,
    stuck_kernel,
    teardown_hang,
    thread_deadlock,
    transport_stall,
    uneven_steps,
    unknown,
    unused_parameters,
    zero3_divergent_module,
    zero3_unsynced_generate,
)


class Explainer(Protocol):
    ID: str
    TRAITS: Traits

    def suggest(self, case: Case, root: Root) -> Iterable[Hint]:
        """Accounts of a root from logs and pastes, which lack what a check needs."""


class Signature(Explainer, Protocol):
    def check(self, case: Case) -> Finding | None: ...


# Their order plays no part. `unknown` is not here: it speaks only when none of these does.
SIGNATURES: tuple[Signature, ...] = (
    blocking_io,
    busy_rank,
    collective_mismatch,
    compile_stall,
    dataloader_stall,
    debugger_prompt,
    device_fault,
    engine_stall,
    fsdp_divergent_module,
    p2p_deadlock,
    rank_conditional_collective,
    rank_died,
    rank_stopped,
    rendezvous_incomplete,
    stale_lock,
    straggler,
    stuck_kernel,
    teardown_hang,
    thread_deadlock,
    transport_stall,
    uneven_steps,
    unused_parameters,
    zero3_divergent_module,
    zero3_unsynced_generate,
)
FOR_FILES: tuple[Explainer, ...] = (*SIGNATURES, unknown)


def failure(signature: Explainer, error: Exception) -> str:
    """One signature's fault must not cost the user the rest."""
    return f"The check for {signature.ID} failed ({type(error).__name__}). That is a fault in hangdoc."
