"""One module per signature id."""

from __future__ import annotations

from typing import Protocol

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.result import Finding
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

    def check(self, case: Case) -> Finding | None: ...


# Narrower ones before wider. Several of these can hold at once, on different ranks.
OUTSIDE_THE_COLLECTIVES: tuple[Signature, ...] = (
    device_fault,
    rank_died,
    rank_stopped,
    debugger_prompt,
    stale_lock,
    teardown_hang,
    thread_deadlock,
    dataloader_stall,
    compile_stall,
    blocking_io,
    busy_rank,
    rendezvous_incomplete,
    transport_stall.CUT_LINK,
)
# These are accounts of one hang, so only the first that fits speaks, and only if no cause lies outside.
IN_THE_COLLECTIVES: tuple[Signature, ...] = (
    rank_conditional_collective,
    uneven_steps,
    zero3_unsynced_generate,
    zero3_divergent_module,
    fsdp_divergent_module,
    unused_parameters,
    p2p_deadlock,
    collective_mismatch,
    transport_stall,
)
# These can speak of a job that has ended.
FROM_HISTORIES: tuple[Signature, ...] = (zero3_divergent_module, fsdp_divergent_module, collective_mismatch)
# `unknown` is not here: it speaks only when none of these does.
SIGNATURES = (*OUTSIDE_THE_COLLECTIVES, *IN_THE_COLLECTIVES)
