"""The engine is the job, and its workers are the ranks."""

from __future__ import annotations

from hangdoc.diagnose.facts import engines, timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, ranks_are, sentence, verb
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.frameworks.engines import duties
from hangdoc.diagnose.frameworks.names import LOADS_WEIGHTS
from hangdoc.diagnose.model.engines import Duty, Stance
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Link, Location
from hangdoc.diagnose.signatures.engine_stall import advice
from hangdoc.diagnose.signatures.engine_stall.advice import ID, NEEDS_EVERY_WORKER


def check(case: Case) -> Finding | None:
    by_stance: dict[Stance, list[RankState]] = {stance: [] for stance in Stance}
    for rank in filter(case.is_settled, case.readable):
        by_stance[engines.stance_of(rank)].append(rank)
    if own := by_stance[Stance.OWN]:
        stuck = [rank for rank in own if _may_be_stuck(rank)]
        return _of_the_stuck(case, stuck, by_stance[Stance.IDLE]) if stuck else None
    if not case.settled or case.dead or any(rank.busy for rank in case.ranks):
        return None
    if (idle := by_stance[Stance.IDLE]) and held_up(case, draft.ids(idle)):
        return _of_the_idle(case, idle)
    if receiving := by_stance[Stance.AWAITS_WEIGHTS]:
        return _without_a_sender(case, receiving)
    if cores := by_stance[Stance.AWAITS_WORKERS]:
        return _without_a_reply(case, cores)
    return None


def _may_be_stuck(rank: RankState) -> bool:
    """Nothing that starts the engine, loads, compiles or captures is, while it works."""
    if Duty.LOOP not in duties(rank.frames) and not duties(rank.frames) & {Duty.STEP, Duty.CALL}:
        return False
    loads = engines.prepares(rank.frames) or any(LOADS_WEIGHTS.fullmatch(frame.function) for frame in rank.frames)
    return rank.work is None or (rank.work == "cpu" and not loads)


def _of_the_stuck(case: Case, stuck: list[RankState], idle: list[RankState]) -> Finding | None:
    first, ids = stuck[0], draft.ids(stuck)
    others = len(held_up(case, ids)) + len(idle)
    has_stalled = timeouts.has_stalled(case)
    works = any(rank.busy for rank in stuck)
    if works and not others:
        return None
    is_whole = case.sees_everything and others + len(stuck) == len(case.ranks)
    is_sure = is_whole and not works and (has_stalled or bool(others))
    confidence: Confidence = "high" if is_sure else "medium" if others or has_stalled else "low"
    summary = f"{ranks_are(stuck)} {activities(case, stuck)} in {advice.task(first.frames)} of the engine"
    finding = Finding(ID, confidence, summary + while_they_wait(case, ids), NEEDS_EVERY_WORKER, ids)
    advice.locate(finding, case, stuck)
    last = Link(named(stuck), f"{verb(stuck, 'is', 'are')} {activities(case, stuck)}", finding.location)
    finding.chain = [*chain_start(case, ids), last]
    finding.evidence = [_measured(first), *advice.limit(case, first.frames)]
    finding.evidence += ["A slow step looks the same."] * (works or not (others or has_stalled))
    finding.fixes = [advice.for_a_line(case, first.frames, first.state == "sleeping", first.polls)]
    finding.fixes += [advice.WITHOUT_GRAPHS] * (first.rank.uses_cuda and Duty.STEP in duties(first.frames))
    return finding


def _measured(rank: RankState) -> str:
    who = f"{state.title} (pid {rank.rank.pid})" if (state := engines.state_of(rank)) else sentence(named([rank]))
    if rank.busy or engines.is_overdue(rank):
        return f"{who} has not finished it in {rank.still_seconds:.0f} s or more."
    return f"{who} has done no work for {rank.quiet_seconds:.0f} s or more."


def _of_the_idle(case: Case, idle: list[RankState]) -> Finding:
    ids = draft.ids(idle)
    waiting = held_up(case, ids)
    summary = f"{ranks_are(idle)} waiting for the engine's next call{while_they_wait(case, ids)}"
    finding = Finding(ID, "medium", summary, NEEDS_EVERY_WORKER, ids, fixes=[advice.SAME_CALLS])
    advice.locate(finding, case, waiting)
    finding.chain = [
        *chain_start(case, ids),
        Link(named(idle), f"{verb(idle, 'has', 'have')} left the call, or never got it"),
    ]
    finding.evidence = [f"The line shown is where {named(waiting)} {verb(waiting, 'waits', 'wait')}."]
    return finding


def _without_a_sender(case: Case, receiving: list[RankState]) -> Finding:
    summary = f"{ranks_are(receiving)} waiting for weights that a trainer has not sent."
    finding = Finding(ID, "low", summary, "That is also how a sync looks while the trainer gathers its weights.")
    advice.locate(finding, case, receiving)
    finding.fixes = [Fix("Look at the trainer.", "", "None.", example=["hangdoc dump PID_OF_THE_TRAINER --all-ranks"])]
    return finding


def _without_a_reply(case: Case, cores: list[RankState]) -> Finding:
    summary = "The engine's core waits for its workers, and all of them are idle."
    finding = Finding(ID, "medium", summary, "A call or its reply was lost between them.")
    finding.location = Location.of_any(advice.shown_frame(cores[0].frames))
    finding.fixes = [Fix("Look in the engine's log for a worker's error, and restart it.", "", "Its requests.")]
    return finding
