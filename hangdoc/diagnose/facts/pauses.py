"""Tells a companion's work from its heartbeats and its idle polling. All of them wake, count and use the CPU."""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from hangdoc.diagnose.facts import motion
from hangdoc.diagnose.frameworks import engines, is_user_code, own_frame, resting_role, role
from hangdoc.diagnose.frameworks.names import LOOKS_FOR_A_REQUEST
from hangdoc.diagnose.frameworks.python import AWAITS_REQUESTS
from hangdoc.diagnose.model.roles import CALLS, HOST_WAITS, Role
from hangdoc.diagnose.source.polling import loops_around
from hangdoc.diagnose.source.syntax import Loop, called_name, find, holds, walk
from hangdoc.evidence.host import Sleeper
from hangdoc.evidence.snapshot import Frame, Snapshot

_WAITS = (*CALLS, Role.DEVICE_WAIT)
_ENDLESS_SEQUENCE = re.compile(
    r"(\w+\.)?(count|cycle)\(.*|range\((\d+, )?(\d{7,}|10 \*\* ([6-9]|\d\d)|int\(\d{7,}\.0\)|sys\.maxsize)\)"
)


def is_between_pieces_of_work(snapshot: Snapshot, sleeper: Sleeper) -> bool:
    frames = snapshot.stacks.get(sleeper.stack, [])
    if sleeper.runs or only_polls(snapshot, frames):  # the CPU time tells of one that runs
        return False
    is_the_users = any(map(is_user_code, frames)) and not is_in_a_servers_loop(frames)
    return sleeper.has_the_request or (is_the_users and not goes_on_for_ever(snapshot, frames))


def is_in_a_servers_loop(frames: list[Frame]) -> bool:
    """And not in a request. It wakes now and then, with other variables."""
    for frame in frames:
        if AWAITS_REQUESTS.fullmatch(frame.function) and not is_user_code(frame):
            return True
        if role(frame) not in HOST_WAITS:
            break
    # uvloop's own frames are native.
    return bool(frames) and frames[0].file.endswith("/asyncio/runners.py")


def goes_on_for_ever(snapshot: Snapshot, frames: list[Frame]) -> bool:
    """The nearest loop around it has no end of its own: `while True`, `while not stop.is_set()`."""
    loops = (_loop_around(snapshot, frame) for frame in frames if is_user_code(frame))
    return (loop := next(filter(None, loops), None)) is not None and _is_endless(loop)


def pauses_in_its_loop(snapshot: Snapshot, frame: Frame) -> bool:
    """By the source alone, for a thread whose system call is not known."""
    nodes = ast.walk(loop) if (loop := _loop_around(snapshot, frame)) else ()
    return any(isinstance(node, ast.Expr) and holds(node, frame.line) and _does_nothing(node) for node in nodes)


def only_polls(snapshot: Snapshot, frames: list[Frame]) -> bool:
    """Whatever CPU time such a thread uses, it is waiting: for a request, or for other processes."""
    waits = resting_role(frames) in _WAITS
    return waits or motion.polling(snapshot, frames) is not None or looks_for_requests(snapshot, frames)


def looks_for_requests(snapshot: Snapshot, frames: list[Frame]) -> bool:
    if engines.idle_loop(frames) is not None or engines.queue_poll(frames) is not None:
        return True
    own = own_frame(frames)
    loop = _loop_around(snapshot, own) if own else None
    return bool(own and loop and _is_endless(loop) and own.line in _idle_lines(loop))


def _loop_around(snapshot: Snapshot, frame: Frame) -> Loop | None:
    source = snapshot.sources.get(frame.file)
    return next(reversed(loops_around(source, frame.line)), None) if source else None


def _is_endless(loop: Loop) -> bool:
    """Not one that counts to a limit, empties a list, or sets the flag that it tests."""
    if isinstance(loop, ast.For):
        return bool(_ENDLESS_SEQUENCE.fullmatch(ast.unparse(loop.iter)))
    tested = list(ast.walk(loop.test))
    inside = list(walk(*loop.body))
    changed = [node for node in inside if isinstance(getattr(node, "ctx", None), ast.Store)]
    changed += [node.value for node in inside if isinstance(node, ast.Attribute) and node.attr.startswith("pop")]
    reads = {ast.unparse(node) for node in tested if isinstance(node, ast.Name | ast.Attribute)}
    has_a_limit = any(isinstance(node, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for node in tested)
    return not has_a_limit and reads.isdisjoint(map(ast.unparse, changed))


@lru_cache(maxsize=256)
def _idle_lines(loop: Loop) -> set[int]:
    """Those that a loop goes through while no request comes: `try: queue.get_nowait()`, `except Empty: continue`."""
    lines: set[int] = set()
    for statement in loop.body:
        if isinstance(statement, ast.Try) and any(map(_looks, statement.body[:1])):
            parts: list[ast.stmt | ast.ExceptHandler] = [statement.body[0], *statement.handlers]
            lines |= {
                statement.lineno,
                *(line for part in parts for line in range(part.lineno, (part.end_lineno or part.lineno) + 1)),
            }
        elif isinstance(statement, ast.If) and _looks(statement.test):
            lines.add(statement.lineno)
            for branch in (statement.body, statement.orelse):
                lines |= {each.lineno for each in branch} if all(map(_does_nothing, branch)) else set()
    return lines and lines | {loop.lineno, *(each.lineno for each in loop.body if _does_nothing(each))}


def _looks(node: ast.AST) -> bool:
    calls = find(ast.Call, node)
    return len(calls) == 1 and bool(LOOKS_FOR_A_REQUEST.fullmatch(ast.unparse(calls[0])))


def _does_nothing(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    pauses = isinstance(call, ast.Call) and called_name(call) in ("sleep", "sched_yield")
    return pauses or isinstance(statement, ast.Pass | ast.Continue)
