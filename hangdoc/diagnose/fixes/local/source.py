"""Finding and changing the user's calls."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Iterator

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Edit
from hangdoc.diagnose.source.index import CodeIndex, Scope, parse_block
from hangdoc.diagnose.source.syntax import holds, last_line
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import MASK


def command(words: str, path: str | None) -> list[str]:
    """Nothing for a path that has lost a part to redaction, or that a terminal would not show as it is."""
    return [f"{words} {shlex.quote(path)}"] if path and MASK not in path and path.isprintable() else []


def editable_scope(code: CodeIndex, frame: Frame | None) -> Scope | None:
    return code.scope(frame.file, frame.line) if frame and not paths.is_installed(frame.file) else None


def is_named(call: ast.Call, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(ast.unparse(call.func)))


def kept_nodes(case: Case) -> Iterator[tuple[str, ast.AST]]:
    """Of all the user's source in the snapshot, each with its file."""
    for file, source in case.snapshot.sources.items():
        seen: set[int] = set()
        for first, block in source.blocks.items() if not paths.is_installed(file) else ():
            for statement in parse_block(block, first) if first not in seen else ():
                seen.update(range(statement.lineno, last_line(statement) + 1))
                yield from ((file, node) for node in ast.walk(statement))


def out_of_the_block(code: CodeIndex, scope: Scope, block: ast.With, line: int) -> Edit | None:
    """Moves the last statement of a `with` block behind it, if that is the one on this line."""
    statement = block.body[-1]
    if not (isinstance(statement, ast.Expr | ast.Assign) and holds(statement, line)):
        return None
    lines = code.lines(scope.file, statement.lineno, last_line(statement))
    if statement.lineno == block.lineno or any(MASK in text for text in lines):
        return None
    margin, shift = lines[0][: statement.col_offset], statement.col_offset - block.col_offset
    kept = [f"{margin}pass"] if len(block.body) == 1 else []
    return Edit(scope.file, statement.lineno, len(lines), kept + [text.removeprefix(margin[:shift]) for text in lines])


def together(parts: list[Edit | None]) -> list[Edit]:
    """All of them or none. Neighbours become one, which is less to paste."""
    found: list[Edit] = []
    for edit in parts:
        if edit is None:
            return []
        if found and found[-1].line + found[-1].replaces == edit.line:
            before = found.pop()
            edit = Edit(edit.file, before.line, before.replaces + edit.replaces, before.lines + edit.lines)
        found.append(edit)
    return found


def starts_its_line(code: CodeIndex, file: str, statement: ast.stmt) -> bool:
    """Nothing can go in beside one that follows a colon."""
    return not (code.line(file, statement.lineno) or "").encode()[: statement.col_offset].strip()
