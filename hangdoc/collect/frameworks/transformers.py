"""transformers' Trainer, and TRL's."""

from __future__ import annotations

from hangdoc.collect.frameworks.trainers import MAX_OWNERS, TrainerReading, add_flags
from hangdoc.collect.memory import layout
from hangdoc.collect.memory.heap import Heap
from hangdoc.evidence.trainer import Trainer

_MAX_WRAPPERS = 4
_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_EVERY = {"should_save": "save_steps", "should_evaluate": "eval_steps", "should_log": "logging_steps"}
_FUNCTIONS = ("compute_metrics", "compute_loss_func", "preprocess_logits_for_metrics", "rollout_func")


def read_trainer(heap: Heap, address: int) -> TrainerReading:
    fields = heap.attributes(address)
    state = heap.attributes(fields["state"])
    steps = heap.integer(state["global_step"])
    trainer = Trainer("transformers", steps, due=_due(heap, state, steps))
    add_flags(heap, trainer, fields["control"], _FLAGS)
    owners = [address, *heap.sequence(heap.follow(address, "callback_handler.callbacks"), MAX_OWNERS)]
    rewards = heap.sequence(fields["reward_funcs"], MAX_OWNERS) if "reward_funcs" in fields else ()
    functions: list[int] = []
    for each in (*rewards, *(fields[name] for name in _FUNCTIONS if name in fields)):
        each = _unwrapped(heap, each)
        (functions if heap.is_a(each, "function") else owners).append(each)
    given = {name: fields[name] for name in ("args", "state", "control")}
    return TrainerReading(trainer, owners, functions, given)


def _due(heap: Heap, state: dict[str, int], steps: int) -> list[str]:
    """As DefaultFlowCallback may: every so many steps, and at the end of an epoch or of all."""
    if 0 < heap.count(state, "max_steps") <= steps:
        return list(_FLAGS)
    ends_an_epoch = heap.is_a(state["epoch"], "float") and heap.floating(state["epoch"]).is_integer()
    every = {flag: heap.count(state, name) for flag, name in _EVERY.items()}
    return [flag for flag, count in every.items() if ends_an_epoch or (count and not steps % count)]


def _unwrapped(heap: Heap, address: int) -> int:
    """The function of a functools.partial, and the object of a bound method."""
    for _ in range(_MAX_WRAPPERS):
        if heap.is_a(address, "partial"):
            address = heap.word(address + layout.OBJECT_BODY)
        elif heap.is_a(address, "method"):
            address = heap.word(address + layout.METHOD_SELF)
    return address
