"""Inside an engine that a rank waits for: which of its processes the others wait for."""

from __future__ import annotations

from dataclasses import dataclass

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
    mains = [host.main_of(each) for each in processes]
    found = [each for each in mains if each.process.title]
    found = found or [each for each in mains if engines.moves_weights(each.frames)]
    tops = [each for each in mains if each.process.server == each.process.pid and each.frames]
    found = found or (tops if any_may_receive else [])
    found.sort(key=lambda each: (is_a_core(each.process.title), each.process.title))
    return [_part(host, each) for each in found]


def _part(host: Host, main: Actor) -> Part:
    process, actor = main.process, main
    if process.state in STOPPED_STATES:
        return Part(main, Stance.OWN)
    if engines.idle_loop(main.frames) is not None:
        actor = next((each for each in host.threads_of(process) if Duty.STEP in engines.duties(each.frames)), main)
    spins = process.pid in host.behind_a_kernel
    stance = engines.stance(actor.frames, spins and actor.thread.state == "R")
    line = host.code.line(actor.frames[0].file, actor.frames[0].line) if actor.frames else None
    if stance is Stance.OWN and (waited := REQUEST_WAIT_IN_SOURCE.search(line or "")) and not waited["name"]:
        stance = engines.stance(actor.frames, is_behind_a_kernel=True)  # that wait has no frame either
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
