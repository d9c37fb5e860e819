"""A job of any size is diagnosed through a few hundred of its ranks.

Each host sends a hash for each rank, of its stack, step, call and the kinds of its variables. Ranks with one hash are
an equivalence class, and only its representatives' evidence is fetched.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.model.result import DecidingValue, Diagnosis, RankSummary
from hangdoc.diagnose.pipeline.cluster.likeness import roster_of
from hangdoc.diagnose.pipeline.cluster.selection import select
from hangdoc.evidence.hosts import Roster
from hangdoc.evidence.ranges import Following, Representative, followers
from hangdoc.evidence.snapshot import Rank, Snapshot

# Where all the evidence is at hand already, so many take only seconds.
_MOST_COMPARED = 2000


def folded(snapshot: Snapshot) -> Snapshot:
    """With crowds if it is large, and with ids that know their following."""
    if is_too_large(snapshot):
        snapshot = with_crowds(snapshot)
    ids: dict[str, str] = {}
    for crowd in snapshot.crowds:
        following = Following(len(crowd.spokesmen), crowd.ranks)
        for id in crowd.spokesmen:
            ids[id] = spokesman = Representative(id)
            spokesman.following = following
    if not ids:
        return snapshot
    return replace(snapshot, ranks=[replace(rank, id=ids.get(rank.id, rank.id)) for rank in snapshot.ranks])


def is_too_large(snapshot: Snapshot) -> bool:
    return len(snapshot.ranks) > _MOST_COMPARED and not snapshot.crowds


def with_crowds(snapshot: Snapshot, read: Callable[[Rank], Rank] = lambda rank: rank) -> Snapshot:
    """`read` gives the evidence of a rank that has only id and host. One host's is held at a time."""
    by_host = by_key((rank.host or "", rank) for rank in snapshot.ranks)
    rosters: dict[str, Roster] = {
        host: roster_of(replace(snapshot, ranks=list(map(read, ranks)), missing=[])) for host, ranks in by_host.items()
    }
    chosen = select(rosters)
    kept = [read(rank) for rank in snapshot.ranks if rank.id in chosen.kept.get(rank.host or "", ())]
    return replace(snapshot, ranks=kept, crowds=chosen.crowds)


def unfold(diagnosis: Diagnosis, snapshot: Snapshot) -> None:
    """Its lists come to hold every rank. Values stay with the ranks on which they were read."""
    if not snapshot.crowds:
        return
    compared = len(diagnosis.ranks)
    by_id = {summary.rank.id: summary for summary in diagnosis.ranks}
    for crowd in snapshot.crowds:
        like = by_id[crowd.spokesmen[0]]
        source, problem, python = like.rank.source, like.rank.problem, like.rank.python
        diagnosis.ranks += [
            RankSummary(
                Rank(str(rank), rank, host, pid, source, problem, None, python), like.state, like.doing, like.step
            )
            for rank, host, pid in zip(crowd.ranks, crowd.hosts, crowd.pids, strict=True)
        ]
    diagnosis.ranks.sort(key=lambda summary: (summary.rank.rank is None, summary.rank.rank or 0))
    groups = (dataclasses.replace(group, ids=_with_followers(group.ids)) for group in diagnosis.groups)
    diagnosis.groups = sorted(groups, key=lambda group: -len(group.ids))
    for finding in diagnosis.findings:
        finding.suspect_ids = _with_followers(finding.suspect_ids)
        finding.values = [
            DecidingValue(found.expression, [(list(map(str, ids)), value) for ids, value in found.values])
            for found in finding.values
        ]
    diagnosis.notes.append(f"Values are from {compared} ranks. The others are like them in stack, step and calls.")


def _with_followers(ids: list[str]) -> list[str]:
    numbers = sorted([*(int(id) for id in ids if id.isdecimal()), *followers(ids)])
    return [*map(str, numbers), *(id for id in ids if not id.isdecimal())]
