"""What makes two ranks alike. Each host works that out for its own, so the cost does not add up."""

from __future__ import annotations

import hashlib
from collections.abc import Collection

from hangdoc.diagnose.facts.calls import op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.layout import stage_of
from hangdoc.diagnose.facts.leaving import life_of, teardown_of
from hangdoc.diagnose.facts.local.actors import present_look
from hangdoc.diagnose.facts.local.lock_holders import awaited_lock, holding_rank
from hangdoc.diagnose.facts.profiles import profiles
from hangdoc.diagnose.model.rank import RankState
from hangdoc.evidence.history import OF_ONE_SIZE
from hangdoc.evidence.host import HostThread
from hangdoc.evidence.hosts import Entry, Roster
from hangdoc.evidence.snapshot import Snapshot

_SMALL_GROUP = 16


def roster_of(snapshot: Snapshot, foreign: Collection[int | None] = ()) -> Roster:
    """`foreign` are PIDs."""
    case = Case(snapshot)
    holders = (holding_rank(case, rank, awaited_lock(case, rank)) for rank in case.awaited)
    holding = {holder.id for holder in holders if holder}
    paces = {each.rank.id: (round(each.waiting, 1), each.is_throttled) for each in profiles(case)}
    entries = []
    for rank in case.ranks:
        members, own = op_of(rank).members or (), rank.rank
        traits = (_place(case, rank), _call(rank), _life(case, rank), _waits(rank), _history(case, rank))
        likeness = hashlib.blake2b(
            repr((traits, rank.id in holding, paces.get(rank.id))).encode(errors="replace"), digest_size=8
        )
        partners = list(members) if len(members) <= _SMALL_GROUP else []
        entries.append(Entry(own.id, own.rank, own.pid, likeness.hexdigest(), partners, own.pid in foreign))
    lives = [life_of(rank) for rank in case.ranks]
    return Roster(
        entries,
        snapshot.world_size,
        case.dead,
        sorted({address for life in lives for address in life.addresses}),
        sorted({each.peer_address for life in lives for each in life.unanswered or ()}),
    )


def _place(case: Case, rank: RankState) -> object:
    """Of the variables, what they are. Their numbers and shapes differ among healthy ranks."""
    own, last = rank.rank, rank.last
    stacks = last and [
        thread.stack for thread in last.threads if case.snapshot.stacks[thread.stack][:1] == rank.frames[:1]
    ]
    kinds = [
        (name, value.kind, value.path, value.scalar if value.kind in ("bool", "str") else None)
        for _, variables in rank.user_frames
        for name, value in variables.items()
    ]
    motion = (rank.state, case.is_settled(rank), rank.moved, rank.work, rank.asleep, rank.polls, case.steps_of(rank))
    kernel = last and (last.counters, last.traced, last.output_blocked, last.any_thread_in_disk_wait)
    role = stage_of(rank), op_of(rank).operation
    return stacks, kinds, motion, kernel, own.source, own.problem, own.uses_cuda, own.zero3, own.replicas, role


def _call(rank: RankState) -> object:
    """A group counts by its size, or each tensor-parallel group would be a crowd. A cycle needs all its ranks."""
    call = op_of(rank)
    alone = rank.id if rank.operation in ("send", "recv") or rank.rank.rank is None else None
    root = call.members.index(call.root) if call.members and call.root in call.members else call.root
    # Like groups count alike, whatever their names.
    opened = [(op.operation, op.sequence, op.elements, op.frames, op.is_transfer and rank.id) for op in rank.record.ops]
    counts = [(count.issued, count.completed) for count in rank.record.counts.values()]
    return call.operation, len(call.members or ()), call.elements, call.dtype, root, alone, opened, counts


def _life(case: Case, rank: RankState) -> object:
    life = life_of(rank)
    meeting = life.meeting and (
        life.meeting.address,
        life.meeting.port,
        life.meeting.world_size,
        life.meeting.connection,
    )
    return (
        life.error and (life.error.type, life.error.traceback, life.error.state),
        life.stop and (life.stop.by, life.stop.signal),
        meeting,
        sorted({each.peer_address for each in life.unanswered or ()}),
        [each.frames for each in life.lingerers],
        teardown_of(case, rank),
        life.nccl_settings,
        [(fault.kind, fault.xid) for device in rank.rank.devices for fault in device.faults],
    )


def _waits(rank: RankState) -> object:
    look = None if rank.waits else present_look(rank)
    return look and [(process.state, list(map(_wait, process.threads))) for process in look.processes]


def _wait(thread: HostThread) -> object:
    channel, lock = thread.call and thread.call.channel, thread.lock_file
    return (
        thread.stack,
        thread.call and thread.call.action,
        channel and (channel.kind, channel.path, channel.peer),
        lock and (lock.path, lock.exists, [holder.works for holder in lock.holders]),
    )


def _history(case: Case, rank: RankState) -> object:
    if not (history := rank.rank.history):
        return None
    groups: dict[str, int] = {}
    sites, routes = case.snapshot.sites, case.snapshot.routes
    calls = [
        (
            groups.setdefault(call.group, len(groups)),
            call.number,
            call.operation,
            call.elements if call.operation in OF_ONE_SIZE else None,
            call.site is not None and (sites[call.site].file, sites[call.site].line),
        )
        for call in history.calls
    ]
    return calls, [(each.model, each.number, each.ended, routes[each.route].modules) for each in history.passes]
