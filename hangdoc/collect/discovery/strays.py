"""Ranks of one job that were given different ports or world sizes, and so look like parts of several."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect.discovery import deputies
from hangdoc.collect.discovery.job import Job, in_order
from hangdoc.collect.stacks import pyspy, reader

_MAX_PROBES = 16


def reunited(jobs: list[Job]) -> list[Job]:
    """Parts count as one job if they run one script, have no rank in common, and all still wait for ranks to join."""
    by_program: dict[str, list[Job]] = {}
    for job in jobs:
        if len(job.ranks) == len(job.members) < (job.world_size or 0):
            by_program.setdefault(job.program, []).append(job)
    for parts in by_program.values():
        ranks = [rank for part in parts for rank in part.ranks]
        if not 1 < len(parts) <= _MAX_PROBES or len(set(ranks)) < len(ranks):
            continue
        if all(deputies.each(is_joining, [part.members[0].process.pid for part in parts], pyspy.SECONDS + 1)):
            jobs = [*(job for job in jobs if not any(job is part for part in parts)), _joined(parts)]
    return jobs


def is_joining(pid: int) -> bool:
    with suppress(pyspy.SpyFailed):
        return reader.dump(pid).main_frame("init_process_group") is not None
    return False


def _joined(parts: list[Job]) -> Job:
    members = in_order(member for part in parts for member in part.members)
    launchers = list(dict.fromkeys(launcher for part in parts for launcher in part.launchers))
    expected = {rank for part in parts for rank in part.expected_here}
    return Job(members, max(part.world_size or 0 for part in parts), launchers, expected)
