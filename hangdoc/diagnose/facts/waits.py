"""What each rank waits for, in the core's terms, and the graph of that."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.graph import WaitGraph
from hangdoc.diagnose.facts import requests
from hangdoc.diagnose.facts.calls import arguments_of, in_a_transfer, op_of
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.describe import in_order
from hangdoc.diagnose.facts.layout import in_a_schedule, mesh_of, pipeline_of, stage_of
from hangdoc.diagnose.facts.leaving import has_left_its_groups, teardown_of
from hangdoc.diagnose.facts.logged_ops import LAUNCHES
from hangdoc.diagnose.facts.logged_waits import attendance, is_loose, may_wait_unseen
from hangdoc.diagnose.facts.records import as_it_runs, name_of
from hangdoc.diagnose.facts.sides import place
from hangdoc.diagnose.facts.transfers import transfer_of
from hangdoc.diagnose.frameworks import rays_collective
from hangdoc.diagnose.model.ops import WORLD, Basis, Members, Op, RankFacts
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import OF_A_SHARDED_MODEL, Role
from hangdoc.evidence.mesh import Membership

_MAX_POSSIBLE_PEERS = 64


def wait_graph(case: Case) -> WaitGraph:
    return _of_the_job(case.whole.as_it_rests)


@once_per_case
def _of_the_job(case: Case) -> WaitGraph:
    if not case.is_of_files:
        return WaitGraph(_facts(case, rank) for rank in case.ranks)
    free = attendance(case).free
    unread = (RankFacts(id, basis=free[id]) for id in in_order(free.keys() - case.by_id.keys()))
    return WaitGraph([*(_from_files(case, rank) for rank in case.ranks), *unread])


def _from_files(case: Case, rank: RankState) -> RankFacts:
    seen, record = attendance(case), rank.record
    if rank.id in seen.free:
        facts = RankFacts(rank.id, rank.rank.rank, basis=seen.free[rank.id])
        facts.counts = {} if rank.behind_its_device else record.counts
    elif record.ops:
        op = seen.awaited_op(rank)
        facts = RankFacts(rank.id, rank.rank.rank, [(op, [seen.members(op)])], ops=record.ops, counts=record.counts)
        # NCCL's own log does not always tell its communicators apart, and some versions count transfers too.
        is_sure = (op.queue != LAUNCHES or case.logs.timed_out) and (not op.is_recorded or op.queue in record.counts)
        facts.basis = Basis.INFERRED if is_sure else Basis.GUESSED
        facts.may_have_issued_any = not op.is_recorded and op.on_device
    elif in_a_transfer(rank) and op_of(rank).peer is None and len(case.ranks) > _MAX_POSSIBLE_PEERS:
        facts = RankFacts(rank.id, rank.rank.rank, [(op_of(rank), [seen.any_free_peer])], basis=Basis.GUESSED)
    elif rank.waits and not is_loose(case, rank):
        facts = _facts(case, rank)
        facts.basis = min(facts.basis, Basis.INFERRED)
    else:
        return RankFacts(rank.id, rank.rank.rank, basis=Basis.GUESSED, counts=record.counts, may_have_issued_any=True)
    may_wait = rank.waits or teardown_of(case, rank) or may_wait_unseen(case, rank)
    if rank.readable and may_wait and rank.state != "rendezvous":
        facts.place = place(case, rank), tuple(frame for frame, _ in rank.user_frames)
    return facts


def _facts(case: Case, rank: RankState) -> RankFacts:
    record = rank.record
    facts = RankFacts(rank.id, rank.rank.rank, ops=list(record.ops), ended=record.ended, counts=record.counts)
    facts.has_left = has_left_its_groups(case, rank)
    if case.layout.has_stages:  # some versions count a stage's transfers among the collectives
        heads = {op.queue: op for op in reversed(record.ops) if not op.is_transfer}
        facts.ops, facts.ended = [op for op in record.ops if op.is_transfer or heads[op.queue] is op], []
    if not case.is_settled(rank) or not (rank.waits or _may_wait_in_backward(rank)):
        return facts
    on_the_host = _recorded_on_the_host(rank)
    awaited, facts.held_up = ([on_the_host], None) if on_the_host else requests.awaited(case, rank)
    if awaited:
        facts.needs = [(op, _possible_groups(case, rank, op)) for op in awaited if op in facts.ops]
        facts.basis = _basis_of_a_record(case, rank, awaited[0])
    else:
        op, facts.basis = _from_the_stack(case, rank)
        facts.ops.append(op)
        facts.needs = [(op, _possible_groups(case, rank, op))]
        facts.may_have_issued_any = rank.rank.uses_cuda and not record.is_whole
        facts.may_end = rank.state == "device" and facts.basis is not Basis.GUESSED
    return facts


def _is_blocked(rank: RankState) -> bool:
    """Asleep rules out a transfer in progress."""
    return rank.state == "collective" and rank.asleep


def _recorded_on_the_host(rank: RankState) -> Op | None:
    """The call on its stack is the last that it made. In backward it waits for DDP's oldest."""
    seen = op_of(rank)
    ops = [op for op in rank.record.ops if not op.on_device and seen.operation in (None, op.operation)]
    if rank.state != "collective" or not ops or seen.is_transfer or seen.may_be_a_transfer:
        return None
    return ops[-1] if arguments_of(rank) and seen.operation else ops[0]


def _basis_of_a_record(case: Case, rank: RankState, op: Op) -> Basis:
    if not op.on_device:
        return Basis.OBSERVED if _is_blocked(rank) else Basis.INFERRED
    # A small send ends before its receiver has got there, and only the card's load shows that that is still at work.
    load_is_known = rank.last is not None and rank.last.gpu is not None
    is_seen = requests.is_surely_awaited(case, rank, op) and (load_is_known or op.operation != "recv")
    return Basis.OBSERVED if is_seen else Basis.INFERRED


def _from_the_stack(case: Case, rank: RankState) -> tuple[Op, Basis]:
    op = op_of(rank)
    if op.operation is None and not rank.record.is_whole and (transfer := transfer_of(case, rank)):
        found = Op("send" if transfer.sends else "recv", peer=transfer.peer, is_transfer=True)
        return found, Basis.GUESSED if transfer.returned else Basis.INFERRED
    if not rank.rank.uses_cuda or rays_collective(rank.frames) is not None:
        return op, Basis.OBSERVED if _is_blocked(rank) else Basis.INFERRED
    # NCCL connects the ranks inside a first call. Any other call without an open op may be at work on the host.
    if rank.state == "collective" and rank.record.is_whole:
        if op.is_transfer:
            return replace(op, operation=None), Basis.OBSERVED
        own = [group for group in rank.rank.process_groups if op.group and name_of(group) == op.group]
        if own and not any(group.issued for group in own):
            return as_it_runs(replace(op, on_device=True)), Basis.OBSERVED
    return op, Basis.OBSERVED if Role.ZERO3_FETCH in rank.roles and not rank.record.is_whole else Basis.INFERRED


def _rests_in_backward(rank: RankState) -> bool:
    return frameworks.resting_role(rank.frames) is Role.AUTOGRAD


def _may_wait_in_backward(rank: RankState) -> bool:
    """DDP does, where no Python frame shows the collective."""
    return rank.state == "blocked" and _rests_in_backward(rank)


def _possible_groups(case: Case, rank: RankState, op: Op) -> list[Members]:
    layout = case.layout
    if op.is_transfer:
        return [_possible_peers(case, rank, op)]
    everyone = Members(layout.everyone, bool(case.dead), axis=layout.axis_through(rank, layout.everyone))
    if op.queue:
        team = layout.teams_by_queue[op.queue]
        return [everyone if team.is_the_job else _of_a_team(case, rank, team)]
    if op.members:
        ids = layout.in_sight(op.members)
        return [Members(ids, not set(case.dead).isdisjoint(op.members), axis=layout.axis_through(rank, ids))]
    if op.group == WORLD:
        return [everyone]
    in_ddp = _rests_in_backward(rank) and any(replica.kind == "ddp" for replica in rank.rank.replicas)
    sharers = mesh_of(rank).sharers if rank.state != "device" and (in_ddp or rank.roles & OF_A_SHARDED_MODEL) else None
    if sharers:
        return [_of_a_team(case, rank, sharers)]
    # Without its list of groups, the call may be of itself and any other rank.
    unlisted = [] if rank.rank.mesh or not layout.is_divided else [Members(frozenset([rank.id]), bool(case.dead))]
    return [
        *(_of_a_team(case, rank, team) for team in mesh_of(rank).teams),
        replace(everyone, likely=frozenset()),
        *unlisted,
    ]


def _of_a_team(case: Case, rank: RankState, team: Membership) -> Members:
    ids = case.layout.members(team)
    return Members(ids, _has_lost_one(case, team), axis=case.layout.axis_through(rank, ids))


def _has_lost_one(case: Case, team: Membership) -> bool:
    return bool(case.dead) and not case.snapshot.crowds and len(case.layout.members(team)) < team.size


def _possible_peers(case: Case, rank: RankState, op: Op) -> Members:
    layout, pipeline = case.layout, pipeline_of(rank)
    stages = layout.members(pipeline.team) if pipeline else frozenset()
    if op.peer is not None:
        possible = layout.in_sight([op.peer])
        has_lost_one, has_unseen = op.peer in case.dead, not possible
    elif pipeline and in_a_schedule(rank):
        possible = stages - {rank.id}
        has_lost_one, has_unseen = _has_lost_one(case, pipeline.team), len(stages) < pipeline.team.size
    else:
        possible = (layout.in_sight(op.members) if op.members else layout.everyone) - {rank.id}
        has_lost_one, has_unseen = any(map(op.includes, case.dead)), not (op.members or case.sees_everything)
    if not (pipeline and possible <= stages):
        return Members(possible, has_lost_one, has_unseen)
    # A stage's request does not name its peer. That is a stage next to it, but for skips and loops.
    beside = (id for id in possible if stage_of(case.by_id[id]) in (pipeline.index - 1, pipeline.index + 1))
    return Members(possible, has_lost_one, has_unseen, pipeline.name, frozenset(beside))
