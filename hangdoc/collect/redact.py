"""What text from a job may be kept. Everything else is dropped before it reaches a snapshot."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field

from hangdoc.evidence.redaction import is_secret_name, mask_line, path, thread_name
from hangdoc.evidence.values import MASK

__all__ = ["Vocabulary", "is_secret_name", "mask_line", "mask_statements", "path", "thread_name"]

_PLAIN_WORD = re.compile(r"(?:[a-z][a-z_-]{0,23}|[A-Z][A-Z_]{0,23})\d?|")
_HARMLESS = frozenset({"cpu", "cuda", "gloo", "nccl", "pt", "mean", "sum", "none", "__main__"})


@dataclass
class Vocabulary:
    """The words of the source that was kept. Only these may name a key, or be the value of a string."""

    names: set[str] = field(default_factory=set)
    literals: set[str] = field(default_factory=set)

    def learn(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                self.names.add(node.id)
            elif isinstance(node, ast.Attribute):
                self.names.add(node.attr)
            elif isinstance(node, (ast.arg, ast.keyword)) and node.arg:
                self.names.add(node.arg)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and MASK not in node.value:
                self.names.add(node.value)
                self.literals.add(node.value)


def mask_statements(statements: list[ast.stmt], lines: list[str], first_line: int) -> str:
    """Their lines without comments, and with no string but the words that steer them.

    `statements` must be all that stand on these lines: one after a semicolon too.
    """
    rows = [line.encode() for line in lines[first_line - 1 : statements[-1].end_lineno]]
    hidden = [node for statement in statements for node in _to_hide(statement)]
    for node in sorted(hidden, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        top, bottom = node.lineno - first_line, (node.end_lineno or node.lineno) - first_line
        before, after = rows[top][: node.col_offset], rows[bottom][node.end_col_offset :]
        if top == bottom:
            rows[top] = before + f'"{MASK}"'.encode() + after
        else:
            rows[top : bottom + 1] = [before + f'"""{MASK}'.encode(), *[b""] * (bottom - top - 1), b'"""' + after]
    # No string that is left holds a "#".
    return "\n".join(row.partition(b"#")[0].rstrip().decode(errors="replace") for row in rows)


def _to_hide(statement: ast.stmt) -> list[ast.expr]:
    steering = {id(node) for parent in ast.walk(statement) for node in _steering_operands(parent)}
    hidden: list[ast.expr] = []
    waiting: list[ast.AST] = [statement]
    while waiting:
        node = waiting.pop()
        if type(node).__name__ in ("JoinedStr", "TemplateStr") and isinstance(node, ast.expr):
            hidden.append(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)):
            is_word = isinstance(node.value, str) and _PLAIN_WORD.fullmatch(node.value)
            if node.value not in _HARMLESS and not (is_word and id(node) in steering):
                hidden.append(node)
        else:
            waiting.extend(ast.iter_child_nodes(node))
    return hidden


def _steering_operands(node: ast.AST) -> list[ast.expr]:
    """Expressions that are used as a key, or compared with something that is not named like a secret."""
    if isinstance(node, ast.Subscript):
        return [node.slice]
    if isinstance(node, ast.Dict):
        return [key for key in node.keys if key]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "pop"):
        return node.args[:1]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in ("getattr", "hasattr"):
        return node.args[1:2]
    if isinstance(node, ast.Compare) and not _mentions_a_secret(node):
        operands = [node.left, *node.comparators]
        return operands + [item for operand in operands for item in getattr(operand, "elts", [])]
    return []


def _mentions_a_secret(tree: ast.AST) -> bool:
    words = (getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "value"))
    return any(isinstance(word, str) and is_secret_name(word) for word in words)
