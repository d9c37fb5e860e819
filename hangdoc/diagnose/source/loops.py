"""The user's own step counter."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import lru_cache

from hangdoc.diagnose.source.bindings import is_a_modules
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import Loop, called_name, walk
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import Value

_MAX_DEPTH = 2


def loop_count(frames: list[tuple[Frame, dict[str, Value]]], code: CodeIndex) -> int | None:
    """The rounds completed of the one loop that a rank is in, outside its model. With two, either may be the steps."""
    counts = []
    for frame, variables in frames:
        scope = code.scope_of(frame)
        if scope is None or is_a_modules(variables) or frame.function == "forward":
            continue
        for loop in scope.statements_around(frame.line):
            if isinstance(loop, Loop):
                counts.append(None if _is_of_epochs(loop, scope, code) else _rounds(loop, variables))
    return counts[0] if len(counts) == 1 else None


@lru_cache(maxsize=256)
def _is_of_epochs(loop: Loop, scope: Scope, code: CodeIndex) -> bool:
    """Its variable says so, or the steps are those of another loop within it."""
    if isinstance(loop, ast.For) and "epoch" in ast.unparse(loop.target).lower():
        return True
    inner = (node for node in _reached(loop.body, scope, code) if isinstance(node[0], Loop))
    calls = (node for each, at in inner for node, _ in _reached([each], at, code) if isinstance(node, ast.Call))
    return any(called_name(call) == "step" for call in calls)


def _reached(
    nodes: Sequence[ast.AST], scope: Scope, code: CodeIndex, depth: int = _MAX_DEPTH
) -> Iterator[tuple[ast.AST, Scope]]:
    """All within them, and within the user's functions that they call."""
    for node in walk(*nodes):
        yield node, scope
        if isinstance(node, ast.Call) and depth and (helper := code.function(called_name(node), scope.file)):
            yield from _reached(helper.node.body, helper, code, depth - 1)


def _rounds(loop: Loop, variables: dict[str, Value]) -> int | None:
    if not isinstance(loop, ast.For) or not isinstance(loop.iter, ast.Call) or loop.iter.keywords:
        return None
    source = ast.unparse(loop.iter.func) if len(loop.iter.args) == 1 else ""
    counter = loop.target.elts[0] if source == "enumerate" and isinstance(loop.target, ast.Tuple) else loop.target
    value = variables.get(counter.id) if source in ("range", "enumerate") and isinstance(counter, ast.Name) else None
    return value.scalar if value and value.kind == "int" and isinstance(value.scalar, int) else None
