"""One module per signature id."""

from __future__ import annotations

from typing import Protocol

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Finding
from hangdoc.diagnose.model.traits import Traits
from hangdoc.diagnose.signatures import (
    blocking_io,
    busy_rank,
    collective_mismatch,
    compile_stall,
    dataloader_stall,
    debugger_prompt,
    device_fault,
    fsdp_divergent_module,
    p2p_deadlock,
    rank_conditional_collective,
    rank_died,
    rank_stopped,
    rendezvous_incomplete,
    stale_lock,
    stuck_kernel,
    teardown_hang,
    thread_deadlock,
    transport_stall,
    uneven_steps,
    unused_parameters,
    zero3_divergent_module,
    zero3_unsynced_generate,
)


class Signature(Protocol):
    ID: str
    TRAITS: Traits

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
    fsdp_divergent_module,
    p2p_deadlock,
    rank_conditional_collective,
    rank_died,
    rank_stopped,
    rendezvous_incomplete,
    stale_lock,
    stuck_kernel,
    teardown_hang,
    thread_deadlock,
    transport_stall,
    uneven_steps,
    unused_parameters,
    zero3_divergent_module,
    zero3_unsynced_generate,
)
