"""Lightning's Trainer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from hangdoc.collect.frameworks.trainers import MAX_OWNERS, TrainerReading, add_flags, is_set
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.trainer import Trainer

_MAX_METRICS = 1024
_HOOK = re.compile(r"on_[a-z_]+|[a-z]+_step")


def read_trainer(heap: Heap, address: int) -> TrainerReading:
    loop = heap.follow(address, "fit_loop.epoch_loop")
    counts = ("automatic_optimization.optim_progress.optimizer.step", "manual_optimization.optim_step_progress")
    steps = max(heap.integer(heap.follow(loop, f"{each}.total.completed")) for each in counts)
    epochs = heap.integer(heap.follow(address, "fit_loop.epoch_progress.current.completed"))
    module = heap.follow(address, "_accelerator_connector.strategy._lightning_module")
    trainer = Trainer("lightning", steps, epochs)
    add_flags(heap, trainer, address, ("should_stop",))
    with suppress(BadRead, KeyError):
        trainer.averaged = [*_averaged(heap, loop), *_averaged(heap, heap.follow(loop, "val_loop"))]
    callbacks = heap.sequence(heap.follow(address, "callbacks"), MAX_OWNERS)
    return TrainerReading(trainer, [module, *callbacks], [], {"trainer": address, "pl_module": module})


def _averaged(heap: Heap, loop: int) -> Iterator[str]:
    """Not the metrics' own names, which are the job's text."""
    for _, metric in heap.pairs(heap.follow(loop, "_results"))[:_MAX_METRICS]:
        meta = heap.attributes(heap.follow(metric, "meta"))
        sync, hook = heap.attributes(meta["_sync"]), heap.text(meta["fx"])
        if is_set(heap, sync["_should"]) and not is_set(heap, sync["rank_zero_only"]) and _HOOK.fullmatch(hook):
            yield hook
