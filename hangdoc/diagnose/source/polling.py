"""Loops that only poll or sleep. They go round and count, and are a wait all the same.

Doubt counts for the job: a loop with one call that is not known to be harmless is work.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import lru_cache

from hangdoc.diagnose.source.index import parse_block
from hangdoc.diagnose.source.syntax import Loop, called_name, find, holds, last_name, walk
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
# A generator's loop gets on through its caller, and tensors compute through operators.
_HANDS_ON = (ast.Yield, ast.YieldFrom, ast.Await, ast.MatMult, ast.FunctionDef)


@dataclass(frozen=True)
class PollingLoop:
    line: int
    pauses: bool  # or else it spins
    # It may be asking after one of the rank's own, whose work is then the rank's.
    polls_a_child: bool = False
    polls_a_thread: bool = False


def polling_loop(source: SourceFile | None, function: str, line: int) -> PollingLoop | None:
    """The outermost such loop around a frame's line."""
    if source is None or source.changed_since_start or (function.startswith("<") and function != "<module>"):
        return None
    return next(filter(None, map(_judge, loops_around(source, line))), None)


def loops_around(source: SourceFile, line: int) -> list[Loop]:
    """Outermost first."""
    first = max((first for first in source.blocks if first <= line), default=None)
    return [] if first is None else _loops_in(source.blocks[first], first, line)


@lru_cache(maxsize=4096)
def _loops_in(block: str, first: int, line: int) -> list[Loop]:
    return [node for node in walk(*parse_block(block, first)) if isinstance(node, Loop) and holds(node, line)]


@lru_cache(maxsize=4096)
def _judge(loop: Loop) -> PollingLoop | None:
    parts = [loop.test, *loop.body] if isinstance(loop, ast.While) else loop.body
    calls, changed = find(ast.Call, *parts), _stored(loop)
    names = list(map(called_name, calls))
    if not all(map(_is_idle, calls)) or any(map(_STEP.search, changed)) or find(_HANDS_ON, *parts):
        return None
    pauses = any(map(_PAUSE.fullmatch, names))
    exits = [node.test for node in find(ast.If, *parts) if find((ast.Break, ast.Return), node)]
    exits += [loop.test] if isinstance(loop, ast.While) else []
    spins_on_a_poll = isinstance(loop, ast.While) and any(map(_polls, exits))
    polled = {name for node in find(ast.Assign, *parts) if _polls(node.value) for name in _stored(node)}
    if (pauses or spins_on_a_poll) and any(_looks_outside(test, changed, polled) for test in exits):
        child, thread = (any(map(kind.fullmatch, names)) for kind in (_POLLS_A_CHILD, _POLLS_A_THREAD))
        # What is not polled for is a variable, which only a thread can set.
        return PollingLoop(loop.lineno, pauses, child, thread or not any(map(_polls, parts)))
    # `while True: sleep(1)` never ends. One that counts to a limit, or watches the clock, will.
    if isinstance(loop, ast.While):
        endless = all(isinstance(test, ast.Constant) for test in exits)
    else:
        endless = not exits and isinstance(loop.iter, ast.Call) and called_name(loop.iter) in ("count", "cycle")
    return PollingLoop(loop.lineno, True) if endless and "sleep" in names else None


def _is_idle(call: ast.Call) -> bool:
    name = called_name(call)
    whole = f"{last_name(call.func.value)}.{name}" if isinstance(call.func, ast.Attribute) else name
    writes_out = whole == "os.write" and bool(call.args) and getattr(call.args[0], "value", None) in (1, 2)
    harmless = writes_out or whole == "path.join" or bool(_DISPLAY_ON.fullmatch(whole))
    return harmless or any(kind.fullmatch(name) for kind in (_PAUSE, _POLL, _DISPLAY, _PURE))


def _stored(tree: ast.AST) -> set[str]:
    targets = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return {last_name(node) for node in targets if isinstance(node.ctx, ast.Store)}


def _polls(tree: ast.AST) -> bool:
    return any(_POLL.fullmatch(called_name(call)) for call in find(ast.Call, tree))


def _looks_outside(test: ast.expr, changed: set[str], polled: set[str]) -> bool:
    """Whether it takes someone else to change this condition."""
    read = set(map(last_name, find((ast.Name, ast.Attribute), test)))
    is_a_flag = bool(read) and not read & changed and not find(ast.Call, test)
    return _polls(test) or bool(read & polled) or is_a_flag
