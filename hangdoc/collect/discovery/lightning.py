"""Lightning's own launcher: the script is the first rank of its host, and runs itself again for each of the others.

Those get LOCAL_RANK, NODE_RANK and WORLD_SIZE. None gets RANK, and the first shows no variable at all.
"""

from __future__ import annotations

from hangdoc.collect.discovery.job import Job, Member
from hangdoc.collect.discovery.markers import NODE_RANK, number
from hangdoc.collect.discovery.table import Process, Table
from hangdoc.collect.system import procfs

_STORE = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")


def with_lightnings_jobs(jobs: list[Job], table: Table) -> list[Job]:
    """In place of what `jobs` makes of the same processes, from a RANK that they all inherited."""
    found: list[Job] = []
    for part in filter(None, map(_started_by, table.by_pid.values())):
        if same := next((job for job in found if _are_nodes_of_one_job(job, part)), None):
            same.absorb(part)
        else:
            found.append(part)
    taken = {below for job in found for first in job.launchers for below in (first, *first.descendants())}
    return [job for job in jobs if job.own_launchers or not taken.issuperset(m.process for m in job.members)] + found


def _started_by(first: Process) -> Job | None:
    if not first.is_python or first.is_launcher or first.environment is None or "LOCAL_RANK" in first.environment:
        return None
    copies = {local: child for child in first.children if (local := _local_rank(child, first)) is not None}
    # A helper of the first rank has local rank 0. A copy of the script with it makes its parent a mere launcher.
    if (zero := copies.pop(0, None)) and any(zero.program == copy.program for copy in copies.values()):
        return None
    if not copies:
        return None
    some = next(iter(copies.values()))
    given, here = some.environment or {}, max(copies) + 1
    world_size, node = number(given, "WORLD_SIZE") or 0, number(given, NODE_RANK) or 0
    # `python -m package` and Hydra name the script in another way.
    if (node + 1) * here > world_size or not (
        some.program == first.program or procfs.has_library(first.pid, "libtorch")
    ):
        return None
    first.environment = {**first.environment, **{name: given[name] for name in _STORE if name in given}}
    offset = node * here if node == 0 or world_size % here == 0 else None  # else some have not started yet
    members = [Member(offset, first, apart=frozenset(copy.pid for copy in copies.values()))]
    members += [Member(None if offset is None else offset + local, copy) for local, copy in sorted(copies.items())]
    return Job(members, world_size, [first], set() if offset is None else set(range(offset, offset + here)))


def _local_rank(child: Process, parent: Process) -> int | None:
    given = child.environment or {}
    is_a_script = child.is_python and not (child.stat.ended or child.stat.forked or child.is_spawned)
    has_no_rank_of_its_own = given.get("RANK") == (parent.environment or {}).get("RANK")
    return number(given, "LOCAL_RANK") if is_a_script and has_no_rank_of_its_own and NODE_RANK in given else None


def _are_nodes_of_one_job(one: Job, other: Job) -> bool:
    stores = [
        (procfs.link(first.pid, "ns/net"), *((first.environment or {}).get(name) for name in _STORE))
        for first in (one.launchers[0], other.launchers[0])
    ]
    return stores[0] == stores[1] and not one.ranks & other.ranks
