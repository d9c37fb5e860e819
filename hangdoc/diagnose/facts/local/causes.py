"""Which kind of trouble a chain shows. It has at most one, so that no two signatures tell of the same wait."""

from __future__ import annotations

import ast
from enum import Enum, auto

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.local.wait_chain import End, Wait, WaitChain, awaits_a_batch, wait_chains
from hangdoc.diagnose.frameworks import build_in
from hangdoc.diagnose.frameworks.python import COMPILER_PROGRAM
from hangdoc.diagnose.model.roles import Role


class Cause(Enum):
    LOCK_FILE = auto()
    THREADS = auto()
    LOADER = auto()
    COMPILER = auto()
    IO = auto()
    ENGINE = auto()


def chains_to(case: Case, cause: Cause) -> list[WaitChain]:
    return [chain for chain in wait_chains(case) if cause_of(chain) is cause]


def cause_of(chain: WaitChain) -> Cause | None:
    if chain.to_a_server:
        if chain.rank.busy or chain.end is End.RUNS:
            return None
        if chain.to_an_engine:
            narrower = {End.LOCK_FILE: Cause.LOCK_FILE, End.CYCLE: Cause.THREADS}
            return narrower.get(chain.end, Cause.COMPILER if _compiles(chain) else Cause.ENGINE)
        return Cause.LOADER if awaits_a_batch(chain.host.start) else Cause.IO
    if not chain.asks:
        return None
    if chain.end is End.LOCK_FILE:
        return Cause.LOCK_FILE
    if _compiles(chain):
        return Cause.COMPILER
    if chain.worker and chain.rank.work == "child" and retries(chain):
        return Cause.LOADER
    # What a companion does ends no wait of the rank's threads for each other.
    is_busy = chain.rank.busy and not (chain.rank.work == "server" and chain.end in (End.CYCLE, End.FORKED_LOCK))
    if is_busy or chain.end is End.RUNS:
        return None
    if chain.end is End.FORKED_LOCK:
        return Cause.THREADS
    if chain.awaits_a_batch:
        return Cause.LOADER
    if chain.end is End.CYCLE or (chain.end is End.ABANDONED and not chain.left_the_rank):
        return Cause.THREADS
    return Cause.IO if _is_io(chain) else None


def _compiles(chain: WaitChain) -> bool:
    return bool(compilers(chain)) or any(build_in(actor.frames) for actor in chain.actors)


def retries(chain: WaitChain) -> bool:
    """It sleeps after an error, in a loop. Its tries look like work."""
    frame = chain.last.own_frame
    scope = chain.host.code.scope_of(frame) if frame and chain.end is End.SLEEPS else None
    around = scope.statements_around(frame.line) if scope and frame else []
    if not (scope and any(isinstance(statement, ast.While | ast.For) for statement in around)):
        return False
    if any(isinstance(node, ast.ExceptHandler) for node in scope.above(around[-1])):
        return True
    attempts = (each for each in scope.block_of(around[-1]) if isinstance(each, ast.Try) and each.handlers)
    return any(isinstance(attempt.body[-1], ast.Return | ast.Break) for attempt in attempts)


def _is_io(chain: WaitChain) -> bool:
    if any(step.wait is Wait.CHILD for step in chain.steps) or chain.end is End.IDLE_CHILDREN:
        return True
    if chain.end is End.IO:
        return not (chain.last.channel and chain.last.channel.to_store)
    return chain.last.is_in(Role.CHILD_WAIT, 2)


def compilers(chain: WaitChain) -> list[str]:
    """The programs among the awaited children, and beneath the last of them."""
    awaited = [step.awaited.process for step in chain.steps if step.wait is Wait.CHILD]
    awaited += chain.host.beneath(awaited[-1]) if awaited else []
    return list(dict.fromkeys(each.name for each in awaited if COMPILER_PROGRAM.fullmatch(each.name)))
