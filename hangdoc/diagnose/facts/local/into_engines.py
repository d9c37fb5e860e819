"""Inside an engine that a rank waits for: which of its processes the others wait for."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoc.diagnose.facts.local import servers
from hangdoc.diagnose.facts.local.actors import Actor, Host
from hangdoc.diagnose.frameworks import engines
from hangdoc.diagnose.frameworks.names import REQUEST_WAIT_IN_SOURCE
from hangdoc.diagnose.model.engines import Duty, Stance
from hangdoc.evidence.engine import is_a_core
from hangdoc.evidence.host import STOPPED_STATES, Process


@dataclass(frozen=True)
class Part:
    actor: Actor
    stance: Stance


def parts(host: Host, processes: list[Process], any_may_receive: bool = False) -> list[Part]:
    """The workers first. Where none has a title, those that are taking weights, or else all that `any_may_receive`."""
    if titled := [each for each in processes if each.title]:
        titled.sort(key=lambda each: (is_a_core(each.title), each.title))
        return _without_idle_replicas([_of_an_engine(host, each) for each in titled])
    found = [_of_a_receiver(host, each) for each in processes if host.main_of(each).frames]
    tops = [each for each in found if each.actor.process.server == each.actor.process.pid]
    return [each for each in found if engines.moves_weights(each.actor.frames)] or (tops if any_may_receive else [])


def _without_idle_replicas(found: list[Part]) -> list[Part]:
    """Each of vLLM's has a core of its own."""

    def core_of(part: Part) -> int | None:
        process = part.actor.process
        return process.pid if is_a_core(process.title) else process.parent

    with_work = {core_of(each) for each in found if each.stance is not Stance.IDLE}
    return [each for each in found if core_of(each) in with_work] or found


def _of_an_engine(host: Host, process: Process) -> Part:
    actor = host.main_of(process)
    if engines.idle_loop(actor.frames) is not None:
        actor = next((each for each in host.threads_of(process) if Duty.STEP in engines.duties(each.frames)), actor)
    return _part(host, actor)


def _of_a_receiver(host: Host, process: Process) -> Part:
    """A server takes the weights on the thread of the request."""
    threads = [each for each in host.threads_of(process) if each.frames and not each.thread.is_a_task]
    found = [_part(host, each) for each in threads]
    if receiving := [each for each in found if each.stance is Stance.AWAITS_WEIGHTS]:
        return receiving[0]
    main = host.main_of(process)
    if process.state in STOPPED_STATES or not servers.awaits_requests(main):
        return _part(host, main)
    occupied = [each for each in found if each.actor.user_frames and servers.is_occupied(host, each.actor)]
    return max(occupied, key=lambda each: bool(each.actor.thread.connections), default=Part(main, Stance.IDLE))


def _part(host: Host, actor: Actor) -> Part:
    if actor.process.state in STOPPED_STATES:
        return Part(actor, Stance.OWN)
    spins = actor.process.pid in host.behind_a_kernel
    stance = engines.stance(actor.frames, spins and actor.thread.state == "R")
    line = host.code.line(actor.frames[0].file, actor.frames[0].line) if actor.frames else None
    if stance is Stance.OWN and (waited := REQUEST_WAIT_IN_SOURCE.search(line or "")) and not waited["name"]:
        receives = "broadcast(" in (line or "") and Duty.STEP not in engines.duties(actor.frames)  # with no frame
        stance = Stance.AWAITS_WEIGHTS if receives else Stance.AWAITS_PEERS
    return Part(actor, Stance.AWAITS_PEERS if spins and stance is Stance.IDLE else stance)


def awaited(found: list[Part]) -> list[Part]:
    """Those at the end of the engine's waits. An idle worker is one only if the others have work in hand."""
    workers = [each for each in found if not is_a_core(each.actor.process.title)] or found
    for among, stance in (
        (workers, Stance.OWN),
        (found, Stance.OWN),
        (workers, Stance.IDLE),
        (workers, Stance.AWAITS_WEIGHTS),
    ):
        if chosen := [each for each in among if each.stance is stance]:
            return chosen
    return workers


def is_idle(found: list[Part]) -> bool:
    return all(each.stance is Stance.IDLE for each in found)
