"""Which ranks to compare in full, from what all hosts list. The others follow them, in crowds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from hangdoc.diagnose.core.divergence import split
from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import Entry, EquivalenceClass, Roster
from hangdoc.evidence.merge import Merger
from hangdoc.evidence.snapshot import Snapshot

# Up to so many ranks, all are compared in full.
WHOLE = 256
_LEAST_OF_A_CROWD = 2
_FOR_EACH_CROWD = 8
_RARE = 16
_MOST_WITNESS_HOSTS = 32

Placed = tuple[str, Entry]


class TwoJobs(CannotLook):
    pass


@dataclass
class Selection:
    kept: dict[str, set[str]] = field(default_factory=dict)  # ids by host: the hosts whose evidence is needed
    crowds: list[EquivalenceClass] = field(default_factory=list)
    world_size: int | None = None
    dead: set[int] = field(default_factory=set)

    def assemble(self, parts: Iterable[tuple[str, Snapshot]]) -> Snapshot:
        merger = Merger()
        for host, part in parts:
            merger.add(host, part, self.kept[host])
        merger.whole.crowds = self.crowds
        return merger.finish(self.world_size, (rank for crowd in self.crowds for rank in crowd.ranks), self.dead)


def select(rosters: Mapping[str, Roster]) -> Selection:
    placed = _each_once(rosters)
    sizes = [roster.world_size for roster in rosters.values() if roster.world_size]
    chosen = Selection(world_size=max(sizes, default=None))
    chosen.dead = {rank for roster in rosters.values() for rank in roster.dead}
    alike = split(placed, lambda each: each[1].likeness)
    rare = (entry for members in alike if len(members) <= _RARE for _, entry in members)
    partners = {rank for entry in rare for rank in entry.partners}
    # The far end of a cut link looks like any other rank that waits.
    unanswering = {address for roster in rosters.values() for address in roster.unanswering}
    beyond = set(
        islice((host for host, each in rosters.items() if unanswering & {*each.addresses}), _MOST_WITNESS_HOSTS)
    )
    # In proportion, since signatures ask which side is the larger.
    share = max(WHOLE, _FOR_EACH_CROWD * len(alike)) / max(1, len(placed))
    for members in alike:
        quota = len(members) if len(members) <= _RARE else _LEAST_OF_A_CROWD + int(share * len(members))
        crowd = EquivalenceClass([], [], [], [])
        for host, entry in members:
            # These speak only for themselves. Code singles out rank 0 wherever it is.
            if not entry.rank or entry.rank in partners or host in beyond:
                chosen.kept.setdefault(host, set()).add(entry.id)
            elif len(crowd.spokesmen) < quota:
                chosen.kept.setdefault(host, set()).add(entry.id)
                crowd.spokesmen.append(entry.id)
            else:
                crowd.ranks.append(entry.rank)
                crowd.hosts.append(host)
                crowd.pids.append(entry.pid)
        chosen.crowds += [crowd] if crowd.ranks else []
    for host in islice((host for host, each in rosters.items() if each.dead and each.entries), _MOST_WITNESS_HOSTS):
        chosen.kept.setdefault(host, set())
    return chosen


def _each_once(rosters: Mapping[str, Roster]) -> list[Placed]:
    """By rank. One host may go by two names, and several may share their processes."""
    numbered: dict[int, Placed] = {}
    unnumbered = []
    for host, roster in rosters.items():
        for entry in roster.entries:
            if entry.rank is None:
                unnumbered.append((host, entry))
            elif (known := numbered.get(entry.rank)) is None or (known[1].is_foreign and not entry.is_foreign):
                numbered[entry.rank] = host, entry
            elif known[1].pid != entry.pid and not entry.is_foreign:
                raise TwoJobs(
                    f"Rank {entry.rank} runs both on {known[0]} and on {host}, so these are not the hosts of one job.",
                    "Name the hosts of one job. If they are, two launchers were given the same node rank.",
                )
    return [numbered[rank] for rank in sorted(numbered)] + unnumbered
