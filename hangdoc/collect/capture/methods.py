"""The source of a model's `forward` methods, and of the methods that they use."""

from __future__ import annotations

import os
from contextlib import suppress

from hangdoc.collect.frameworks.pytorch.module_tree import ModelReading
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import REMOTE_CODE, SourceLibrary
from hangdoc.evidence.zero3 import INHERITED_FORWARD, Method


def add_methods(reader: RankReader, reading: ModelReading, library: SourceLibrary) -> None:
    """The branch that parted the ranks is in a `forward` that has often returned, so frames cannot lead to it."""
    with reader.heap() as heap:
        for type_name, module in reading.examples.items():
            with suppress(BadRead):
                if methods := _methods(heap, module, reader, library):
                    reading.model.methods[type_name] = methods
        _add_originals(heap, reader, reading, library)


def _add_originals(heap: Heap, reader: RankReader, reading: ModelReading, library: SourceLibrary) -> None:
    """transformers runs a copy of a model's remote code, and overwrites it. The config names the model's folder."""
    files = {method.file for methods in reading.model.methods.values() for method in methods.values()}
    copies = [file for file in files if REMOTE_CODE in file]
    for module in reading.examples.values() if copies else ():
        with suppress(BadRead, KeyError):
            folder = heap.text(heap.follow(module, "config._name_or_path"))
            for file in copies if folder else ():  # a part's own config names none
                original = reader.absolute(os.path.join(folder, os.path.basename(file)))
                library.add_original(file, original, reader.pid, reader.started)


def _methods(heap: Heap, module: int, reader: RankReader, library: SourceLibrary) -> dict[str, Method]:
    classes = heap.class_namespaces(heap.type_of(module))
    defined = {name: address for namespace in reversed(classes) for name, address in namespace.items()}
    forwards = [namespace["forward"] for namespace in classes if "forward" in namespace]
    if len(forwards) > 1:
        defined[INHERITED_FORWARD] = forwards[1]

    def find(name: str) -> Method | None:
        with suppress(BadRead):
            if name in defined and heap.is_a(defined[name], "function"):
                file, line = heap.function_place(defined[name])
                file = reader.absolute(file)
                return None if "/torch/" in file and "/nn/modules/" in file else Method(file, line)
        return None

    return library.add_forward(find, reader.pid, reader.started)
