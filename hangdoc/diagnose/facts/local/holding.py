"""Which locks a thread holds. A plain lock does not know its owner, so the source has to say."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.facts.local.actors import Actor
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import last_line


@dataclass
class Use:
    """A place where a thread's code names a lock, queue or event."""

    key: int
    scope: Scope
    expression: ast.expr

    @property
    def name(self) -> str:
        return ast.unparse(self.expression)

    @property
    def line(self) -> int:
        return self.expression.lineno

    @property
    def statement(self) -> ast.stmt:
        return self.scope.statement_of(self.expression)

    @property
    def method(self) -> str | None:
        parent = self.scope.parents[self.expression]
        return parent.attr if isinstance(parent, ast.Attribute) else None

    @property
    def is_entered(self) -> bool:
        return isinstance(self.scope.parents[self.expression], ast.withitem)


def _uses_by_frame(code: CodeIndex, actor: Actor) -> Iterator[tuple[int, list[Use]]]:
    """Innermost first: the frame's line, and its function's uses in the order of the source."""
    for index, frame in actor.user_frames:
        names, scope = actor.thread.lock_names.get(index), code.scope_of(frame)
        if names and scope:
            nodes = [node for node in scope.parents if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)]
            nodes.sort(key=lambda node: (node.lineno, node.col_offset))
            yield frame.line, [Use(names[name], scope, node) for node in nodes if (name := ast.unparse(node)) in names]


def uses(code: CodeIndex, actor: Actor, key: int | None) -> list[Use]:
    return [use for _, found in _uses_by_frame(code, actor) for use in found if use.key == key]


def awaited(code: CodeIndex, actor: Actor) -> Use | None:
    """On the line where it rests."""
    line, found = next(_uses_by_frame(code, actor), (0, []))
    on_the_line = (use for use in found if use.statement.lineno <= line <= _end_of_head(use.statement))
    return next((use for use in reversed(list(on_the_line)) if use.key == actor.waits_on), None)


def _end_of_head(statement: ast.stmt) -> int:
    if isinstance(statement, ast.With):
        return last_line(statement.items[-1].context_expr)
    return max(statement.lineno, statement.body[0].lineno - 1) if hasattr(statement, "body") else last_line(statement)


def held(code: CodeIndex, actor: Actor, key: int | None) -> Use | None:
    """Where it took this lock, if it has it now."""
    wanted = awaited(code, actor)
    if key == actor.waits_on and actor.frames[0].function == "wait":
        return None  # a condition lets go of its lock meanwhile
    for line, found in _uses_by_frame(code, actor):
        taken = None
        for use in found:
            if wanted and use.expression is wanted.expression:
                wanted = None  # an outer frame of the same function has got past it
                break
            if use.key != key or use.line > line:
                continue
            if (use.is_entered and line <= last_line(use.statement)) or (use.method == "acquire" and use.line < line):
                taken = use
            elif use.method == "release" and use.line < line and _is_always_passed(use, line):
                taken = None
        if taken:
            return taken
    return None


def _is_always_passed(release: Use, line: int) -> bool:
    """Not so one in a branch that leaves, as `if done: lock.release(); return`."""
    block = release.scope.block_of(release.statement)
    return line <= last_line(block[-1]) or not isinstance(block[-1], ast.Return | ast.Continue | ast.Break | ast.Raise)
