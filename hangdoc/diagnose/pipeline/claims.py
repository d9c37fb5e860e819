"""What a live job's facts say for the verdict, and what casts doubt on a hang.

All ranks in one collective, a wait on the device with no call open, and on a GPU different stacks alone are no proof: a
slow step looks the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from hangdoc.diagnose.core import match, verdict
from hangdoc.diagnose.core.verdict import PROOFS, Claim, Doubt, Ground
from hangdoc.diagnose.facts import other_callers, patience, ray, timeouts
from hangdoc.diagnose.facts.calls import in_a_transfer
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, sentence, verb
from hangdoc.diagnose.facts.fsdp import fsdp_divergence
from hangdoc.diagnose.facts.held_up import all_held, held_up
from hangdoc.diagnose.facts.layout import takes_its_turn
from hangdoc.diagnose.facts.leaving import has_returned
from hangdoc.diagnose.facts.links import cut_links
from hangdoc.diagnose.facts.local.lock_holders import behind_a_working_holder, behind_an_awaited_rank
from hangdoc.diagnose.facts.local.servers import all_await_servers
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import stackless
from hangdoc.diagnose.findings.engines import awaited_senders
from hangdoc.diagnose.frameworks import build_in
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.pipeline import pace
from hangdoc.diagnose.pipeline.cluster import apart
from hangdoc.evidence.ranges import name_ranks

# torchrun gives the other ranks 30 seconds to end before it starts them all again.
_RESTART_SECONDS = 45.0
_DIFFERENCES = {"group": "groups", "elements": "sizes", "dtype": "dtypes", "root": "roots"}


def decide(case: Case) -> Claim:
    claims = [*apart.claims(case), *_proofs(case), *_by_time(case), *stackless.claims(case), *ray.claims(case)]
    if case.is_an_idle_engine:
        idle = Claim(Ground.AWAITED, "The engine is idle, which is healthy: it has no request in hand.")
        claims = [idle] if case.settled or not any(rank.moved for rank in case.ranks) else []
    if case.suspended:
        claims.append(Claim(Ground.NOT_OF_NOW, "Every rank is stopped: the job is suspended, not hung."))
    if case.readable:
        claims += [*pace.claims(case), *_waits(case), Claim(Ground.REST, _why_undecided(case))]
    return verdict.decide(claims, partial(_doubts, case))


def is_proven(case: Case) -> bool:
    return decide(case).ground in PROOFS


def may_be_proven(case: Case) -> bool:
    """Whether a close look could find a proof, if the ranks stay where they are."""
    has_zero3 = any(rank.last and "modules_entered" in rank.last.counters for rank in case.ranks)
    has_ops = any(
        in_a_transfer(rank) or any(each.has_an_open_call for each in rank.rank.process_groups) for rank in case.ranks
    )
    all_wait = all(rank.waits or rank.roles & {Role.TEARDOWN} or rank.state == "idle" for rank in case.readable)
    is_telling = (
        has_zero3 or (has_ops and not any(rank.busy for rank in case.ranks)) or bool(case.dead) or len(case.groups) > 1
    )
    return all_wait and is_telling and any(rank.waits for rank in case.readable)


def _all_rest_for_each_other(case: Case) -> bool:
    if not case.settled:
        return False
    graph = wait_graph(case)
    return bool(graph.waits) and all(rank.id in graph.waits or graph.ranks[rank.id].has_left for rank in case.readable)


def _proofs(case: Case) -> Iterator[Claim]:
    for peers in case.sharing_a_model if case.all_wait else ():
        if reason := _in_a_model(peers):
            yield Claim(Ground.DIVERGENCE, reason)
    if _all_rest_for_each_other(case) and not any(rank.busy for rank in case.ranks):
        if reason := _among_the_ops(case):
            yield Claim(Ground.DEADLOCK, reason)
        elif case.all_wait and (other_callers.with_outsiders(case) or ray.may_await_outsiders(case)):
            yield Claim(Ground.AWAITED, other_callers.doubt(case) or "")


def _in_a_model(peers: Case) -> str | None:
    if peers.zero3_divergence:
        return "ZeRO-3's own state shows that the ranks took different paths through the model."
    if peers.generation and peers.generation.proven:
        return "Some ranks wait for weights in generate(), and the others are in a later collective."
    if (parted := fsdp_divergence(peers)) and parted.skip.in_state and all_held(peers):
        return "FSDP's own state shows that the ranks took different paths through the model."
    return None


def _among_the_ops(case: Case) -> str | None:
    graph = wait_graph(case)
    if graph.abandoned and case.dead:
        return f"The ranks wait in collectives, and {name_ranks(case.dead)} no longer run{'s' * (len(case.dead) == 1)}."
    if graph.abandoned:
        left = [rank for rank in case.ranks if rank.id in graph.left]
        how = (
            "returned from the training function"
            if has_returned(case, left[0])
            else "begun to destroy the process group"
        )
        return f"{sentence(named(left))} {verb(left, 'has', 'have')} {how}, and the others are in a collective."
    if not graph.deadlocks:
        return None
    knot = [case.by_id[id] for id in graph.deadlocks[0]]
    ops = [graph.waits[rank.id].op for rank in knot]
    ops = [op for op, _ in found.sides] if (found := graph.mismatches.get(ops[0].queue)) else ops
    in_collectives = f"Every rank is blocked in a collective{', on its GPU' * ops[0].on_device}"
    if case.layout.is_divided and not found:
        return f"Every rank is blocked, and {named(knot)} wait for each other."
    if unanswered := [rank for rank in knot if graph.waits[rank.id].op.is_transfer]:
        return f"Every rank is blocked, and none is in the call that would answer {named(unanswered)}."
    differences = match.all_differences(ops, by_name=True)
    if "operation" in differences:
        names = sorted({op.operation for op in ops if op.operation})
        return f"{in_collectives}, and they do not match: {', '.join(names)}."
    if differences:
        return f"{in_collectives}, and they differ in their {_DIFFERENCES[differences[0]]}."
    return f"Every rank is blocked, and {named(knot)} wait for each other."


def _by_time(case: Case) -> Iterator[Claim]:
    seconds, timeout = timeouts.stall_seconds(case), timeouts.in_force(case)
    if case.quiet_seconds >= seconds and all(map(case.is_settled, case.ranks)):
        its_own = f" The job's own collective timeout is {timeout:g} s." if timeout < math.inf else ""
        if (limit := timeouts.of_the_engine(case)) < timeout:
            its_own = f" The engine's own limit for a step is {limit:g} s."
        yield Claim(Ground.STALL, f"Nothing has moved for the stall time of {seconds:g} s.{its_own}")


def _doubts(case: Case, ground: Ground) -> Iterator[Doubt]:
    """All that keeps a job from being called hung on this ground."""
    by_time, has_consent = ground is Ground.STALL, case.snapshot.stall_seconds is not None
    is_traced = any(rank.last and rank.last.traced for rank in case.ranks)
    if is_traced and not (by_time and has_consent):
        yield Doubt()
    if ground is Ground.DEADLOCK and case.readable:
        may_restart = case.dead and case.snapshot.may_restart and case.quiet_seconds < _RESTART_SECONDS
        # A cut link leaves ranks in different calls, and may mend.
        if may_restart or not case.sees_everything or (not case.dead and cut_links(case)):
            yield Doubt()
    if ground in PROOFS and case.all_wait and (reason := other_callers.doubt(case)):
        yield Doubt(reason)
    if not by_time:
        return
    seconds = timeouts.stall_seconds(case)
    if any(map(_output_is_full, case.ranks)) or ray.forbids_hung_by_time(case, seconds):
        yield Doubt()
    if not has_consent and (not case.sees_everything or any(rank.state == "prompt" for rank in case.ranks)):
        yield Doubt()
    if any(claim.ground is Ground.COUNTS_GROW for claim in stackless.claims(case)):
        yield Doubt()
    if reason := patience.work_elsewhere(case, seconds) or (None if has_consent else patience.may_be_meant(case)):
        yield Doubt(reason)


def _output_is_full(rank: RankState) -> bool:
    if rank.last is None:
        return False
    return "pipe_write" in rank.last.kernel_wait if rank.last.output_blocked is None else rank.last.output_blocked


def _waits(case: Case) -> Iterator[Claim]:
    ranks, waiting = case.readable, case.waiting
    if locked_out := behind_a_working_holder(case):
        yield Claim(Ground.AWAITED_WORK, f"The process that holds the lock file of {named(locked_out)} is at work.")
    # DDP waits inside backward, where no Python frame shows the collective.
    in_any_wait = held_up(case, [])
    held = {rank.id for rank in (waiting if waiting and len(in_any_wait) == len(case.ranks) else in_any_wait)}
    held |= {rank.id for rank in behind_an_awaited_rank(case)}
    awaited = [rank for rank in case.ranks if not rank.waits and rank.id not in held]
    if held and awaited and takes_its_turn(awaited, case.ranks):
        yield Claim(Ground.AWAITED, f"A pipeline's stages take turns, and the work is with {named(awaited)}.")
    if held and awaited and all(rank.state != "unknown" for rank in awaited):
        who = f"{name_ranks(rank.id for rank in awaited)} ({activities(case, awaited)})"
        yield Claim(Ground.AWAITED, f"The other ranks wait for {who}, which may yet come.")
    if case.settled and all(Role.FILE_LOCK in rank.roles for rank in ranks):
        yield Claim(
            Ground.AWAITED, "Every rank in sight waits for a lock file. That counts as a hang after the stall time."
        )
    if case.settled and all(rank.state == "engine" for rank in ranks):
        yield Claim(Ground.AWAITED, "Every rank in sight waits for an engine, which may yet answer.")
    if case.settled and (senders := awaited_senders(case)):
        yield Claim(Ground.AWAITED, f"An engine waits for weights from {named(senders)}, which may yet come.")
    if case.settled and case.is_an_engine and any(rank.state != "idle" for rank in ranks):
        yield Claim(Ground.AWAITED, "The engine has work in hand, and finished no step while hangdoc looked.")
    if all_await_servers(case):
        yield Claim(Ground.AWAITED, "Every rank in sight waits for a server on its host, which may yet answer.")
    if compiling := [rank for rank in ranks if rank.busy and case.is_settled(rank) and build_in(rank.frames)]:
        yield Claim(Ground.AWAITED, f"The job waits for the compiler of {named(compiling)}, which is at work.")
    if not waiting and any(rank.moved for rank in ranks):
        yield Claim(Ground.MOTION, "The job moved while hangdoc looked.")
    if held and not case.sees_everything and not case.snapshot.only_rank_asked_for:
        yield Claim(Ground.UNSEEN, "The ranks in sight wait, perhaps for one that hangdoc cannot see.")


def _why_undecided(case: Case) -> str:
    works = any(rank.busy for rank in case.readable)
    if case.snapshot.only_rank_asked_for:
        return "This rank did not move, but one rank cannot show whether its job hangs."
    if case.all_wait and works:
        return "Every rank waits, but a GPU works or data arrives. A slow step looks like this."
    if case.all_wait:
        return "Every rank waits, but nothing proves that they will wait for ever. A slow step looks the same."
    if case.waiting:
        return "Some ranks wait, and the others stopped moving only just now."
    if works:
        return "The job works, but stayed on one line. A long call looks like this."
    return "Nothing moved while hangdoc looked, but no rank waits for another."
