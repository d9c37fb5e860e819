"""The close look: models, source and the values of variables, added to the ranks' last samples."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from hangdoc.collect.capture.hooks import add_trainer
from hangdoc.collect.capture.methods import add_methods
from hangdoc.collect.frameworks import deepspeed
from hangdoc.collect.frameworks.mesh import read_mesh
from hangdoc.collect.frameworks.pytorch.module_tree import ModelReading
from hangdoc.collect.frameworks.replicas import read_replicas
from hangdoc.collect.memory.heap import BadRead
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.config_files import read_config
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.source.values import ValueReader
from hangdoc.collect.system import deadline
from hangdoc.evidence.replica import Replica
from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Model, Zero3State

_SECONDS = 6.0
_CONFIG_SECONDS = 1.0
_USER_DEPTH = 2  # batch["image"], self.config.dropout
# DeepSpeed's hooks, innermost of which names the module that a rank is about to run.
_ENTERING = {"pre_sub_module_forward_function", "pre_sub_module_backward_function"}
# Of a library's frames, these hold the batch and the model that the user's code made.
_CARRIES_THE_BATCH = {"training_step", "prediction_step", "_run_epoch", "_inner_training_loop", "evaluation_loop"}


def add_details(readers: list[RankReader], models: dict[str, Model], library: SourceLibrary) -> None:
    """One rank after another: this is work in Python, which threads would only slow down."""
    everyone, readers = readers, [reader for reader in readers if reader.dump]
    paths: dict[int, dict[int, str]] = {}
    for reader in readers:
        readings = deadline.within(_SECONDS + 1, partial(_read_models, reader, models))
        if readings is None:  # its memory does not answer, so ask no more of it
            continue
        paths[reader.pid] = {address: path for reading, _ in readings for address, path in reading.paths.items()}
        reader.rank.zero3 = [state for _, state in readings if isinstance(state, Zero3State)]
        reader.rank.replicas = [state for _, state in readings if isinstance(state, Replica)]
        for reading, _ in readings:
            if reading.key not in models:
                models[reading.key] = reading.model
                deadline.within(_SECONDS, partial(add_methods, reader, reading, library))
                # A string that picks a module by name is no secret: the name is in the snapshot already.
                library.vocabulary.literals |= {module.path.rpartition(".")[2] for module in reading.model.modules}
    for reader in readers:
        if reader.pid in paths:
            deadline.within(_SECONDS, reader.add_open_calls)
            deadline.within(_SECONDS, partial(add_trainer, reader, library, paths[reader.pid]))
        stacks = [reader.stacks[thread.stack] for thread in reader.rank.samples[-1].threads]
        stacks += [call.frames for group in reader.rank.process_groups for call in (*group.ended, *group.pending)]
        for frame in (frame for stack in stacks for frame in stack):
            library.add_frame(frame, reader.pid, reader.started)
            if library.is_user_code(frame):
                library.add_helpers(frame, reader.pid, reader.started)
    library.vocabulary.names.add("model")  # where a Trainer keeps it
    by_type = (methods for model in models.values() for methods in model.methods.values())
    in_models = {(method.file, name) for methods in by_type for name, method in methods.items()}
    for reader in readers:
        if reader.pid in paths:
            deadline.within(_SECONDS, partial(_add_values, reader, library, paths[reader.pid], in_models))
    _add_config(readers)
    for reader in everyone:
        deadline.within(_SECONDS, reader.add_waits)


def _add_config(readers: list[RankReader]) -> None:
    """The ranks of a host share it. Each holds it, since only some may reach a diagnosis of several hosts."""
    for first in readers[:1]:
        frames = [frame for reader in readers for stack in reader.stacks.values() for frame in stack]
        found = deadline.within(_CONFIG_SECONDS, partial(read_config, first.pid, first.started, frames))
        for reader in readers:
            reader.rank.config = found or reader.rank.config


def _read_models(reader: RankReader, models: dict[str, Model]) -> Sequence[tuple[ModelReading, Zero3State | Replica]]:
    assert reader.dump
    end = time.monotonic() + _SECONDS
    frames = [frame for thread in reader.dump.threads for frame in thread.frames]
    entering = next((frame.addresses.get("sub_module") for frame in frames if frame.function in _ENTERING), None)
    with reader.heap() as heap:
        on_stack = {entering or 0}
        for frame in frames:
            if "self" in frame.addresses and frame.function in ("_call_impl", "forward", "backward", "step"):
                with suppress(BadRead):
                    on_stack.add(heap.without_cell(frame.addresses["self"]))
        readings = (deepspeed.read_engine(heap, engine, on_stack, entering, models, end) for engine in reader.engines)
        return [*filter(None, readings), *read_replicas(heap, reader.all_variables(heap), models, end)]


def _is_telling(value: Value) -> bool:
    """Of a library's objects, only a process group that is not the world is kept."""
    return value.kind != "object" or bool(value.members) or value.foreign


def _add_values(
    reader: RankReader, library: SourceLibrary, paths: dict[int, str], in_models: set[tuple[str, str]]
) -> None:
    """`in_models`: the files and names of the models' methods, which may hold the branch in any package."""
    assert reader.dump
    with reader.heap() as heap:
        if not heap.is_open:
            return
        values = ValueReader(heap, library.vocabulary, paths, reader.groups.table)
        if reader.rank.rank is not None:
            modules, held = reader.modules(heap), reader.all_variables(heap)
            reader.rank.mesh = read_mesh(heap, modules, reader.groups.table, held, reader.rank.rank)
        for spied, thread in zip(reader.dump.threads, reader.rank.samples[-1].threads, strict=True):
            frames = reader.stacks[thread.stack]
            for index, addresses in enumerate(reader.variables(heap, spied)):
                frame = frames[index]
                if frame.function == "<module>":
                    addresses = {name: at for name, at in addresses.items() if name in library.vocabulary.names}
                if library.is_user_code(frame) or (frame.file, frame.function) in in_models:
                    found = values.variables(addresses, _USER_DEPTH)
                else:
                    found = values.variables(addresses, int(frame.function in _CARRIES_THE_BATCH))
                    found = {name: value for name, value in found.items() if _is_telling(value)}
                if found:
                    thread.locals[index] = found
