"""Some ranks compute, sleep or poll while the others wait for them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts import commands, timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, doing, named, ranks_are, resting_place, sentence
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.layout import UNKNOWN, takes_its_turn
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.facts.local.servers import all_await_servers
from hangdoc.diagnose.facts.local.wait_chain import End, Wait, WaitChain, follow
from hangdoc.diagnose.facts.roots import Held, absent, gave_up_on_a_first_call, held, without_a_stack
from hangdoc.diagnose.facts.sides import is_a_barrier
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.findings.hints import HOLDS_UP, Hints
from hangdoc.diagnose.findings.local_waits import links
from hangdoc.diagnose.fixes.local.sleeps import end_the_wait
from hangdoc.diagnose.fixes.timeouts import longer_timeout, longer_timeout_by
from hangdoc.diagnose.frameworks import pasted
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.model.rank import RankState, Work
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Link, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.files import Bar
from hangdoc.evidence.ranges import name_ranks

ID = "busy-rank"
TRAITS = Traits(Tier.WORK)
_MAX_LINKS = 4
_SIGN_OF: dict[Work, str] = {
    "cpu": "the CPU is in use",
    "gpu": "its GPU works",
    "child": "a child process works",
    "files": "files are being read or written",
    "receiving": "data arrives",
    "sending": "data goes out",
    "server": "the server that it waits for works",
}


def check(case: Case) -> Finding | None:
    busy = [rank for rank in case.readable if _is_busy(case, rank)]
    if takes_its_turn(busy, case.ranks):
        return None
    busy = _awaited(case, busy)
    ids = draft.ids(busy)
    waiting = [rank for rank in held_up(case, ids) if rank.work != "gpu"]
    if not busy or not (waiting or _all_idle(case, busy) or all_await_servers(case)):
        return None
    idle = all(rank.state == "sleeping" and rank.work not in ("server", "cpu") for rank in busy)
    finding = draft.new_finding(
        ID,
        _confidence(case, busy, waiting),
        f"{ranks_are(busy)} {activities(case, busy)}{while_they_wait(case, ids)}",
        _explanation(busy[0], bool(waiting)),
        case,
        busy,
    )
    if not idle and case.layout.is_unknown and finding.confidence == "high":  # it may be a stage that has its turn
        finding.confidence = "medium"
        finding.explanation += f" {UNKNOWN}"
    shown = split(busy, lambda rank: (doing(case.snapshot, rank), resting_place(rank)))[:_MAX_LINKS]
    finding.chain = chain_start(case, ids)
    finding.chain += [link for ranks in shown for link in _links(case, ranks)]
    chain = _handed_on(case, busy[0])
    if chain and chain.last.own_frame and not any(step.wait is Wait.CHILD for step in chain.steps):
        draft.locate(finding, case, (actor.own_frame for actor in reversed(chain.actors)))
    finding.evidence = [_evidence(ranks[0]) for ranks in shown]
    finding.fixes = [
        end_the_wait(case.code, busy[0].frames[0], busy[0].polls) if idle else _move_the_work(case, busy[0])
    ]
    finding.fixes += [longer_timeout(case, waiting[0])] if waiting else []
    return finding


def _awaited(case: Case, busy: list[RankState]) -> list[RankState]:
    """A rank of another group may be at its own work, and hold up nobody."""
    if not case.layout.is_divided:
        return busy
    needed = wait_graph(case).awaited
    return [rank for rank in busy if rank.id in needed] or busy


def _handed_on(case: Case, rank: RankState) -> WaitChain | None:
    """To the thread, worker or child that computes or sleeps in its place."""
    chain = follow(case, rank) if case.is_settled(rank) else None
    if chain and chain.to_a_server and chain.end is End.RUNS:  # whichever way the request took, that one works
        return chain
    return chain if chain and chain.steps and chain.end in (End.RUNS, End.SLEEPS) and not chain.guessed else None


def _links(case: Case, ranks: list[RankState]) -> list[Link]:
    chains = [chain for rank in ranks if (chain := _handed_on(case, rank))]
    if len(chains) == len(ranks):
        return links(chains)
    return [draft.at_their_activities(case, ranks)]


def _is_busy(case: Case, rank: RankState) -> bool:
    if rank.behind_its_device or rank.state == "engine":
        return rank.busy
    gets_on = rank.state == "blocked" and (_gets_on(rank) or _handed_on(case, rank))
    if rank.state not in ("running", "sleeping") and not gets_on:
        return False
    return not teardown_of(case, rank) and not (_may_spin_in_a_wait(rank) and _touches_a_tensor(case, rank))


def _gets_on(rank: RankState) -> bool:
    """Between two pieces of work, a rank may rest for a sample or two."""
    return rank.moved and not Case.is_settled(rank) and _changes(rank) > 1


def _changes(rank: RankState) -> int:
    places = [
        [(thread.stack, *thread.frame_digests) for thread in each.threads if thread.main] for each in rank.rank.samples
    ]
    return sum(before != after for before, after in pairwise(places))


def _may_spin_in_a_wait(rank: RankState) -> bool:
    """On a GPU, CPU time on one line is also what waiting for a stuck collective looks like."""
    on_one_line = rank.rank.uses_cuda and rank.work == "cpu" and rank.still_samples > 1
    gpu_is_idle = rank.last is not None and rank.last.gpu is not None and rank.last.gpu.kernel_percent == 0
    on_the_host = frameworks.host_tasks(rank.frames) or Role.DATA_LOADING in rank.roles
    return on_one_line and not gpu_is_idle and not on_the_host


def _touches_a_tensor(case: Case, rank: RankState) -> bool:
    """`if loss > limit:` and `print(loss)` wait for the device too."""
    words = re.findall(r"\w+", case.code.line_of(rank.frames[0]))
    return any(rank.variables[0][word].kind == "tensor" for word in words if word in rank.variables[0])


def _all_idle(case: Case, busy: list[RankState]) -> bool:
    """With nobody waiting, work is no hang, and a plain sleep is one only once it has outlasted the stall time."""
    stalled = timeouts.has_stalled(case)
    idle = all(rank.state == "sleeping" and not rank.busy and (rank.polls or stalled) for rank in busy)
    return idle and case.settled and len(busy) == len(case.readable)


def _confidence(case: Case, busy: list[RankState], waiting: list[RankState]) -> Confidence:
    if any(map(_may_spin_in_a_wait, busy)):
        return "low"
    accounted_for = case.sees_everything and len(busy) + len(waiting) == len(case.ranks)
    seen_for_long = all(case.is_settled(rank) or rank.busy or _changes(rank) > 1 for rank in busy)
    # A library that sleeps is retrying something, which is then the real cause.
    retries = any(rank.state == "sleeping" and not frameworks.is_user_code(rank.frames[0]) for rank in busy)
    return "high" if waiting and accounted_for and seen_for_long and not retries else "medium"


def _explanation(rank: RankState, others_wait: bool) -> str:
    if rank.work == "server":
        return "The job goes on when the server answers, unless a collective or the request times out first."
    if rank.polls and not rank.busy:
        return "The loop does no work, and ends only if something else changes what it looks at."
    if not others_wait:
        return "No rank waits for another, and none does any work."
    return draft.GOES_ON


def _evidence(rank: RankState) -> str:
    who = f"The working thread of {named([rank])}"
    if not Case.is_settled(rank):
        return f"{who} moved between samples, outside any collective."
    if _may_spin_in_a_wait(rank):
        return f"{who} uses the CPU on one line. A rank that waits for its GPU does too; `py-spy dump --native` tells."
    if rank.work:
        return f"{who} has been in one place for {rank.still_seconds:.0f} s or more, and {_SIGN_OF[rank.work]}."
    return f"{who} has done no work for {rank.quiet_seconds:.0f} s or more."


def _move_the_work(case: Case, rank: RankState) -> Fix:
    is_far = case.snapshot.reach or commands.is_from_inside(case.snapshot)
    watch = [f"hangdoc watch {commands.target(case.snapshot) if is_far else rank.rank.pid}"] if rank.rank.pid else []
    if rank.work == "server":
        title = "If this is too slow, send the server less at a time, or give it more workers or GPUs."
    elif Role.DATA_LOADING in rank.roles:
        title = "Make this rank's loading faster: more workers, or samples prepared before the job."
    elif "saving" in frameworks.host_tasks(rank.frames):
        title = "Save less often, or let every rank write its share with torch.distributed.checkpoint."
    else:
        title = "Do this work before the job starts, or share it among the ranks."
    detail = "This run may need nothing but time. To see whether it gets on:" if watch else ""
    return Fix(title, detail, "A step of its own, or a change to the code.", example=watch)


_LONG_SECONDS = 300  # half of the shortest default timeout
_AHEAD = Fix("Do that work before the job starts, or share it among the ranks.", "", "A separate step.")
_hint = Hints(ID, HOLDS_UP, [_AHEAD, longer_timeout_by()])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    if root.at is At.ABSENT and (ranks := held(case, root, Held.WORK)):
        task = next(iter(frameworks.host_tasks(ranks[0].frames)), "outside any known collective")
        yield _hint.of_ranks(case, Support.HINTED, ranks, task, "A second dump would show if it gets on.")
    elif (ranks := [rank for rank in case.readable if rank.state == "running" and not rank.phase]) and _make_way(case):
        yield _hint.of_ranks(case, Support.HINTED, ranks, "running", "A second dump would show if it gets on.")
    if waiting := [rank.id for rank in case.readable if _lets_rank_0_go_first(case, rank) and rank.id != "0"]:
        summary = f"{are(waiting)} waiting for the main process to do its part first."
        yield _hint(
            case, Support.HINTED, summary, ["0"], "With local_main_process_first(), that is each host's first rank."
        )
    if logs.events("exit-barrier") and not logs.has_a_network_error:
        summary = "The ranks of one host ended, and its launcher gave up waiting for the other hosts to end."
        yield _hint(case, Support.HINTED, summary, [], "Another host may still have been saving or evaluating.")
    elif gave_up_on_a_first_call(case):
        late = logs.ids_in("setup-timeout")
        summary = f"The ranks gave up waiting for {name_ranks(late) or 'another'} to begin their first collective."
        yield _hint(case, Support.HINTED, summary, late, "It may have been slow, stuck or dead.")
    is_awaited = logs.timed_out and without_a_stack(case, root)
    if (is_awaited or logs.events("store-timeout")) and not logs.timeout.seconds:
        for bar in (each for each in logs.last_bars if each.task == "data" and 0 < each.done != each.total):
            support = Support.SHOWN if bar.seconds >= _LONG_SECONDS else Support.POSSIBLE
            yield _hint(case, support, "The ranks gave up waiting while one prepared data.", absent(root), _where(bar))
    if is_awaited:
        yield from _before_the_timeout(case, root)
    if root.at is At.ABSENT and not any(rank.behind_its_device or rank.state == "idle" for rank in case.ranks):
        why = f"{sentence(name_ranks(root.ids))} may be slow, or stuck outside the collectives."
        yield _hint.of_a_wait(case, root, Support.POSSIBLE, why)


def _before_the_timeout(case: Case, root: Root) -> Iterator[Hint]:
    logs, waited = case.logs, case.logs.timeout
    is_rank_0 = absent(root) in ([], ["0"]) and "0" not in root.waiters
    at_a_barrier = is_a_barrier(Op(waited.operation, elements=waited.elements))
    for bar in (each for each in logs.last_bars if 0 < each.done != each.total and waited.seconds):
        # Its rounds cannot have needed the other ranks.
        alone = bar.task == "data" or (waited.sequence is not None and bar.done > waited.sequence)
        is_awaited, ran_throughout = bar.task != "other" and at_a_barrier, bar.seconds >= (waited.seconds or 0) / 2
        seen = _where(bar)
        if ran_throughout and (alone or is_awaited):
            yield _hint.of_a_wait(case, root, Support.SHOWN, f"{seen} That rank was slow, not stuck.")
        elif alone and is_awaited:  # a paste often shows the bar only as it began
            yield _hint.of_a_wait(case, root, Support.HINTED, seen)
    if logs.was_saving and is_rank_0:
        yield _hint.of_a_wait(
            case, root, Support.HINTED, "The save just before may have taken longer than the timeout."
        )
    elif logs.is_at_the_start and absent(root) == ["0"]:
        yield _hint.of_a_wait(case, root, Support.HINTED, "So early, rank 0 is often preparing data or downloading.")


def _where(bar: Bar) -> str:
    return f"A progress bar was at {bar.done} of {bar.total or 'more'} after {bar.seconds} s."


def _make_way(case: Case) -> bool:
    """Most ranks wait where a script lets one of them work first."""
    waiting = [rank for rank in case.ranks if rank.operation == "barrier" or Role.FILE_LOCK in rank.roles]
    return 2 * len(waiting) >= len(case.ranks)


def _lets_rank_0_go_first(case: Case, rank: RankState) -> bool:
    """The body of such a `with` is not beneath it on the stack, so this is its barrier."""
    names = (f"{frame.function} {case.code.line(frame.file, frame.line)}" for frame in rank.frames)
    is_entering = any(frame.function == "__enter__" for frame in rank.frames)
    return is_entering and any(map(pasted.LETS_RANK_0_GO_FIRST.search, names))
