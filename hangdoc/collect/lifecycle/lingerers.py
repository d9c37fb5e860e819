"""The threads and children that keep an ending process from its exit."""

from __future__ import annotations

import ast
from contextlib import suppress
from itertools import takewhile

from hangdoc.collect.lifecycle.tracebacks import keep_places
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary, parse
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.stacks.reader import dump
from hangdoc.collect.system import procfs
from hangdoc.collect.system.files import read_end
from hangdoc.evidence.lifecycle import Lingerer
from hangdoc.evidence.snapshot import Frame

_MAX_THREADS = 8
_MAX_SOURCE_BYTES = 1 << 20


def find(heap: Heap, modules: Modules, reader: RankReader, library: SourceLibrary) -> list[Lingerer]:
    assert reader.dump and reader.dump.main
    waits = {(frame.filename.rpartition("/")[2], frame.function): frame for frame in reader.dump.main.frames[:6]}
    if joining := waits.get(("process.py", "join")):
        with suppress(BadRead, KeyError, pyspy.SpyFailed):
            pid = procfs.our_pid(reader.pid, heap.integer(heap.follow(joining.addresses["self"], "_popen.pid"))) or 0
            if pid in procfs.descendants([reader.pid]):
                return [_lingerer(dump(pid).main, pid, reader, library)]
    awaited: set[int] = set()
    with suppress(BadRead, KeyError):
        if joining := waits.get(("threading.py", "join")):
            awaited = {heap.integer(heap.follow(joining.addresses["self"], "_ident"))}
    if not awaited and ("threading.py", "_shutdown") in waits:
        awaited = _not_daemons(heap, modules)
    threads = [each for each in reader.dump.threads if each.thread_id in awaited and each is not reader.dump.main]
    return [_lingerer(thread, None, reader, library) for thread in threads[:_MAX_THREADS]]


def _not_daemons(heap: Heap, modules: Modules) -> set[int]:
    found = set()
    with suppress(BadRead, KeyError):
        for ident, thread in heap.pairs(modules.globals_of("threading")["_active"]):
            if not heap.integer(heap.attributes(thread)["_daemonic"]):
                found.add(heap.integer(ident))
    return found


def _lingerer(thread: pyspy.SpyThread | None, pid: int | None, reader: RankReader, library: SourceLibrary) -> Lingerer:
    # Beyond its bootstrap, a forked child has copies of its parent's frames.
    own = takewhile(lambda frame: frame.function != "_bootstrap", thread.frames if thread else [])
    places = keep_places([(frame.function, frame.filename, frame.line) for frame in own], reader, library)
    users = [at for at in places if library.is_user_code(Frame(at.function, at.file, at.line, at.short_file))]
    made = keep_places(_made_at(users[-1], reader.pid), reader, library) if users else []
    return Lingerer("child" if pid else "thread", places, pid, made[0] if len(made) == 1 else None)


def _made_at(target: Frame, pid: int) -> list[tuple[str, str, int]]:
    """The function that started it has returned, so no frame leads there."""
    tree = parse(read_end(procfs.reach(pid, target.file), _MAX_SOURCE_BYTES))
    found = []
    waiting: list[tuple[ast.AST, str]] = [(tree, "<module>")] if tree else []
    for node, function in waiting:
        inside = node.name if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else function
        waiting += [(child, inside) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.keyword) and node.arg == "target" and _last_name(node.value) == target.function:
            found.append((function, target.file, node.lineno))
    return found


def _last_name(node: ast.expr) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)
