"""What differs under Ray: a rank may be idle, or wait for a process that is no rank."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts import motion
from hangdoc.diagnose.facts.calls import op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, ranks_are
from hangdoc.diagnose.facts.leaving import has_returned, is_under_ray_train
from hangdoc.diagnose.frameworks.ray import AWAITS
from hangdoc.diagnose.model.ops import WORLD
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import OF_A_SHARDED_MODEL, Role

OUTSIDERS = "A rank waits in a process group of the job's own making, which may hold other Ray workers."


def all_idle(case: Case) -> bool:
    return bool(case.ranks) and all(rank.state == "idle" for rank in case.ranks)


def _is_of_the_driver(case: Case) -> bool:
    return case.snapshot.ray is not None and case.snapshot.ray.of_the_driver


def leaves_it_to_ray(case: Case, rank: RankState) -> bool:
    if rank.state in ("idle", "ray"):
        return not has_returned(case, rank)
    awaits = Role.POOL_WAIT in rank.roles or any(AWAITS.fullmatch(frame.file) for frame in rank.frames[:2])
    return awaits and _is_of_the_driver(case)


def awaited_by_the_driver(case: Case) -> list[RankState]:
    """Of a driver and its workers that are no ranks: those on which all else waits."""
    return [rank for rank in case.readable if not leaves_it_to_ray(case, rank)] if _is_of_the_driver(case) else []


def forbids_hung_by_time(case: Case, stall_seconds: float) -> bool:
    """The wait may be for any other process of the driver, and that may be on another host."""
    if case.is_an_engine:
        return False
    view, left_to_ray = case.snapshot.ray, [leaves_it_to_ray(case, rank) for rank in case.ranks]
    if view is None:
        return any(left_to_ray)
    if all_idle(case) or (view.of_the_driver and all(left_to_ray)):
        return True
    if view.others_quiet_seconds is not None and view.others_quiet_seconds < stall_seconds:
        return True
    if case.snapshot.stall_seconds is not None or not (view.of_the_driver or any(left_to_ray)):
        return False
    # A driver without worker groups may be a server.
    return not view.owns_its_cluster or (view.of_the_driver and not view.other_groups)


def may_await_outsiders(case: Case) -> bool:
    """An actor may make a process group with those of another worker group, as to send them its weights."""
    by_hand = (rank for rank in case.waiting if not rank.phase and not rank.roles & OF_A_SHARDED_MODEL)
    workers = [rank for rank in by_hand if rank.last and motion.ray_tasks(case.snapshot, rank.last)]
    return any(op_of(rank).group not in (None, WORLD) for rank in workers) and not is_under_ray_train(case)


def claims(case: Case) -> Iterator[Claim]:
    if not case.settled or case.is_an_engine:
        return
    if all_idle(case):
        yield Claim(
            Ground.UNCLEAR_WAIT, "These Ray workers are idle, which is normal between calls. Their driver decides."
        )
    elif all(leaves_it_to_ray(case, rank) for rank in case.ranks):
        waiting = [rank for rank in case.ranks if rank.state != "idle"]
        yield Claim(Ground.AWAITED, f"{ranks_are(waiting)} waiting for a Ray task, which may yet be done.")
    if (stuck := awaited_by_the_driver(case)) and case.snapshot.ray and case.snapshot.ray.other_groups:
        yield Claim(
            Ground.AWAITED, f"The idle groups wait for {named(stuck)} ({activities(case, stuck)}), which may yet go on."
        )
