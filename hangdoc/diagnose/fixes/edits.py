"""Edits that keep the indentation of the user's file."""

from __future__ import annotations

import ast

from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syntax import argument, last_line
from hangdoc.evidence.values import MASK


def _indented(code: CodeIndex, scope: Scope, statement: ast.stmt, lines: list[str]) -> list[str]:
    text = code.line(scope.file, statement.lineno) or ""
    margin = text[: len(text) - len(text.lstrip())]
    if "\t" in margin:
        lines = [line.replace("    ", "\t") for line in lines]
    return [margin + line if line else "" for line in lines]


def insert_before(code: CodeIndex, scope: Scope, statement: ast.stmt, lines: list[str]) -> Edit:
    return Edit(scope.file, statement.lineno, 0, _indented(code, scope, statement, lines))


def insert_after(code: CodeIndex, scope: Scope, statement: ast.stmt, lines: list[str]) -> Edit:
    return Edit(scope.file, last_line(statement) + 1, 0, _indented(code, scope, statement, lines))


def splice(
    code: CodeIndex, file: str, start: tuple[int, int], end: tuple[int, int], text: str, in_place: bool = False
) -> Edit | None:
    """Puts text between two (line, column) places. None where the lines hold a string that we do not have.

    An edit that is made `in_place`, and copied nowhere, may keep such strings: the patch takes them from the file.
    """
    first, last = code.line(file, start[0]), code.line(file, end[0])
    if first is None or last is None:
        return None
    # Columns count bytes.
    line = (first.encode()[: start[1]] + text.encode() + last.encode()[end[1] :]).decode(errors="replace")
    had = sum(each.count(MASK) for each in code.lines(file, start[0], end[0]))
    keeps_all = in_place and MASK not in text and line.count(MASK) == had and '"""' not in line
    return None if MASK in line and not keeps_all else Edit(file, start[0], end[0] - start[0] + 1, [line])


def replace(code: CodeIndex, file: str, node: ast.expr, text: str, in_place: bool = False) -> Edit | None:
    start, end = (node.lineno, node.col_offset), (last_line(node), node.end_col_offset or 0)
    return splice(code, file, start, end, text, in_place)


def with_keyword(
    code: CodeIndex,
    file: str,
    call: ast.Call,
    name: str,
    value: str,
    not_in_options: bool = False,
    in_place: bool = False,
) -> Edit | None:
    """A `**options` may hold the keyword already, unless the caller knows that it does not."""
    if given := argument(call, name):
        return replace(code, file, given, value, in_place)
    if not not_in_options and any(each.arg is None for each in call.keywords):
        return None
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if any(each.end_col_offset == call.end_col_offset and each.end_lineno == call.end_lineno for each in arguments):
        return None  # a generator that shares the call's brackets
    # Behind the last sign before the closing bracket: an argument's own brackets are not in its node.
    for number in range(last_line(call), call.lineno - 1, -1):
        if (text := code.line(file, number)) is None:
            return None
        before = text.encode()[: (call.end_col_offset or 1) - 1 if number == last_line(call) else None].rstrip()
        if before:
            added = f"{name}={value}"
            added = f" {added}," if before.endswith(b",") else f", {added}" if arguments else added
            return splice(code, file, (number, len(before)), (number, len(before)), added, in_place)
    return None


def replace_statement(code: CodeIndex, scope: Scope, statement: ast.stmt, lines: list[str]) -> Edit:
    length = last_line(statement) - statement.lineno + 1
    return Edit(scope.file, statement.lineno, length, _indented(code, scope, statement, lines))


def unwrapped(code: CodeIndex, scope: Scope, block: ast.If | ast.With) -> Edit | None:
    """The body of a block in place of the block."""
    first = top = block.body[0].lineno
    while top - 1 > block.lineno and not (code.line(scope.file, top - 1) or "").strip():  # blank, or a comment
        top -= 1
    lines = code.lines(scope.file, top, last_line(block))
    if first == block.lineno or any('"""' in text for text in lines):
        return None
    surplus = lines[first - top][: block.body[0].col_offset - block.col_offset]
    moved = [text.removeprefix(surplus) for text in lines]
    return Edit(scope.file, block.lineno, last_line(block) - block.lineno + 1, moved)


def fix(title: str, detail: str, cost: str, edit: Edit | None, example: list[str], by_hand: str = "") -> Fix:
    """With the edit if it could be written. Otherwise with the example, to which `by_hand` leads."""
    if edit:
        return Fix(title, detail, cost, [edit])
    return Fix(title, f"{detail} {by_hand}".strip(), cost, example=example)


def merged(edits: list[Edit]) -> list[Edit]:
    """In the order of the file, and one for each line. Of those at one line, insertions keep their order."""
    found: dict[tuple[str, int], Edit] = {}
    for edit in sorted(edits, key=lambda edit: (edit.file, edit.line, edit.replaces)):
        earlier = found.get((edit.file, edit.line))
        found[edit.file, edit.line] = (
            Edit(edit.file, edit.line, edit.replaces, [*earlier.lines, *edit.lines]) if earlier else edit
        )
    return list(found.values())
