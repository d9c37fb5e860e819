"""Rests that time alone does not turn into a hang: what is awaited is at work, out of sight, or a request."""

from __future__ import annotations

from hangdoc.diagnose.facts import engines, other_callers
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.local import servers
from hangdoc.diagnose.facts.local.wait_chain import End, WaitChain, wait_chains
from hangdoc.diagnose.facts.work import Interval
from hangdoc.diagnose.model.engines import Stance
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import TRAINING


def work_elsewhere(case: Case, stall_seconds: float) -> str | None:
    """Within the stall time, where a wait may lead although nothing shows that it does."""
    for rank, thread in other_callers.free_threads(case) if case.all_wait else ():
        if Interval(case.snapshot, rank.rank.samples[0], rank.rank.samples[-1]).computes_in(thread):
            return f"Another thread of {named([rank])} is at work, and may yet make the missing call."
    held = {rank.id for rank in held_up(case, [])}
    apart = [rank for rank in case.ranks if rank.id not in held and rank.state != "stopped" and not case.is_an_engine]
    for sibling in case.snapshot.siblings:
        # One job waits for another only by polling for what that leaves, such as a checkpoint.
        waiting = [rank for rank in apart if rank.polls or not sibling.is_a_rank]
        waiting += [rank for rank in case.ranks if rank.state == "weights" and not _has_a_stuck_worker(case)]
        if waiting and sibling.quiet_seconds < stall_seconds:
            return f"{sentence(named(waiting))} may be waiting for process {sibling.pid}, which is at work."
    return None


def may_be_meant(case: Case) -> str | None:
    """A wait that only an explicit --stall makes a hang."""
    if case.all_wait and other_callers.with_outsiders(case):
        return other_callers.doubt(case)
    if case.is_an_engine:
        if any(rank.state == "weights" for rank in case.ranks) and not _has_a_stuck_worker(case):
            return "The engine waits for a trainer's weights, which may yet come."
    elif len(case.ranks) == 1 == (case.snapshot.world_size or 1) and not _trains(case.ranks[0]):
        return "This process is no rank of a distributed job, so it may be idle on purpose."
    for chain in wait_chains(case):
        who = sentence(named([chain.rank]))
        if chain.rank.state == "engine" and not any(actor.process.title for actor in chain.actors) and not chain.asks:
            return f"{who} waits in a weight sync, whose other members may yet come."
        if _leads_out_of_sight(chain):
            return f"{who} waits on a connection to a process that hangdoc cannot see, which may be at work."
        if _serves(chain):
            return f"{who} waits for a request or an event, as an idle server does."
    return None


def _has_a_stuck_worker(case: Case) -> bool:
    return Stance.OWN in map(engines.stance_of, case.ranks)


def _trains(rank: RankState) -> bool:
    return bool(rank.rank.process_groups) or not rank.roles.isdisjoint(TRAINING)


def _serves(chain: WaitChain) -> bool:
    """Not a server that the rank has asked: its idling is no answer. Nor a pool's worker, which has no clients."""
    last = chain.last
    listens = last.call is not None and last.call.action == "accept"
    loops = any(frame.function in ("serve_forever", "handle_request") for frame in last.frames[:3])
    in_an_event_loop = servers.awaits_requests(last) and not (last.call and last.call.action == "futex")
    return not chain.to_a_server and (listens or loops or in_an_event_loop)


def _leads_out_of_sight(chain: WaitChain) -> bool:
    channel = chain.last.channel
    return chain.end is End.IO and channel is not None and channel.kind in ("tcp", "socket") and not channel.to_store
