"""Some ranks are blocked on a file, pipe, socket or child process."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts import timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import are
from hangdoc.diagnose.facts.held_up import unrecognised_wait
from hangdoc.diagnose.facts.local import wording
from hangdoc.diagnose.facts.local.causes import Cause, chains_to
from hangdoc.diagnose.facts.local.wait_chain import End, Wait, WaitChain
from hangdoc.diagnose.facts.roots import Held, held, in_state
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.hints import A_HELPERS_ERROR, HOLDS_UP, MEND_THE_HELPER, Hints
from hangdoc.diagnose.findings.local_waits import alike, chain_finding, holds_the_job_up, what_was_measured
from hangdoc.diagnose.fixes.local import io, servers, threads
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits

ID = "blocking-io"
TRAITS = Traits(Tier.LOCAL_WAIT, is_default=True)
_UNEXPLAINED = (End.UNSEEN, End.IDLE_CHILDREN, End.IDLE_SERVER)


def check(case: Case) -> Finding | None:
    found = [chain for chain in chains_to(case, Cause.IO) if not unrecognised_wait(case, chain.rank)]
    # Without a stack, a wait on a pipe or a socket may be the collective itself.
    found = [chain for chain in found if chain.rank.frames or chain.last.thread.state == "D" or _awaits_a_child(chain)]
    if not found:
        return None
    groups = alike(found)
    chain = groups[0][0]
    finding = chain_finding(ID, _confidence(case, found, chain), _does(found), _explanation(chain), case, found)
    finding.evidence = what_was_measured(chain)
    finding.fixes = _fixes(case, chain)
    if pid := _dead_child(chain):
        finding.explanation, finding.fixes = A_HELPERS_ERROR, list(MEND_THE_HELPER)
        finding.evidence.insert(0, f"Its child process {pid} has ended. If it raised, its traceback is in the log.")
    return finding


def _dead_child(chain: WaitChain) -> int | None:
    """Where none is left that could end the wait."""
    ended = [child.pid for child in chain.rank.rank.children if child.state == "Z"]
    living = [child for child in chain.host.children_of(chain.host.own) if child.pid not in ended]
    return ended[0] if ended and not (living or chain.steps) and chain.last.is_in(Role.CHILD_WAIT, 2) else None


def _awaits_a_child(chain: WaitChain) -> bool:
    return chain.end is not End.IO or any(step.wait is Wait.CHILD for step in chain.steps)


def _does(found: list[WaitChain]) -> str:
    told = set(map(_blocked, found))
    return told.pop() if len(told) == 1 else "is blocked on files, sockets or child processes"


def _blocked(chain: WaitChain) -> str:
    if step := chain.to_a_server:
        server = wording.server_name(step.awaited.process)
        return f"waits{', perhaps' * (step.wait is Wait.NAMED)} for {server}, which does no work"
    if _awaits_a_child(chain):
        return f"waits for a child process that {'has ended' if _dead_child(chain) else 'does no work'}"
    channel = chain.last.channel
    if channel is None:
        return wording.last_does(chain)
    if channel.kind in ("tcp", "socket"):
        return "is blocked on a socket" + (f" ({channel.peer})" if channel.peer else "")
    return f"is blocked on {channel.path or (f'standard {channel.standard}' if channel.standard else 'a pipe')}"


def _explanation(chain: WaitChain) -> str:
    if wording.waits_for_its_client(chain):
        return "Each side waits for the other to send."
    if chain.to_a_server:
        return "The job goes on only if the server answers, and no collective has timed out by then."
    if wording.waiter_at_the_other_end(chain):
        return "The child waits for its parent at a pipe, and the parent waits for the child."
    return "The job goes on only if that call returns, and no collective has timed out by then."


def _confidence(case: Case, found: list[WaitChain], chain: WaitChain) -> Confidence:
    is_seen = chain.end not in _UNEXPLAINED and not any(each.guessed for each in found)
    if chain.to_a_server and servers.may_be_slow(chain) and not timeouts.has_stalled(case):
        return "medium"
    # Native code may be polling for other ranks on that socket, as MPI and a store on another port do.
    channel = chain.last.channel
    may_await_ranks = channel and channel.kind in ("tcp", "socket") and not chain.steps and _is_in_a_framework(chain)
    cannot_end = wording.waiter_at_the_other_end(chain) is not None
    cannot_end |= chain.to_a_server is not None and chain.end is End.CYCLE
    return "high" if is_seen and not may_await_ranks and (cannot_end or holds_the_job_up(case, found)) else "medium"


def _is_in_a_framework(chain: WaitChain) -> bool:
    return bool(chain.last.frames) and frameworks.origin(chain.last.frames[0]) == "framework"


def _fixes(case: Case, chain: WaitChain) -> list[Fix]:
    if chain.to_a_server:
        return servers.fixes(case, chain)
    if chain.end is End.IDLE_CHILDREN:
        detail = (
            "A multiprocessing.Pool waits for ever for the task of a worker that was killed, as for lack of memory."
        )
        return [Fix("Use concurrent.futures.ProcessPoolExecutor, which raises an error.", detail, "Another interface.")]
    if wording.waiter_at_the_other_end(chain):
        return io.fixes(chain)
    found = [*io.fixes(chain), *threads.fixes(case, chain)][: 1 if chain.left_the_rank else None] + io.for_a_child(
        chain
    )
    detail = "`ps -f --forest` and `py-spy dump --pid PID` show what it does."
    return found or [Fix("Find out what the child waits for, and give the wait a timeout.", detail, "None.")]


_ANSWERS = Fix(
    "See that the file system, server or child that it waits for still answers.", "Give such calls a timeout.", "None."
)
_hint = Hints(ID, HOLDS_UP, [_ANSWERS])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    yield from _hint.of_dead_helpers(case, root, "child")
    if ids := in_state(case, "D"):
        summary = (
            f"{are(ids)} in an uninterruptible wait (state D), which is mostly for a disk or a network file system."
        )
        seen = "So says the process table. py-spy cannot pause a process in that state."
        yield _hint(case, Support.STATED if case.waiting else Support.HINTED, summary, ids, seen, tier=Tier.STOP)
    if ranks := held(case, root, Held.SOCKET):
        yield _hint.of_ranks(case, Support.SHOWN, ranks, "waiting for a socket or a pipe")
    elif ranks := held(case, root, Held.CHILD):  # which may be at work
        yield _hint.of_ranks(case, Support.HINTED, ranks, "waiting for a child process")
    elif root.at is At.ABSENT and (ranks := held(case, root, Held.UNKNOWN)):
        yield _hint(case, Support.POSSIBLE, "That line may wait for a file, a socket or a child.", draft.ids(ranks))
