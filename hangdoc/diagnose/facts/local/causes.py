"""Which kind of trouble a trail shows. It has at most one, so that no two signatures tell of the same wait."""

from __future__ import annotations

import ast
from enum import Enum, auto

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.local.wait_chain import End, Trail, Wait, awaits_a_batch, trails
from hangdoc.diagnose.frameworks.frames import build_in
from hangdoc.diagnose.frameworks.python import COMPILER_PROGRAM
from hangdoc.diagnose.model.roles import Role


class Cause(Enum):
    LOCK_FILE = auto()
    THREADS = auto()
    LOADER = auto()
    COMPILER = auto()
    IO = auto()


def trails_to(case: Case, cause: Cause) -> list[Trail]:
    return [trail for trail in trails(case) if cause_of(trail) is cause]


def cause_of(trail: Trail) -> Cause | None:
    if trail.to_a_server:
        if trail.rank.busy or trail.end is End.RUNS:
            return None
        return Cause.LOADER if awaits_a_batch(trail.host.start) else Cause.IO
    if trail.end is End.LOCK_FILE:
        return Cause.LOCK_FILE
    if compilers(trail) or any(build_in(actor.frames) for actor in trail.actors):
        return Cause.COMPILER
    if trail.worker and trail.rank.work == "child" and retries(trail):
        return Cause.LOADER
    # What a companion does ends no wait of the rank's threads for each other.
    is_busy = trail.rank.busy and not (trail.rank.work == "server" and trail.end in (End.CYCLE, End.FORKED_LOCK))
    if is_busy or trail.end is End.RUNS:
        return None
    if trail.end is End.FORKED_LOCK:
        return Cause.THREADS
    if trail.awaits_a_batch:
        return Cause.LOADER
    if trail.end is End.CYCLE or (trail.end is End.ABANDONED and not trail.left_the_rank):
        return Cause.THREADS
    return Cause.IO if _is_io(trail) else None


def retries(trail: Trail) -> bool:
    """It sleeps after an error, in a loop. Its tries look like work."""
    frame = trail.last.own_frame
    scope = trail.host.code.scope_of(frame) if frame and trail.end is End.SLEEPS else None
    around = scope.statements_around(frame.line) if scope and frame else []
    if not (scope and any(isinstance(statement, ast.While | ast.For) for statement in around)):
        return False
    if any(isinstance(node, ast.ExceptHandler) for node in scope.above(around[-1])):
        return True
    attempts = (each for each in scope.block_of(around[-1]) if isinstance(each, ast.Try) and each.handlers)
    return any(isinstance(attempt.body[-1], ast.Return | ast.Break) for attempt in attempts)


def _is_io(trail: Trail) -> bool:
    if any(step.wait is Wait.CHILD for step in trail.steps) or trail.end is End.IDLE_CHILDREN:
        return True
    if trail.end is End.IO:
        return not (trail.last.channel and trail.last.channel.to_store)
    return trail.last.is_in(Role.CHILD_WAIT, 2)


def compilers(trail: Trail) -> list[str]:
    """The programs among the awaited children, and beneath the last of them."""
    awaited = [step.awaited.process for step in trail.steps if step.wait is Wait.CHILD]
    awaited += trail.host.beneath(awaited[-1]) if awaited else []
    return list(dict.fromkeys(each.name for each in awaited if COMPILER_PROGRAM.fullmatch(each.name)))
