"""A rank's wait leads into an engine. This says which side has not come."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose.facts import engines, motion, other_callers, timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, ranks_are, sentence, verb
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.local.causes import Cause, chains_to
from hangdoc.diagnose.facts.local.wait_chain import End, WaitChain, wait_chains
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.engines import awaited_senders
from hangdoc.diagnose.findings.local_waits import alike, chain_finding, ranks_of, what_was_measured
from hangdoc.diagnose.fixes.local import io, threads
from hangdoc.diagnose.frameworks.engines import moves_weights
from hangdoc.diagnose.model.engines import Stance
from hangdoc.diagnose.model.result import Confidence, Finding, Fix
from hangdoc.diagnose.signatures.engine_stall import advice
from hangdoc.diagnose.signatures.engine_stall.advice import ID, NEEDS_EVERY_WORKER

_COMPARE = Fix(
    "Compare what is sent with what the engine was told to expect.",
    "The tensors must be the same in number, order, shape and dtype.",
    "None.",
)


def check(case: Case) -> Finding | None:
    if not (found := chains_to(case, Cause.ENGINE)):
        return _of_a_late_sender(case) or _out_of_sight(case)
    chain = alike(found)[0][0]
    if chain.end is End.AWAITS_WEIGHTS:
        return _in_the_trainer(case, found, chain)
    if chain.end is End.IDLE_WORKER:
        return _of_an_idle_worker(case, found, chain)
    if chain.end is End.SPINS:
        finding = chain_finding(ID, "low", "waits, as do the engine's other workers", NEEDS_EVERY_WORKER, case, found)
        look = [chain.host.command(f"hangdoc dump {chain.last.process.pid} --all-ranks")]
        finding.fixes = [Fix("Compare the workers' calls.", "", "None.", example=look), advice.WITHOUT_GRAPHS]
        return finding
    return _of_a_stuck_worker(case, found, chain)


def _of_a_stuck_worker(case: Case, found: list[WaitChain], chain: WaitChain) -> Finding:
    assert chain.to_an_engine
    worker = chain.to_an_engine.awaited
    is_in_an_engine, task = bool(worker.process.title), advice.task(worker.frames)
    # Where all workers are in one place, so are they in a slow step.
    stands_out = any(each.stance not in (Stance.OWN, Stance.AWAITS_WORKERS) for each in chain.engine) or not chain.asks
    is_seen = chain.end is End.STOPPED or timeouts.has_stalled(case) or stands_out
    confidence: Confidence = (
        "high" if is_seen and not chain.guessed else "medium" if is_seen or moves_weights(worker.frames) else "low"
    )
    where = f" in {task} of the engine" if is_in_an_engine else ", and has not come to take the next weights"
    does = "is stopped" if chain.end is End.STOPPED else f"does no work{where}"
    why = NEEDS_EVERY_WORKER if is_in_an_engine else "A transfer needs every member of its group."
    finding = chain_finding(ID, confidence, does, why, case, found)
    finding.evidence = what_was_measured(chain) + (advice.limit(case, worker.frames) if is_in_an_engine else [])
    finding.evidence += ["A slow step looks the same."] * (not is_seen)
    finding.fixes = [_for_the_worker(case, chain)]
    return finding


def _for_the_worker(case: Case, chain: WaitChain) -> Fix:
    if chain.end is End.STOPPED:
        go_on = [chain.host.command(f"kill -CONT {chain.last.process.pid}")]
        return Fix("If nobody stopped it on purpose, let it go on.", "", "None.", example=go_on)
    polls = motion.polling(case.snapshot, chain.last.frames) is not None
    found = io.fixes(chain) or threads.fixes(case, chain)
    fix = found[0] if found else advice.for_a_line(case, chain.last.frames, chain.end is End.SLEEPS, polls)
    return replace(fix, title=f"In the engine: {fix.title[0].lower()}{fix.title[1:]}")


def _of_an_idle_worker(case: Case, found: list[WaitChain], chain: WaitChain) -> Finding:
    if any(each.stance is not Stance.IDLE for each in chain.engine):
        does = "is idle, while the rest of the engine waits for it"
        finding = chain_finding(ID, "medium", does, NEEDS_EVERY_WORKER, case, found)
        finding.fixes = [advice.SAME_CALLS]
        waiting = (each.actor for each in chain.engine if each.stance in (Stance.AWAITS_PEERS, Stance.AWAITS_WEIGHTS))
        if frames := [actor.shown_frame for actor in waiting if actor.shown_frame]:
            draft.locate(finding, case, frames)
            finding.evidence = ["The line shown is where the other workers wait."]
        return finding
    why = "Its request to update has failed or was not made, or it named fewer tensors than are sent."
    finding = chain_finding(ID, "medium", "is idle, and has not come to take the weights", why, case, found)
    title = "Look in the engine's log for the request to update, and for its error."
    finding.fixes = [
        Fix(title, "Send that request first, from another thread, and check its answer.", "None."),
        _COMPARE,
    ]
    finding.location, finding.related_locations, finding.excerpt = None, [], []
    draft.locate_at_rest(finding, case, ranks_of(found))
    return finding


def _in_the_trainer(case: Case, found: list[WaitChain], chain: WaitChain) -> Finding | None:
    """The engine has come. A rank that waits for neither it nor another rank may be the sender, and the cause."""
    ranks, ids = ranks_of(found), draft.ids(ranks_of(found))
    if len(ranks) + len(held_up(case, ids)) < len(case.ranks):
        return None
    if any(engines.sends(case.snapshot, rank) for rank in case.readable):
        why = "They may differ in the number, size or order of the tensors, or a member or a link may be missing."
        finding = chain_finding(ID, "low", "waits for the weights that are being sent", why, case, found)
        finding.fixes = [_COMPARE]
        return finding
    why = "Each side waits for the other. The rank waits too early, or has sent fewer tensors than the engine expects."
    may_send = other_callers.free_threads(case) or not case.sees_everything or chain.guessed
    finding = chain_finding(ID, "medium" if may_send else "high", "", why, case, found)
    finding.suspect_ids = ids
    waits = f"{sentence(named(ranks))} {verb(ranks, 'waits', 'wait')} for the engine's reply"
    finding.summary = f"{waits}, and the engine still waits for weights."
    draft.locate_at_rest(finding, case, ranks_of(found))
    example = [
        "reply = pool.submit(ask_the_engine_to_update)  # or .remote(), without ray.get()",
        "send_the_weights()",
        "reply.result()",
    ]
    finding.fixes = [Fix("Wait for the reply only after sending the weights.", "", "None.", example=example), _COMPARE]
    return finding


def _of_a_late_sender(case: Case) -> Finding | None:
    """Where ranks wait for it too, it is told as any rank that holds the others up."""
    late = [rank for rank in awaited_senders(case) if case.is_settled(rank) and rank.state in ("sleeping", "blocked")]
    if not late or held_up(case, draft.ids(late)):
        return None
    summary = f"{ranks_are(late)} {activities(case, late)} in a weight sync, while the engine waits for the weights."
    finding = draft.new_finding(ID, "medium", summary, "The engine has come, and the trainer has not.", case, late)
    finding.chain = [draft.at_their_activities(case, late)]
    finding.fixes = [advice.for_a_line(case, late[0].frames, late[0].state == "sleeping", late[0].polls)]
    return finding


def _out_of_sight(case: Case) -> Finding | None:
    chains = (each for each in wait_chains(case) if each.rank.state == "engine" and not (each.steps or each.asks))
    if not (found := [each for each in chains if not each.rank.busy]):
        return None
    why = "The engine is on another host, or has no connection to this rank."
    finding = chain_finding(ID, "low", "is in a weight sync with an engine that hangdoc cannot see", why, case, found)
    finding.suspect_ids = []
    title = "Look at the engine, on its host. On this one, name it with --also."
    finding.fixes = [Fix(title, "", "None.", example=["hangdoc dump PID_OF_THE_ENGINE"])]
    return finding
