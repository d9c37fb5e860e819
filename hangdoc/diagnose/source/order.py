"""Which of two ranks has got further through the program."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from hangdoc.diagnose.frameworks.names import FRAMEWORK_COUNTERS, SAME_LENGTH
from hangdoc.diagnose.source.call_path import CallPath, Level
from hangdoc.diagnose.source.evaluate import Lookup, integer, literal
from hangdoc.diagnose.source.syntax import Loop, called_name, find
from hangdoc.evidence.values import Value


@dataclass(frozen=True)
class Lead:
    """Of one rank over another. Negative if it is behind."""

    rounds: int = 0  # in `loop`, the outermost in which they differ
    lines: int = 0  # in the same round, as far as the counters show
    loop: Loop | None = None
    counted: bool = True  # every loop around both has a counter

    @property
    def ahead(self) -> bool:
        return (self.rounds or self.lines) > 0


def counter_of(loop: Loop) -> str | None:
    """The variable that grows with each round."""
    if isinstance(loop, ast.For):
        items = loop.iter
        while isinstance(items, ast.Call):
            name = called_name(items)
            counter = loop.target.elts[0] if name == "enumerate" and isinstance(loop.target, ast.Tuple) else loop.target
            if name in ("enumerate", "range", "trange", "count") and isinstance(counter, ast.Name):
                return counter.id
            if name not in SAME_LENGTH or not items.args:
                break
            items = items.args[0]
    return None


def tallies_of(loop: Loop) -> list[str]:
    """Variables to which the loop adds one."""
    added = (node for node in find(ast.AugAssign, loop) if ast.unparse(node.value) == "1")
    return [node.target.id for node in added if isinstance(node.target, ast.Name) and isinstance(node.op, ast.Add)]


def round_in(loop: Loop, level: Level) -> int | None:
    return integer(level.variables.get(counter_of(loop) or ""))


def lead(one: CallPath, other: CallPath) -> Lead:
    counted = True
    frames = zip(one.rank.frames[::-1], other.rank.frames[::-1], strict=False)
    for depth, (ours, theirs) in enumerate(frames):
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            break
        here, there = one.by_depth.get(depth), other.by_depth.get(depth)
        if here and here.in_model:  # its loops are over layers, and not over steps
            break
        if here and there:
            for loop in (loop for loop in here.loops if loop in there.loops):
                first, second = round_in(loop, here), round_in(loop, there)
                if first is None or second is None:
                    counted = False
                elif first != second:
                    return Lead(rounds=first - second, loop=loop, counted=counted)
        else:
            for name in FRAMEWORK_COUNTERS:
                first, second = (integer(path.rank.variables[-1 - depth].get(name)) for path in (one, other))
                if first is not None and second is not None and first != second:
                    return Lead(first - second, ours.line - theirs.line, counted=counted)
        if ours.line != theirs.line:
            return Lead(lines=ours.line - theirs.line, counted=counted)
    return Lead(counted=counted)


def a_round_earlier(level: Level) -> Lookup:
    counters = {counter_of(loop) for outer in level.outwards() for loop in outer.loops}

    def lookup(name: str) -> Value | None:
        given = level.argument(name)
        if (given.id if isinstance(given, ast.Name) else name) not in counters:
            return level.steady(name)
        now = integer(level.lookup(name))
        return literal(now - 1) if now else None

    return lookup
