"""Inside a companion: which of its threads has the rank's request, and which only wait for the next."""

from __future__ import annotations

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.local.actors import Actor, Host
from hangdoc.diagnose.facts.pauses import (
    goes_on_for_ever,
    is_in_a_servers_loop,
    looks_for_requests,
    only_polls,
    pauses_in_its_loop,
)
from hangdoc.diagnose.facts.work import Interval
from hangdoc.diagnose.frameworks.python import HOUSEKEEPER
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.evidence.host import Peer, Process


def all_await_servers(case: Case) -> bool:
    """Then no rank waits for another, and the job waits all the same."""
    return case.settled and all(_awaits_a_server(case, rank) for rank in case.ranks)


def _awaits_a_server(case: Case, rank: RankState) -> bool:
    if rank.work == "server":
        return True
    if not (rank.last and rank.last.companions) or rank.waits or rank.work not in (None, "receiving"):
        return False
    return any(each.waiters for each in Interval(case.snapshot, rank.last, rank.last).awaited_companions)


def behind_the_sockets(host: Host, actor: Actor) -> list[Process]:
    """A server's own clients are not among them: it waits on those whenever it has nothing to do."""
    if actor.channel and actor.channel.to_store:
        return []
    pids = dict.fromkeys(peer.pid for peer in actor.thread.peers if peer.serves or not actor.process.server)
    return [host.processes[pid] for pid in pids if pid in host.processes and host.processes[pid].server]


def may_await_another(actor: Actor) -> bool:
    """An event loop also watches the idle connections that its clients keep for later."""
    address = actor.channel.peer if actor.channel else None
    return address is not None and address not in {peer.address for peer in actor.thread.peers}


def handlers(host: Host, server: Process, peers: list[Peer]) -> tuple[list[Actor], bool]:
    """The threads that may have the request, and whether that is certain."""
    threads = host.threads_of(server)
    if server.pid in host.working:
        at_work = [each for each in threads if is_at_work(host, each)]
        return sorted(at_work, key=lambda each: (each.thread.state != "R", not each.user_frames))[:1], True
    # One blocked callback holds up all of an event loop's requests.
    if blocked := [each for each in threads if _blocks_its_loop(each)]:
        return blocked, True
    ours = {peer.connection for peer in peers if peer.pid == server.pid}
    holding = [each for each in threads if ours.intersection(each.thread.connections) and not awaits_requests(each)]
    if holding:
        return [each for each in holding if each.user_frames] or holding, True  # not the task that only awaits it
    occupied = [each for each in threads if is_occupied(host, each)]
    occupied = [each for each in occupied if each.user_frames] or occupied
    if None in ours and (accepting := [each for each in occupied if each.thread.main]):
        return accepting, not any(map(awaits_requests, threads))
    return occupied, len(threads) == 1 and bool(ours)


def is_at_work(host: Host, actor: Actor) -> bool:
    """If no thread of a working process was caught at it, its likeliest one stands for it."""
    if actor.process.pid not in host.working:
        return False
    threads = host.threads_of(actor.process)
    caught = [each for each in threads if each.thread.ident in host.stirring]
    caught = caught or [each for each in threads if each.thread.state == "R" and not awaits_requests(each)]
    return actor in (caught or [each for each in threads if is_occupied(host, each)] or [host.main_of(actor.process)])


def spins(host: Host, actor: Actor) -> bool:
    waits = only_polls(host.snapshot, actor.frames) or actor.process.pid in host.behind_a_kernel
    return actor.thread.state == "R" and waits


def awaits_requests(actor: Actor) -> bool:
    if actor.call and actor.call.action == "accept":
        return True
    if actor.channel and actor.channel.zeromq and not actor.is_in(Role.EVENT_LOOP, 3):
        # An engine process may be the one that connects, to its own front end.
        return not any(peer.serves and peer.pid != actor.process.server for peer in actor.thread.peers)
    return is_in_a_servers_loop(actor.frames)


def is_occupied(host: Host, actor: Actor) -> bool:
    """Neither idle, nor a heartbeat, nor in the loop that takes the next piece of work."""
    if not actor.caller or actor.process.idle or awaits_requests(actor) or _is_a_heartbeat(host, actor):
        return False
    if looks_for_requests(host.snapshot, actor.frames) or any(HOUSEKEEPER.match(each.file) for each in actor.frames):
        return False
    takes_work = actor.frames[0].function != "sleep" and any(
        frame.function in ("get", "recv") and frameworks.origin(frame) == "stdlib" for frame in actor.frames[:5]
    )
    return not (takes_work and (not actor.user_frames or goes_on_for_ever(host.snapshot, actor.frames)))


def may_help(host: Host, actor: Actor) -> bool:
    """The thread that accepts requests will not release one that is stuck."""
    return not (actor.thread.is_a_task or awaits_requests(actor) or _is_a_heartbeat(host, actor))


def _is_a_heartbeat(host: Host, actor: Actor) -> bool:
    call = actor.call
    if call:
        pauses = call.action == "sleep" or (call.action == "futex" and call.timed)
    else:
        pauses = any(pauses_in_its_loop(host.snapshot, frame) for frame in actor.frames[:1])
    pauses = pauses or (actor.thread.is_a_task and actor.frames[0].function == "sleep")
    return pauses and (not actor.user_frames or goes_on_for_ever(host.snapshot, actor.frames))


def _blocks_its_loop(actor: Actor) -> bool:
    in_a_callback = any(
        frame.function == "_run" and frame.file.endswith("/asyncio/events.py") for frame in actor.frames
    )
    return in_a_callback and actor.is_in(Role.EVENT_LOOP) and actor.thread.state != "R"
