"""What is said of a job under Ray where no signature fits, and of its other worker groups."""

from __future__ import annotations

from hangdoc.diagnose.facts import commands
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, ranks_are, verb
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.leaving import has_returned
from hangdoc.diagnose.facts.ray import all_idle, awaited_by_the_driver, leaves_it_to_ray
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.model.result import Finding, Fix, Verdict
from hangdoc.evidence.ray import RayGroup

_MOST_GROUPS_NAMED = 3


def explain(case: Case, decided: Verdict, id: str) -> Finding | None:
    """Where no signature fits."""
    if stuck := awaited_by_the_driver(case):
        summary = f"{ranks_are(stuck)} {activities(case, stuck)}, and no worker has anything to do."
        return draft.new_finding(id, "low", summary, "", case, stuck) if decided == "hung" else None
    idle = [rank for rank in case.ranks if rank.state == "idle" and case.is_settled(rank)]
    if not idle or case.is_an_engine or not (waiting := held_up(case, ids := draft.ids(idle))):
        return None
    returned = all(has_returned(case, rank) for rank in idle)
    finding = draft.new_finding(
        id,
        "medium" if len(idle) + len(waiting) == len(case.ranks) else "low",
        f"{ranks_are(idle)} {'past the training function' if returned else 'idle'}{while_they_wait(case, ids)}",
        "Ray Train waits for every worker to return, and calls none again."
        if returned
        else "Ray has given it no call, or its call has returned, raised or stopped at an `await`. It may yet go on.",
        case,
        idle,
    )
    draft.locate_at_rest(finding, case, waiting)
    finding.chain = [*chain_start(case, ids), draft.link(idle, f"{verb(idle, 'runs', 'run')} no call")]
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
    if view.of_the_driver and all(leaves_it_to_ray(case, rank) for rank in case.ranks):
        return ["See whether a task waits for resources, or runs on another host: ray status"]
    if not view.of_the_driver and all_idle(case) and view.driver_pid:
        return [f"Look at their driver: {commands.looking_at(case.snapshot, str(view.driver_pid))}"]
    if any(rank.state == "ray" for rank in case.ranks) and not view.of_the_driver:
        return ["See which Ray workers are in a call, and give one's PID to hangdoc dump: pgrep -a ray::"]
    return []
