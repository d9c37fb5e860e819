"""Loops that only poll or sleep. They go round and count, and are a wait all the same.

Doubt counts for the job: a loop with one call that is not known to be harmless is work.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import lru_cache

from hangdoc.diagnose.source.index import last_line, parse_block
from hangdoc.evidence.snapshot import SourceFile

_PAUSE = re.compile(r"sleep|wait")
_POLL = re.compile(
    r"_?(is_?\w+|has_\w+|\w*(exists|ready|done|finished|available))|poll|wait|query|empty|locked|check|acquire"
    r"|listdir|glob|access|getsize"
)
_POLLS_A_CHILD = re.compile(r"poll|done|ready|is_alive|empty")
_POLLS_A_THREAD = re.compile(r"done|ready|is_alive|empty|is_set")
_DISPLAY = re.compile(r"print|flush|refresh|set_(description|postfix)(_str)?|log|debug|info|warn(ing)?|error")
_DISPLAY_ON = re.compile(r"(\w*(bar|progress|tqdm|spinner|live|status|std(out|err))\w*)\.(update|write)", re.IGNORECASE)
_PURE = re.compile(
    r"time|monotonic|perf_counter|now|strftime|total_seconds|int|float|round|len|min|max|any|all|str|format|encode|Path"
)
_STEP = re.compile(r"step|epoch|batch|iter", re.IGNORECASE)


@dataclass(frozen=True)
class PollingLoop:
    line: int
    pauses: bool  # or else it spins
    # It may be asking after one of the rank's own, whose work is then the rank's.
    polls_a_child: bool = False
    polls_a_thread: bool = False


def polling_loop(source: SourceFile | None, function: str, line: int) -> PollingLoop | None:
    """The outermost such loop around a frame's line."""
    if source is None or source.changed_since_start:
        return None
    first = max((first for first in source.blocks if first <= line), default=None)
    return None if first is None else _in_block(source.blocks[first], first, function, line)


@lru_cache(maxsize=4096)
def _in_block(block: str, first: int, function: str, line: int) -> PollingLoop | None:
    nodes = (node for statement in parse_block(block, first) for node in ast.walk(statement))
    loops = (node for node in nodes if isinstance(node, ast.While | ast.For) and node.lineno <= line <= last_line(node))
    return None if function.startswith("<") and function != "<module>" else next(filter(None, map(_judge, loops)), None)


def _judge(loop: ast.While | ast.For) -> PollingLoop | None:
    parts = [loop.test, *loop.body] if isinstance(loop, ast.While) else loop.body
    nodes = [node for part in parts for node in ast.walk(part)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    names = [_name(call.func) for call in calls]
    stored = _stored(loop)
    if not all(map(_is_idle, calls)) or any(map(_STEP.search, stored)) or any(map(_hands_on, nodes)):
        return None
    pauses = any(map(_PAUSE.fullmatch, names))
    exits = [node.test for node in nodes if isinstance(node, ast.If) and _leaves(node)]
    exits += [loop.test] if isinstance(loop, ast.While) else []
    spins_on_a_poll = isinstance(loop, ast.While) and any(map(_polls, exits))
    if (pauses or spins_on_a_poll) and any(_looks_outside(test, stored, _polled_into(nodes)) for test in exits):
        child, thread = (any(map(kind.fullmatch, names)) for kind in (_POLLS_A_CHILD, _POLLS_A_THREAD))
        # What is not polled for is a variable, which only a thread can set.
        return PollingLoop(loop.lineno, pauses, child, thread or not any(map(_polls, parts)))
    # `while True: sleep(1)` never ends. One that counts to a limit, or watches the clock, will.
    if isinstance(loop, ast.While):
        endless = all(isinstance(test, ast.Constant) for test in exits)
    else:
        endless = not exits and isinstance(loop.iter, ast.Call) and _name(loop.iter.func) in ("count", "cycle")
    return PollingLoop(loop.lineno, True) if endless and "sleep" in names else None


def _name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _is_idle(call: ast.Call) -> bool:
    name = _name(call.func)
    whole = f"{_name(call.func.value)}.{name}" if isinstance(call.func, ast.Attribute) else name
    writes_out = whole == "os.write" and bool(call.args) and getattr(call.args[0], "value", None) in (1, 2)
    harmless = writes_out or whole == "path.join" or bool(_DISPLAY_ON.fullmatch(whole))
    return harmless or any(kind.fullmatch(name) for kind in (_PAUSE, _POLL, _DISPLAY, _PURE))


def _hands_on(node: ast.AST) -> bool:
    """A generator's loop gets on through its caller, and tensors compute through operators."""
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.MatMult | ast.FunctionDef)


def _stored(tree: ast.AST) -> set[str]:
    targets = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return {_name(node) for node in targets if isinstance(node.ctx, ast.Store)}


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(branch))


def _polls(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) and _POLL.fullmatch(_name(node.func)) for node in ast.walk(tree))


def _polled_into(nodes: list[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, ast.Assign) and _polls(node.value) for name in _stored(node)}


def _looks_outside(test: ast.expr, stored: set[str], polled: set[str]) -> bool:
    """Whether it takes someone else to change this condition."""
    read = {_name(node) for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute)}
    is_a_flag = bool(read) and not read & stored and not any(isinstance(node, ast.Call) for node in ast.walk(test))
    return _polls(test) or bool(read & polled) or is_a_flag
