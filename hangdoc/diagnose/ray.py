"""What differs under Ray: a rank may be idle, or wait for a process that is no rank. docs/ray.md gives the rules."""

from __future__ import annotations

from hangdoc.diagnose import findings, motion
from hangdoc.diagnose.calls import WORLD, call_of
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.describe import activities, named, ranks_are, sentence
from hangdoc.diagnose.held_up import chain_start, held_up, verb, while_they_wait
from hangdoc.diagnose.hosts import commands
from hangdoc.diagnose.leaving import has_returned, is_under_ray_train
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.meaning.frames import rays_collective
from hangdoc.diagnose.meaning.ray import AWAITS
from hangdoc.diagnose.meaning.roles import OF_A_SHARDED_MODEL
from hangdoc.diagnose.result import Finding, Fix, Verdict
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.ray import RayGroup

_MOST_GROUPS_NAMED = 3
OUTSIDERS = "A rank waits in a process group of the job's own making, which may hold other Ray workers."


def all_idle(case: Case) -> bool:
    return bool(case.ranks) and all(rank.state == "idle" for rank in case.ranks)


def _is_of_the_driver(case: Case) -> bool:
    return case.snapshot.ray is not None and case.snapshot.ray.of_the_driver


def _leaves_it_to_ray(case: Case, rank: RankState) -> bool:
    if rank.state in ("idle", "ray"):
        return not has_returned(case, rank)
    awaits = Role.POOL_WAIT in rank.roles or any(AWAITS.fullmatch(frame.file) for frame in rank.frames[:2])
    return awaits and _is_of_the_driver(case)


def _stuck(case: Case) -> list[RankState]:
    """Of a driver and its workers that are no ranks: those on which all else waits."""
    return [rank for rank in case.readable if not _leaves_it_to_ray(case, rank)] if _is_of_the_driver(case) else []


def forbids_hung_by_time(case: Case, stall_seconds: float) -> bool:
    """The wait may be for any other process of the driver, and that may be on another host."""
    view, left_to_ray = case.snapshot.ray, [_leaves_it_to_ray(case, rank) for rank in case.ranks]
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
    return any(call_of(rank).group not in (None, WORLD) for rank in workers) and not is_under_ray_train(case)


def decide(case: Case) -> tuple[Verdict, str] | None:
    if not case.settled:
        return None
    if all_idle(case):
        return "inconclusive", "These Ray workers are idle, which is normal between calls. Their driver decides."
    if all(_leaves_it_to_ray(case, rank) for rank in case.ranks):
        waiting = [rank for rank in case.ranks if rank.state != "idle"]
        return "waiting", f"{ranks_are(waiting)} waiting for a Ray task, which may yet be done."
    if (stuck := _stuck(case)) and case.snapshot.ray and case.snapshot.ray.other_groups:
        return "waiting", f"The idle groups wait for {named(stuck)} ({activities(case, stuck)}), which may yet go on."
    return None


def proof(case: Case) -> str | None:
    """As for a rank that has died. Ray Train's own collectives wait on the host, also beside a GPU."""
    returned = [rank for rank in case.ranks if has_returned(case, rank)]
    if not returned or not case.settled or not case.sees_everything or case.layout.is_divided:
        return None
    for rank in (rank for rank in case.ranks if rank.state != "idle" or not has_returned(case, rank)):
        is_blocked = rank.state == "collective" and rank.asleep and not (rank.busy or (rank.last and rank.last.traced))
        on_the_host = not rank.rank.uses_cuda or rays_collective(rank.frames) is not None
        needs_them = Role.POINT_TO_POINT not in rank.roles and any(map(call_of(rank).includes, returned))
        if not (is_blocked and on_the_host and needs_them):
            return None
    has = verb(returned, "has", "have")
    return f"{sentence(named(returned))} {has} returned from the training function, and the others are in a collective."


def explain(case: Case, decided: Verdict, id: str) -> Finding | None:
    """Where no signature fits."""
    if stuck := _stuck(case):
        summary = f"{ranks_are(stuck)} {activities(case, stuck)}, and no worker has anything to do."
        return findings.new_finding(id, "low", summary, "", case, stuck) if decided == "hung" else None
    idle = [rank for rank in case.ranks if rank.state == "idle" and case.is_settled(rank)]
    if not idle or not (waiting := held_up(case, ids := findings.ids(idle))):
        return None
    returned = all(has_returned(case, rank) for rank in idle)
    finding = findings.new_finding(
        id,
        "medium" if len(idle) + len(waiting) == len(case.ranks) else "low",
        f"{ranks_are(idle)} {'past the training function' if returned else 'idle'}{while_they_wait(case, ids)}",
        "Ray Train waits for every worker to return, and calls none again."
        if returned
        else "Ray has given it no call, or its call has returned, raised or stopped at an `await`. It may yet go on.",
        case,
        idle,
    )
    findings.locate(finding, case, [rank.user_frames[0][0] for rank in waiting if rank.user_frames])
    finding.chain = [*chain_start(case, ids), findings.link(idle, f"{verb(idle, 'runs', 'run')} no call")]
    finding.evidence = [f"The line shown is where {named(waiting)} {verb(waiting, 'waits', 'wait')}."]
    how = "Give each the same number of batches" if returned else "Call the method on all of them before ray.get()"
    finding.fixes = [Fix("Have every worker reach this collective.", f"{how}, and let none return early.", "None.")]
    return finding


def notes(case: Case) -> list[str]:
    if (view := case.snapshot.ray) is None:
        return []
    active = [group for group in view.other_groups if not group.idle]
    told = []
    if view.of_the_driver:
        groups = "Its worker groups were idle" if view.other_groups else "It has no worker group"
        told.append(f"This is a Ray driver, with its workers that are no ranks. {groups} on this host.")
    elif view.driver_pid:
        idle = len(view.other_groups) - len(active)
        rest = f" It has {idle} more that {'is' if idle == 1 else 'are'} idle, which is normal." if idle else ""
        told.append(f"This is a worker group of the Ray driver {view.driver_pid}.{rest}")
    return told + [_another(case, group) for group in active[:_MOST_GROUPS_NAMED] if not view.of_the_driver]


def _another(case: Case, group: RayGroup) -> str:
    look = commands.looking_at(case.snapshot, f"{group.pid} --all-ranks")
    return f"Another group, of {group.size}, was in a call: {look}"


def next_steps(case: Case) -> list[str]:
    view = case.snapshot.ray
    if view is None or not case.settled:
        return []
    if view.of_the_driver and all(_leaves_it_to_ray(case, rank) for rank in case.ranks):
        return ["See whether a task waits for resources, or runs on another host: ray status"]
    if not view.of_the_driver and all_idle(case) and view.driver_pid:
        return [f"Look at their driver: {commands.looking_at(case.snapshot, str(view.driver_pid))}"]
    if any(rank.state == "ray" for rank in case.ranks) and not view.of_the_driver:
        return ["See which Ray workers are in a call, and give one's PID to hangdoc dump: pgrep -a ray::"]
    return []
