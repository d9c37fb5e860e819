"""Lightning's and transformers' Trainer, TRL's too, read from a rank's memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect.frameworks.instances import find_instances
from hangdoc.collect.memory import layout
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.evidence.trainer import Trainer

_MAX_OWNERS = 32
_MAX_WRAPPERS = 4
_MAX_METRICS = 1024
_HOOK = re.compile(r"on_[a-z_]+|[a-z]+_step")
_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_EVERY = {"should_save": "save_steps", "should_evaluate": "eval_steps", "should_log": "logging_steps"}
_FUNCTIONS = ("compute_metrics", "compute_loss_func", "preprocess_logits_for_metrics", "rollout_func")
_FRAMEWORKS = frozenset({"torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "trl"})
_PARTIAL_FUNCTION, _METHOD_SELF = layout.OBJECT_BODY, layout.OBJECT_BODY + 8


@dataclass
class TrainerReading:
    """With the addresses of what it calls and passes."""

    trainer: Trainer
    owners: list[int]
    functions: list[int]
    given: dict[str, int]


def read_trainer(heap: Heap, variables: Iterable[int]) -> TrainerReading | None:
    """`variables` are those of all frames, innermost first. Other classes are called Trainer too."""
    for address in find_instances(heap, variables, frozenset({"Trainer"})):
        for read in (_lightning, _transformers):
            with suppress(BadRead, KeyError):
                return read(heap, address)
    return None


def _at(heap: Heap, address: int, path: str) -> int:
    for name in path.split("."):
        address = heap.attributes(address)[name]
    return address


def _is_set(heap: Heap, address: int) -> bool:
    if heap.is_a(address, "generic"):  # numpy's
        return heap.type_of(address).name in ("bool", "bool_") and bool(heap.read(address + layout.OBJECT_BODY, 1)[0])
    return heap.is_a(address, "int") and bool(heap.integer(address))


def _add_flags(heap: Heap, trainer: Trainer, holder: int, names: tuple[str, ...]) -> None:
    fields = heap.attributes(holder)
    trainer.flags = [name for name in names if name in fields and _is_set(heap, fields[name])]
    trainer.unread = [name for name in names if name in fields and heap.is_a(fields[name], "Tensor")]


def _lightning(heap: Heap, address: int) -> TrainerReading:
    loop = _at(heap, address, "fit_loop.epoch_loop")
    counts = ("automatic_optimization.optim_progress.optimizer.step", "manual_optimization.optim_step_progress")
    steps = max(heap.integer(_at(heap, loop, f"{each}.total.completed")) for each in counts)
    epochs = heap.integer(_at(heap, address, "fit_loop.epoch_progress.current.completed"))
    module = _at(heap, address, "_accelerator_connector.strategy._lightning_module")
    trainer = Trainer("lightning", steps, epochs)
    _add_flags(heap, trainer, address, ("should_stop",))
    with suppress(BadRead, KeyError):
        trainer.averaged = [*_averaged(heap, loop), *_averaged(heap, _at(heap, loop, "val_loop"))]
    callbacks = heap.sequence(_at(heap, address, "callbacks"), _MAX_OWNERS)
    return TrainerReading(trainer, [module, *callbacks], [], {"trainer": address, "pl_module": module})


def _averaged(heap: Heap, loop: int) -> Iterator[str]:
    """Not the metrics' own names, which are the job's text."""
    for _, metric in heap.pairs(_at(heap, loop, "_results"))[:_MAX_METRICS]:
        meta = heap.attributes(_at(heap, metric, "meta"))
        sync, hook = heap.attributes(meta["_sync"]), heap.text(meta["fx"])
        if _is_set(heap, sync["_should"]) and not _is_set(heap, sync["rank_zero_only"]) and _HOOK.fullmatch(hook):
            yield hook


def _transformers(heap: Heap, address: int) -> TrainerReading:
    fields = heap.attributes(address)
    state = heap.attributes(fields["state"])
    steps = heap.integer(state["global_step"])
    trainer = Trainer("transformers", steps, due=_due(heap, state, steps))
    _add_flags(heap, trainer, fields["control"], _FLAGS)
    owners = [address, *heap.sequence(_at(heap, address, "callback_handler.callbacks"), _MAX_OWNERS)]
    rewards = heap.sequence(fields["reward_funcs"], _MAX_OWNERS) if "reward_funcs" in fields else ()
    functions: list[int] = []
    for each in (*rewards, *(fields[name] for name in _FUNCTIONS if name in fields)):
        each = _unwrapped(heap, each)
        (functions if heap.is_a(each, "function") else owners).append(each)
    given = {name: fields[name] for name in ("args", "state", "control")}
    return TrainerReading(trainer, owners, functions, given)


def _due(heap: Heap, state: dict[str, int], steps: int) -> list[str]:
    """As DefaultFlowCallback may: every so many steps, and at the end of an epoch or of all."""

    def count(name: str) -> int:
        return heap.integer(state[name]) if name in state and heap.is_a(state[name], "int") else 0

    if 0 < count("max_steps") <= steps:
        return list(_FLAGS)
    ends_an_epoch = heap.is_a(state["epoch"], "float") and heap.floating(state["epoch"]).is_integer()
    return [flag for flag, name in _EVERY.items() if ends_an_epoch or (count(name) and not steps % count(name))]


def _unwrapped(heap: Heap, address: int) -> int:
    """The function of a functools.partial, and the object of a bound method."""
    for _ in range(_MAX_WRAPPERS):
        if heap.is_a(address, "partial"):
            address = heap.word(address + _PARTIAL_FUNCTION)
        elif heap.is_a(address, "method"):
            address = heap.word(address + _METHOD_SELF)
    return address


def methods_of(heap: Heap, owner: int) -> Iterator[int]:
    """Those that are not overridden, and not a framework's own."""
    seen: set[str] = set()
    for namespace in heap.class_namespaces(heap.type_of(owner)):
        if heap.text(namespace["__module__"]).partition(".")[0] not in _FRAMEWORKS:
            yield from (at for name, at in namespace.items() if name not in seen and heap.is_a(at, "function"))
            seen.update(namespace)
