"""The snapshots of a job's hosts, as one. A rank's times stay on its own host's clock, and meet no other."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from hangdoc.evidence.frame import Frame
from hangdoc.evidence.history import History, Route
from hangdoc.evidence.outside import Outside
from hangdoc.evidence.snapshot import MissingRanks, Rank, Snapshot, SourceFile


class Merger:
    def __init__(self) -> None:
        self.whole = Snapshot([])
        self._sites: dict[Frame, int] = {}

    def add(self, host: str, part: Snapshot, ids: Collection[str]) -> None:
        """These ranks of the part, under that host's name."""
        whole = self.whole
        whole.stacks |= part.stacks
        for key, model in part.models.items():
            known = whole.models.setdefault(key, model).methods
            known |= {kind: methods | known.get(kind, {}) for kind, methods in model.methods.items()}
        for file, source in part.sources.items():
            _add_source(whole.sources.setdefault(file, SourceFile()), source)
        sites = [self._sites.setdefault(place, len(self._sites)) for place in part.sites]
        routes = {key: self._route(route, sites) for key, route in part.routes.items()}
        whole.sites = list(self._sites)
        whole.ranks += [_moved(rank, host, sites, routes) for rank in part.ranks if rank.id in ids]
        whole.departures += [replace(gone, host=host) for gone in part.departures]
        whole.may_restart |= part.may_restart
        whole.siblings += part.siblings
        whole.test = whole.test or part.test
        whole.stall_seconds = whole.stall_seconds or part.stall_seconds
        whole.longest_pause_seconds = max(whole.longest_pause_seconds, part.longest_pause_seconds)
        if part.outside:
            whole.outside = _joined(whole.outside or Outside(), part.outside)

    def _route(self, route: Route, sites: list[int]) -> str:
        moved = Route(route.modules, [None if site is None else sites[site] for site in route.sites])
        self.whole.routes[key := hashlib.blake2b(repr(moved).encode(), digest_size=8).hexdigest()] = moved
        return key

    def finish(self, world_size: int | None, listed: Iterable[int], dead: Collection[int]) -> Snapshot:
        """`listed` are in equivalence classes. A rank that some host has is not dead, whatever others believe."""
        whole = self.whole
        whole.world_size = world_size
        whole.ranks.sort(key=lambda rank: (rank.rank is None, rank.rank or 0))
        present = {*listed, *(rank.rank for rank in whole.ranks)}
        unnumbered = sum(rank.rank is None for rank in whole.ranks)
        absent = [rank for rank in range(world_size or 0) if rank not in present]
        absent = absent if len(absent) > unnumbered else []
        whole.missing = [
            each
            for each in (
                MissingRanks([rank for rank in absent if rank in dead], "dead"),
                MissingRanks([rank for rank in absent if rank not in dead], "out-of-sight"),
            )
            if each.ranks
        ]
        whole.departures = list({gone.rank: gone for gone in whole.departures if gone.rank not in present}.values())
        return whole


def _add_source(known: SourceFile, source: SourceFile) -> None:
    pairs = ((known.blocks, source.blocks), (known.lines, source.lines))
    known.changed_since_start |= source.changed_since_start
    known.original = known.original or source.original
    if any(ours.get(line, text) != text for ours, theirs in pairs for line, text in theirs.items()):
        known.differs_between_hosts = True
        return
    for ours, theirs in pairs:
        ours |= theirs


def _moved(rank: Rank, host: str, sites: list[int], routes: dict[str, str]) -> Rank:
    history = rank.history and History(
        [replace(each, route=routes[each.route]) for each in rank.history.passes],
        [replace(call, site=None if call.site is None else sites[call.site]) for call in rank.history.calls],
    )
    return replace(rank, id=f"{rank.id} on {host}" if rank.rank is None else rank.id, host=host, history=history)


def _joined(known: Outside, more: Outside) -> Outside:
    """NCCL's RAS answers for the whole job, on any host."""
    ras = known if known.ras else more
    return Outside(
        known.logs + more.logs,
        ras.ras,
        ras.ras_gap,
        known.records | more.records,
        known.recorder_gaps | more.recorder_gaps,
    )
