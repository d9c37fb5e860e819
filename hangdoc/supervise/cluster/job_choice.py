"""Which of the jobs on some hosts is meant."""

from __future__ import annotations

from dataclasses import dataclass, field

from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import JobMark, name_hosts
from hangdoc.supervise.cluster.messages import Offer, Offers

_MOST_LISTED = 10


@dataclass
class _Found:
    mark: JobMark
    parts: dict[str, Offer] = field(default_factory=dict)


def choose(offers: dict[str, Offers], pid: int | None, options: str) -> JobMark | None:
    """`pid` may be of any of the hosts. A job that is whole on one host gives way to one that spans them."""
    jobs: list[_Found] = []
    placed = [(host, offer) for host, each in offers.items() for offer in each.jobs]
    # The store's own host fits any address, so it comes last.
    for host, offer in sorted(placed, key=lambda pair: pair[1].mark.store is None):
        fitting = (job for job in jobs if job.mark.fits(offer.mark) and _may_join(job, host, offer))
        if (job := next(fitting, None)) is None:
            jobs.append(job := _Found(offer.mark))
        job.parts[host] = offer
    if pid is not None and jobs:
        named = [job for job in jobs if any(pid in offer.pids for offer in job.parts.values())]
        if not named:
            raise _several(jobs, f"No job on these hosts has a launcher or rank with PID {pid}.", options)
        jobs = named
    jobs = [job for job in jobs if any(offer.is_a_part for offer in job.parts.values())] or jobs
    if len(jobs) > 1:
        raise _several(jobs, f"There are {len(jobs)} jobs on these hosts.", options)
    return jobs[0].mark if jobs else None


def _may_join(job: _Found, host: str, offer: Offer) -> bool:
    """A whole job shows twice only where two names lead to the same processes."""
    first = next(iter(job.parts.values()))
    return (offer.is_a_part and first.is_a_part) or (host not in job.parts and offer.pids == first.pids)


def _several(jobs: list[_Found], cause: str, options: str) -> CannotLook:
    rows = []
    for job in jobs[:_MOST_LISTED]:
        first = next(iter(job.parts.values()))
        told = f"{first.program}, world of {job.mark.world_size}, on {name_hosts(job.parts)}".replace("\n", " ")
        rows.append(f"  hangdoc dump {''.join(map(str, first.pids[:1]))} {options}    # {told}")
    return CannotLook(cause, "\n".join(["Choose one:", *rows]))
