"""Snapshots that were saved on each host apart, as one."""

from __future__ import annotations

from msgspec.structs import replace

from hangdoc.diagnose.pipeline.cluster.likeness import roster_of
from hangdoc.diagnose.pipeline.cluster.selection import TwoJobs, select
from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import Reach
from hangdoc.evidence.snapshot import Rank, Snapshot

_APART = "Analyze them one at a time."


def merged(saved: dict[str, Snapshot]) -> Snapshot:
    """By the path of each file."""
    _require_one_job(saved)
    parts: dict[str, Snapshot] = {}
    origins: dict[int, str] = {}
    for path, snapshot in saved.items():
        by_host: dict[str, list[Rank]] = {}
        for rank in snapshot.ranks:
            by_host.setdefault(rank.host or "host", []).append(rank)
            if rank.rank is not None and origins.setdefault(rank.rank, path) != path:
                raise TwoJobs(
                    f"{origins[rank.rank]} and {path} both hold rank {rank.rank}, so they cannot be merged.", _APART
                )
        for host, ranks in by_host.items():
            # Containers may share a host name, and not their PIDs.
            parts[f"{host}/{len(parts) + 1}" if host in parts else host] = replace(snapshot, ranks=ranks)
    chosen = select({host: roster_of(part) for host, part in parts.items()})
    whole = chosen.assemble((host, parts[host]) for host in chosen.kept)
    whole.reach = Reach("files")
    return whole


def _require_one_job(saved: dict[str, Snapshot]) -> None:
    first_path, first = next(iter(saved.items()))
    for path, snapshot in saved.items():
        if snapshot.crowds or snapshot.exit_status is not None or (snapshot.outside and snapshot.outside.files):
            raise CannotLook(
                f"{path} is not of single hosts of a live job, so it cannot be merged.", "Analyze it alone."
            )
        if snapshot.world_size != first.world_size or (snapshot.job and first.job and not snapshot.job.fits(first.job)):
            raise TwoJobs(f"{first_path} and {path} are of different jobs, so they cannot be merged.", _APART)
