"""Threads of a rank wait for each other, for one that is gone, or for a lock that a fork has copied."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.facts.local import holding, wording
from hangdoc.diagnose.facts.local.causes import Cause, chains_to
from hangdoc.diagnose.facts.local.wait_chain import End, Wait, WaitChain, lock_of, wants_to_enter
from hangdoc.diagnose.facts.roots import Held, fetching_worker, held
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.findings.local_waits import alike, chain_finding, holds_the_job_up, what_was_measured
from hangdoc.diagnose.fixes.config.switches import no_loader_workers
from hangdoc.diagnose.fixes.local import threads
from hangdoc.diagnose.frameworks import pasted
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Link, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits

ID = "thread-deadlock"
TRAITS = Traits(Tier.LOCAL_WAIT, recurs=True)


def check(case: Case) -> Finding | None:
    found = [chain for chain in chains_to(case, Cause.THREADS) if _is_a_deadlock(case, chain)]
    if not found:
        return None
    chain = alike(found)[0][0]
    does, explanation = _words(chain)
    at_the_fork = _taker_in_the_parent(chain) if chain.end is End.FORKED_LOCK else None
    finding = chain_finding(ID, _confidence(case, found, chain, at_the_fork), does, explanation, case, found)
    if chain.end is End.CYCLE:  # it has no last line, so the first one stands for it
        draft.locate(finding, case, (step.actor.own_frame for step in threads.cycle_of(chain)))
    if at_the_fork:
        finding.chain.append(at_the_fork)
        finding.related_locations[:0] = filter(None, [at_the_fork.location])
    finding.evidence = what_was_measured(chain)
    if _is_timed(chain):
        finding.evidence.insert(0, "One of these waits has a timeout, so it may end by itself.")
    by_config = no_loader_workers(case) if chain.end is End.FORKED_LOCK and chain.worker else []
    finding.fixes = by_config + threads.fixes(case, chain)
    return finding


def _is_a_deadlock(case: Case, chain: WaitChain) -> bool:
    """`stop.wait(60)` on an event that nobody sets is a way to sleep."""
    lock = lock_of(chain.last)
    if chain.end is End.ABANDONED and _is_timed(chain) and lock and lock.kind in ("event", "condition"):
        return False
    if chain.end is not End.ABANDONED:
        return True
    return teardown_of(case, chain.rank) is None and (not chain.guessed or holds_the_job_up(case, [chain]))


def _is_timed(chain: WaitChain) -> bool:
    actors = [step.actor for step in threads.cycle_of(chain)] if chain.end is End.CYCLE else [chain.last]
    return any(actor.call and actor.call.timed for actor in actors)


def _words(chain: WaitChain) -> tuple[str, str]:
    if chain.end is End.FORKED_LOCK:
        child = "a DataLoader worker" if chain.worker else "a child process"
        why = "A fork copies a lock as it is, but not the thread that would release it."
        return f"waits for {child} that is stuck on a lock copied by fork", why
    if chain.end is End.ABANDONED and wants_to_enter(chain.last):
        return (
            "waits for a lock that no thread is seen to hold",
            "A lock stays held when its holder returns or ends.",
        )
    if chain.end is End.ABANDONED:
        why = "When a thread dies of an error, Python prints it and lets the others wait on."
        return "waits for a thread that seems to be gone", why
    cycle = threads.cycle_of(chain)
    if len(cycle) == 1 and cycle[0].wait is Wait.LOCK:
        return "has a thread that waits for a lock which it holds itself", "A threading.Lock cannot be taken twice."
    return "has threads that wait for each other", "Each has what another needs to go on."


def _taker_in_the_parent(chain: WaitChain) -> Link | None:
    """A fork keeps addresses, so the lock has the same key in the parent."""
    parent, key = chain.host.processes.get(chain.last.process.parent or 0), chain.last.waits_on
    code, found = chain.host.code, None
    for actor in chain.host.threads_of(parent) if parent else []:
        who = f"in the parent, {wording.name_of(chain, actor)}"
        if taken := holding.held(code, actor, key):
            return Link(who, f"holds `{taken.name}`", taken.scope.location(taken.line))
        for use in holding.uses(code, actor, key):
            if use.is_entered or use.method == "acquire":
                found = found or Link(who, f"takes `{use.name}`", use.scope.location(use.line))
    return found


def _confidence(case: Case, found: list[WaitChain], chain: WaitChain, at_the_fork: Link | None) -> Confidence:
    if chain.guessed or _is_timed(chain):
        return "medium"
    if chain.end is End.ABANDONED:  # a signal handler or a native thread may still do it
        return "high" if holds_the_job_up(case, found) and _is_alone(chain) else "medium"
    lock = lock_of(chain.last)
    return "high" if chain.end is End.CYCLE or at_the_fork or (lock and lock.owner) else "medium"


def _is_alone(chain: WaitChain) -> bool:
    return all(actor in chain.actors or not actor.frames for actor in chain.host.threads_of(chain.last.process))


_SPAWN = Fix(
    "Start workers with multiprocessing_context='spawn', and take locks in one order.", "", "Slower start of workers."
)
_hint = Hints(ID, "Its threads may wait for each other, or for a lock that fork copied while it was held.", [_SPAWN])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    yield from _hint.of_dead_helpers(case, root, "thread")
    if ranks := held(case, root, Held.THREAD):  # the lock may be about to be released
        yield _hint.of_ranks(case, Support.HINTED, ranks, "waiting for a lock or another thread")
    frames = fetching_worker(case)
    if frames and frameworks.role(frames[0]) is Role.THREAD_WAIT and frames[0].function != "wait":
        yield _hint.of_the_worker(case, root, Support.SHOWN, Tier.EXIT)
    native = (rank for rank in case.ranks if not (rank.readable or any(map(pasted.NATIVE_DEVICE.match, rank.native))))
    if ranks := [rank for rank in native if any(map(pasted.NATIVE_MUTEX.fullmatch, rank.native[:3]))]:
        yield _hint.of_ranks(
            case,
            Support.HINTED,
            ranks,
            "waiting for a native mutex",
            f"Innermost calls: {', '.join(ranks[0].native[:6])}.",
        )
    elif ranks := held(case, root, Held.ITERATOR):
        yield _hint(case, Support.POSSIBLE, "The thread that fills that queue may be gone.", draft.ids(ranks))
    elif ranks := held(case, root, Held.LOADER):
        yield _hint(case, Support.POSSIBLE, "A worker may wait for a lock that fork copied.", draft.ids(ranks))
    elif root.at is At.ABSENT and (ranks := held(case, root, Held.UNKNOWN)):
        yield _hint(case, Support.POSSIBLE, "That line may wait for a lock.", draft.ids(ranks))
