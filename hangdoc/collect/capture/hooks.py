"""A Trainer's state and the source of the user's hooks, which have mostly returned and are on no stack."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from hangdoc.collect.frameworks.trainers import methods_of, read_trainer
from hangdoc.collect.memory.heap import BadRead, Heap, open_heap
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.source.values import ValueReader
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.trainer import Hook

_MAX_HOOKS = 96
_DEPTH = 2  # self.trainer.global_step


def add_trainer(reader: RankReader, library: SourceLibrary, module_paths: Mapping[int, str]) -> None:
    assert reader.dump
    with open_heap(reader.pid, reader.dump.python) as heap:
        threads = (reader.variables(heap, thread) for thread in reader.dump.threads)
        found = heap and read_trainer(heap, [at for thread in threads for frame in thread for at in frame.values()])
        if not heap or not found:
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
