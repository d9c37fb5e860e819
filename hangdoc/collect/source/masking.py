"""Masks the literals in the job's source, and learns the words that are left."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from hangdoc.collect.source import literals
from hangdoc.evidence.values import MASK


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


def mask_statements(statements: list[ast.stmt], lines: list[str], first_line: int, switches: set[str]) -> str:
    """Their lines without comments, and with no string but the words that steer them.

    `statements` must be all that stand on these lines: one after a semicolon too.
    """
    rows = [line.encode() for line in lines[first_line - 1 : statements[-1].end_lineno]]
    hidden = [node for statement in statements for node in literals.to_hide(statement, switches)]
    for node in sorted(hidden, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        top, bottom = node.lineno - first_line, (node.end_lineno or node.lineno) - first_line
        before, after = rows[top][: node.col_offset], rows[bottom][node.end_col_offset :]
        if top == bottom:
            rows[top] = before + f'"{MASK}"'.encode() + after
        else:
            rows[top : bottom + 1] = [before + f'"""{MASK}'.encode(), *[b""] * (bottom - top - 1), b'"""' + after]
    # No string that is left holds a "#".
    return "\n".join(row.partition(b"#")[0].rstrip().decode(errors="replace") for row in rows)
