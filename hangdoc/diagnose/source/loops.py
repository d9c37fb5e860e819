"""The user's own step counter."""

from __future__ import annotations

import ast

from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import Value


def loop_count(frames: list[tuple[Frame, dict[str, Value]]], code: CodeIndex) -> int | None:
    """The rounds completed of the one loop that a rank is in, outside its model. With two, either may be the steps."""
    counts = []
    for frame, variables in frames:
        scope = code.scope_of(frame)
        if scope is None or ("self" in variables and variables["self"].kind == "module") or frame.function == "forward":
            continue
        for loop in scope.statements_around(frame.line):
            if isinstance(loop, ast.For | ast.While):
                counts.append(_rounds(loop, variables))
    return counts[0] if len(counts) == 1 else None


def _rounds(loop: ast.For | ast.While, variables: dict[str, Value]) -> int | None:
    if not isinstance(loop, ast.For) or not isinstance(loop.iter, ast.Call) or loop.iter.keywords:
        return None
    source = ast.unparse(loop.iter.func) if len(loop.iter.args) == 1 else ""
    counter = loop.target.elts[0] if source == "enumerate" and isinstance(loop.target, ast.Tuple) else loop.target
    value = variables.get(counter.id) if source in ("range", "enumerate") and isinstance(counter, ast.Name) else None
    return value.scalar if value and value.kind == "int" and isinstance(value.scalar, int) else None
