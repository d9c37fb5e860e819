"""How the watches of one Ray driver bear on each other: those of its worker groups, and that of the driver itself."""

from __future__ import annotations

from msgspec.structs import replace

from hangdoc.collect.discovery.job import Job
from hangdoc.diagnose.facts import ray
from hangdoc.evidence.ray import RayGroup, RayView
from hangdoc.supervise.watch.job_watch import JobWatch


def groups_of(job: Job, watches: list[JobWatch]) -> list[JobWatch]:
    return [each for each in watches if each.job.shares_a_driver(job) and not each.job.is_a_driver]


def is_worth_watching(driver: Job, watches: list[JobWatch]) -> bool:
    """While a group gets on, the driver has nothing to answer for."""
    return all(_quiet_seconds(group) > 0 for group in groups_of(driver, watches))


def may_be_judged(job: Job, watches: list[JobWatch]) -> bool:
    """A driver is to blame only if all its groups are idle."""
    return not job.is_a_driver or all(map(_is_idle, groups_of(job, watches)))


def view_of(watch: JobWatch, watches: list[JobWatch], drivers: list[Job]) -> RayView | None:
    job = watch.job
    if job.ray is None:
        return None
    others = [other for other in watches if other is not watch and other.job.shares_a_driver(job)]
    quiet = min(map(_quiet_seconds, others), default=None)
    has_a_driver = not job.is_a_driver and any(map(job.shares_a_driver, drivers))
    if has_a_driver and not any(other.job.is_a_driver for other in others):
        quiet = 0.0  # nothing is known of it yet
    groups = [RayGroup(each.job.handle, each.job.world_size or 0, _is_idle(each)) for each in groups_of(job, others)]
    return replace(job.ray.view, other_groups=groups, others_quiet_seconds=quiet)


def _is_idle(watch: JobWatch) -> bool:
    return watch.case is not None and ray.all_idle(watch.case)


def _quiet_seconds(watch: JobWatch) -> float:
    return watch.case.quiet_seconds if watch.case else 0.0
