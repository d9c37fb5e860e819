"""From the recorders' rings to evidence, with the source that it points to."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import cast, get_args

from hangdoc.agent import wire
from hangdoc.collect.agent.rings import Record, Ring
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.evidence import paths
from hangdoc.evidence.history import History, IssuedOp, Pass, Route, Sharding
from hangdoc.evidence.snapshot import Frame, Snapshot
from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Method, Model, Module

_CALLS = 512


class Histories:
    """What the ranks of one job share is kept once."""

    def __init__(self, library: SourceLibrary) -> None:
        self._library = library
        self._models: dict[str, Model] = {}
        self._routes: dict[str, Route] = {}
        self._sites: dict[Frame, int] = {}

    def add_to(self, snapshot: Snapshot) -> set[str]:
        """Gives the files that the histories in it point to."""
        passes = [each for rank in snapshot.ranks if rank.history for each in rank.history.passes]
        if not any(rank.history for rank in snapshot.ranks):
            return set()
        snapshot.models |= {each.model: self._models[each.model] for each in passes}
        snapshot.routes = {each.route: self._routes[each.route] for each in passes}
        snapshot.sites = list(self._sites)
        methods = (
            each for model in snapshot.models.values() for own in model.methods.values() for each in own.values()
        )
        return {site.file for site in snapshot.sites} | {method.file for method in methods}

    def forget(self) -> None:
        self._routes, self._sites = {}, {}

    def read(self, ring: Ring, pid: int, started: float) -> History | None:
        """The source is read as process `pid` sees it."""
        with suppress(ValueError, IndexError):
            calls = [record for record in ring.records if record.kind == wire.CALL][-_CALLS:]
            # A world that was made again has the same name, and counts anew.
            latest = {ring.named(record.scope, "group")[0]: record.scope for record in calls}
            names = {scope: name for name, scope in latest.items()}
            issued = [
                self._issued(ring, each, names[each.scope], pid, started) for each in calls if each.scope in names
            ]
            return History(self._passes(ring, pid, started), issued)
        return None

    def _issued(self, ring: Ring, call: Record, group: str, pid: int, started: float) -> IssuedOp:
        size = call.size if call.size >= 0 else None
        site = self._site(ring, call, pid, started)
        name = group if group.isalnum() and group == group.lower() else hashlib.sha1(group.encode()).hexdigest()
        return IssuedOp(name, call.number, ring.named(call.name, "call")[0], size, site)

    def _site(self, ring: Ring, record: Record, pid: int, started: float) -> int | None:
        if not record.site:
            return None
        function, file = ring.named(record.site, "site")
        place = Frame(function, file, record.line, paths.in_packages(file))
        if place not in self._sites:
            self._sites[place] = len(self._sites)
            frame = Frame(function, file, place.line, place.short_file)
            self._library.add_frame(frame, pid, started)
            if record.kind == wire.CALL:
                self._library.add_helpers(frame, pid, started)
        return self._sites[place]

    def _passes(self, ring: Ring, pid: int, started: float) -> list[Pass]:
        begun: dict[tuple[int, int], tuple[Record, list[Record]]] = {}
        in_backward = set()
        for record in ring.records:
            key = record.scope, record.number
            if record.kind == wire.PASS:
                begun[key] = record, []
            elif record.kind == wire.BACKWARD:
                in_backward.add(key)
            elif record.kind == wire.FORWARD and key in begun and key not in in_backward:  # that is recomputation
                begun[key][1].append(record)
        keys = {scope: self._model(ring.named(scope, "model"), pid, started) for scope in {scope for scope, _ in begun}}
        found = []
        for (scope, number), (start, entered) in list(begun.items())[-wire.BATCHES :]:
            kind = ring.named(scope, "model")[0]
            route = Route([each.name for each in entered], [self._site(ring, each, pid, started) for each in entered])
            if kind not in get_args(Sharding) or max(route.modules, default=0) >= len(
                self._models[keys[scope]].modules
            ):
                raise ValueError(kind)
            self._routes[route_key := _digest(route)] = route
            ended = (scope, number) in in_backward if kind == "zero3" else (scope, number + 1) in begun
            step = start.size if start.size >= 0 else None
            batch = self._batch(ring.batches[start.name]) if start.name in ring.batches else None
            found.append(Pass(cast(Sharding, kind), keys[scope], number, route_key, ended, step, batch))
        return found

    def _model(self, fields: list[str], pid: int, started: float) -> str:
        if (key := _digest(fields)) not in self._models:
            model = Model([])
            for parent, kind, name, place in (described.split(" ", 3) for described in fields[2:]):
                above = model.modules[int(parent)].path if parent != "-1" else None
                path = "" if above is None else f"{above}.{name}" if above else name
                model.modules.append(Module(path, kind, None if above is None else int(parent)))
                line, _, file = place.partition(":")
                if place and kind not in model.methods and "/torch/nn/modules/" not in file:
                    model.methods[kind] = self._methods(Method(file, int(line)), pid, started)
            self._library.vocabulary.names |= {module.path.rpartition(".")[2] for module in model.modules}
            self._models[key] = model
        return key

    def _methods(self, forward: Method, pid: int, started: float) -> dict[str, Method]:
        """Those of its own class that `forward` uses: the process that knew its bases may be gone."""
        defined = self._library.methods_beside(forward, pid, started) | {"forward": forward}
        return self._library.add_forward(defined.get, pid, started)

    def _batch(self, text: str) -> Value:
        """As everywhere, a key is kept only if the kept source names it."""
        whole = Value("mapping", "dict", items={})
        open_at: list[dict[str, Value] | None] = [whole.items]
        for depth, key, kind, *words in map(str.split, text.splitlines()):
            value = _value(kind, words)
            del open_at[int(depth) + 1 :]
            if (holder := open_at[-1]) is not None and key in self._library.vocabulary.names:
                holder[key] = value
            open_at.append(value.items)
        whole.length = len(whole.items or {})
        return whole


def _value(kind: str, words: list[str]) -> Value:
    if kind == "tensor":
        return Value("tensor", "Tensor", shape=list(map(int, words[1:])), dtype=words[0].removeprefix("torch."))
    if kind in ("mapping", "closed"):
        return Value("mapping", "dict", length=int(words[0]), items={} if kind == "mapping" else None)
    if kind == "sequence":
        return Value("sequence", "list", length=int(words[0]))
    return Value("none") if kind == "none" else Value("object", words[0])


def _digest(thing: object) -> str:
    return hashlib.blake2b(repr(thing).encode(errors="replace"), digest_size=8).hexdigest()
