"""A Trainer's state and the source of the user's hooks, which have mostly returned and are on no stack."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from hangdoc.collect.frameworks import lightning, transformers
from hangdoc.collect.frameworks.instances import find_instances
from hangdoc.collect.frameworks.trainers import TrainerReading, methods_of
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.source.values import ValueReader
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.trainer import Hook

_TRAINERS = (lightning.read_trainer, transformers.read_trainer)
_MAX_HOOKS = 96
_DEPTH = 2  # self.trainer.global_step


def add_trainer(reader: RankReader, library: SourceLibrary, module_paths: Mapping[int, str]) -> None:
    with reader.heap() as heap:
        if not (found := _read_trainer(heap, reader.all_variables(heap))):
            return
        trainer, owners = found.trainer, list[int]()
        trainer.hooks = [hook for each in found.functions if (hook := _hook(heap, each, reader, library))]
        for owner in found.owners:
            with suppress(BadRead, KeyError):
                methods = list(methods_of(heap, owner))[: max(_MAX_HOOKS - len(trainer.hooks), 0)]
                if hooks := [hook for each in methods if (hook := _hook(heap, each, reader, library, len(owners)))]:
                    trainer.hooks += hooks
                    owners.append(owner)
        values = ValueReader(heap, library.vocabulary, module_paths)
        trainer.owners = [values.variables({"self": owner}, _DEPTH)["self"] for owner in owners]
        trainer.given = values.variables(found.given, 1) if trainer.hooks else {}
        reader.rank.trainer = trainer


def _read_trainer(heap: Heap, variables: list[int]) -> TrainerReading | None:
    """Other classes are called Trainer too."""
    for address in find_instances(heap, variables, frozenset({"Trainer"})):
        for read in _TRAINERS:
            with suppress(BadRead, KeyError):
                return read(heap, address)
    return None


def _hook(
    heap: Heap, function: int, reader: RankReader, library: SourceLibrary, owner: int | None = None
) -> Hook | None:
    with suppress(BadRead):
        file, line = heap.function_place(function)
        file = reader.absolute(file)
        # "<" stands for a function whose name is not known.
        frame = Frame("<hook>", file, line, paths.short_file(file))
        if library.is_user_code(frame):
            library.add_frame(frame, reader.pid, reader.started)
            library.add_helpers(frame, reader.pid, reader.started)
            return Hook(file, line, owner)
    return None
