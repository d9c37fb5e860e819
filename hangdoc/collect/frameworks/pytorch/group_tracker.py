"""Follows one rank's process groups: their counts in every sample, and their open calls in a close look."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from hangdoc.collect.frameworks.pytorch import flight_recorder
from hangdoc.collect.frameworks.pytorch.flight_recorder import Recorded
from hangdoc.collect.frameworks.pytorch.group_table import C10D, GroupTable, read_table
from hangdoc.collect.frameworks.pytorch.process_groups import Backend, find_backends
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.memory.statics import statics_beside
from hangdoc.collect.stacks.pyspy import SpyFrame
from hangdoc.collect.system import procfs
from hangdoc.evidence.mesh import ProcessGroup
from hangdoc.evidence.snapshot import Frame

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_YES = ("1", "y", "yes", "t", "true")


class GroupReader:
    def __init__(self, pid: int) -> None:
        self.table: GroupTable = {}
        self._pid = pid
        self._modules_searched = -1
        self._c10d: int | None = None
        self._dicts: tuple[int, int] | None = None  # torch.distributed's, of each group's ranks and of its name
        self._listed: object = None  # what they held when the backends were found
        self._backends: list[Backend] = []
        self._recorders: dict[str, int | None] = {}  # by backend. None is for one that is off.
        self._last: dict[int, ProcessGroup] = {}  # by the backend's address

    def read(self, heap: Heap, modules: Callable[[], Modules]) -> list[ProcessGroup]:
        """One entry for each backend of each group that torch.distributed knows."""
        try:
            self._follow_the_table(heap, modules)
        except BadRead:  # it was changing, or the process has called exec
            self._modules_searched, self._c10d, self._dicts, self._listed = -1, None, None, None
            return self.unread()
        now = {}
        for backend in self._backends:
            try:
                group = now[backend.address] = backend.read(heap)
            except BadRead:
                self._listed = None
                continue
            if (before := self._last.get(backend.address)) and _is_unchanged(before, group):
                group.pending, group.ended, group.collectives = before.pending, before.ended, before.collectives
        self._last = now
        return list(now.values())

    def peek(self, heap: Heap) -> dict[str, tuple[int, int]]:
        """The counts of the groups that the last sample found."""
        found = counts([backend.read(heap) for backend in self._backends if backend.status])
        return {key: count for key, count in found.items() if count[0]}

    def unread(self) -> list[ProcessGroup]:
        """For a sample without its memory: the groups, and nothing of what they do."""
        return [ProcessGroup(each.name, each.team, each.backend, each.timeout_seconds) for each in self._last.values()]

    def _follow_the_table(self, heap: Heap, modules: Callable[[], Modules]) -> None:
        if not (dicts := self._dicts or self._find_the_dicts(heap, modules())):
            self.table, self._backends = {}, []
            return
        ranks, names = dicts
        listed = heap.pairs(ranks), [heap.text(name) for _, name in heap.pairs(names)]
        if listed == self._listed:
            return
        self.table = read_table(heap, ranks, names)
        backends = [backend for group, each in self.table.items() for backend in find_backends(heap, group, each)]
        if any(backend.kind == "nccl" for backend in backends) and _has_no_watchdog(modules()):
            for backend in backends:
                if backend.kind == "nccl":
                    backend.status = backend.status_holder = None
        self._listed, self._backends = listed, backends
        self._recorders = {}

    def _find_the_dicts(self, heap: Heap, modules: Modules) -> tuple[int, int] | None:
        """A module that is not loaded costs a pass over all, so that is repeated only when there are more."""
        if self._c10d is None and (count := modules.count()) != self._modules_searched:
            self._modules_searched, self._c10d = count, modules.find(C10D)
        with suppress(KeyError):
            c10d = heap.attributes(self._c10d) if self._c10d else {}
            self._dicts = c10d["_pg_group_ranks"], c10d["_pg_names"]
        return self._dicts

    def add_open_calls(self, heap: Heap, places: Callable[[list[SpyFrame]], list[Frame]]) -> None:
        """To the groups of the last sample, but for those that have moved on since."""
        for kind in {backend.kind for backend in self._backends}:
            own = {each.status: each for each in self._backends if each.kind == kind and each.status}
            with suppress(BadRead):
                if (recorder := self._recorder(heap, kind, own)) is None:
                    continue
                members = {status: backend.group.members for status, backend in own.items()}
                found = flight_recorder.read(heap, recorder, members, places)
                for status, backend in own.items():
                    if (group := self._last.get(backend.address)) and _is_unchanged(group, backend.read(heap)):
                        recorded = found.get(status, Recorded([], [], None if group.issued else 0))
                        group.pending, group.ended = recorded.pending, recorded.ended
                        group.collectives = recorded.collectives

    def _recorder(self, heap: Heap, kind: str, backends: dict[int, Backend]) -> int | None:
        if kind in self._recorders or not backends:
            return self._recorders.get(kind)
        has_called = any(backend.read(heap).completed for backend in backends.values())
        in_the_library = next(iter(backends.values())).virtual_table
        statics = statics_beside(heap, procfs.read(self._pid, "maps") or "", in_the_library)
        if (found := flight_recorder.find(heap, statics, backends)) or has_called:
            self._recorders[kind] = found
        return found


def counts(groups: list[ProcessGroup]) -> dict[str, tuple[int, int]]:
    """Groups without a name share a key if they have the same members, and are added up."""
    found: dict[str, tuple[int, int]] = {}
    for group in groups:
        if group.issued is not None and group.completed is not None:
            issued, completed = found.get(group.key, (0, 0))
            found[group.key] = issued + group.issued, completed + group.completed
    return found


def _is_unchanged(before: ProcessGroup, now: ProcessGroup) -> bool:
    """By the names too: a transfer's number can be that of the collective before it."""
    fields = ("key", "issued", "completed", "operation", "completed_operation")
    return all(getattr(before, name) == getattr(now, name) for name in fields)


def _has_no_watchdog(modules: Modules) -> bool:
    """Then nothing keeps the status of NCCL's groups, or retires their calls."""
    given = modules.environment(*_BLOCKING_WAIT)
    return next((given[name] for name in _BLOCKING_WAIT if name in given), "").lower() in _YES
