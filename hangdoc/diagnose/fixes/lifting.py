"""The user's statements as lines that can go to another place or margin."""

from __future__ import annotations

import ast
from itertools import count

from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.model.result import Edit
from hangdoc.diagnose.source.index import CodeIndex, Scope
from hangdoc.diagnose.source.syncs import imported_names
from hangdoc.diagnose.source.syntax import called_name, last_line, names_in
from hangdoc.evidence.values import MASK


class CannotWriteError(Exception):
    pass


def text_of(node: ast.AST) -> str:
    """For a copy, which cannot have a string that the snapshot lacks."""
    if MASK in (text := ast.unparse(node)):
        raise CannotWriteError
    return text


def as_written(code: CodeIndex, scope: Scope, node: ast.expr) -> str:
    """As `text_of`, with the user's own quotes and spaces where it stands on one line."""
    text = text_of(node)
    if getattr(node, "end_lineno", None) is None or node.lineno != node.end_lineno:
        return text
    return (code.line(scope.file, node.lineno) or "").encode()[node.col_offset : node.end_col_offset].decode() or text


def lines_of(code: CodeIndex, scope: Scope, statement: ast.stmt, edit: Edit | None = None) -> list[str]:
    """Without its margin, and after an edit within it."""
    lines = code.lines(scope.file, statement.lineno, last_line(statement))
    margin = lines[0][: statement.col_offset]
    shares_a_line = margin.strip() or lines[-1].encode()[statement.end_col_offset :].strip()
    if shares_a_line or any('"""' in line for line in lines):
        raise CannotWriteError
    if edit:
        lines[edit.line - statement.lineno : edit.line - statement.lineno + edit.replaces] = edit.lines
    return [line.removeprefix(margin) for line in lines]


def with_text(code: CodeIndex, scope: Scope, statement: ast.stmt, node: ast.expr, text: str) -> list[str]:
    if (edit := edits.replace(code, scope.file, node, text, in_place=True)) is None:
        raise CannotWriteError
    return lines_of(code, scope, statement, edit)


def name_for(scope: Scope, call: ast.Call) -> str:
    """A new variable for what the call gives."""
    name, taken = called_name(call), names_in(scope.node) | set(scope.parameters)
    word = "state" if "state_dict" in name else "gathered" if "gather" in name else "result"
    return next(
        each for each in (f"{word}_{number}" if number > 1 else word for number in count(1)) if each not in taken
    )


def imported(code: CodeIndex, scope: Scope, line: str) -> list[Edit]:
    """The import that new lines in this function need, beside the file's own where those are known."""
    name, top = line.split()[-1], code.top_level(scope.file)
    is_used = name in names_in(scope.node) and not scope.stores(name)
    if is_used or name in imported_names(code, scope):
        return []
    first = scope.node.body[ast.get_docstring(scope.node) is not None]
    imports = (each for each in top.node.body if isinstance(each, ast.Import | ast.ImportFrom))
    if above := [each for each in imports if scope is top or each.lineno < first.lineno]:
        return [edits.insert_after(code, top, above[-1 if scope is not top else 0], [line])]
    return [edits.insert_before(code, scope, first, [line])]
