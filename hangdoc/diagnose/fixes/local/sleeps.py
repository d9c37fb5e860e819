"""For a thread that sleeps or polls while others wait for it."""

from __future__ import annotations

import ast

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.frameworks.names import SLEEP_IN_SOURCE
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.diagnose.source.syntax import last_line
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame


def end_the_wait(code: CodeIndex, frame: Frame, polls: bool) -> Fix:
    if polls:
        return Fix(
            "Make sure that what the loop waits for can happen, and give the loop a deadline.",
            "A rank that waits in a collective cannot provide it, and a file on another host's own disk never appears.",
            "The job fails at the deadline instead of hanging.",
            example=[
                "deadline = time.monotonic() + 600  # before the loop",
                "if time.monotonic() > deadline: raise TimeoutError  # inside it",
            ],
        )
    edit = _without_the_sleep(code, frame)
    title = "Remove the sleep, or shorten it." if frameworks.is_user_code(frame) else "Fix what it is retrying."
    return Fix(title, "", "Whatever the pause was meant to wait for.", edits=[edit] if edit else [])


def _without_the_sleep(code: CodeIndex, frame: Frame) -> Edit | None:
    """Not in a `while` loop, which would then spin."""
    scope = code.scope_of(frame) if frameworks.is_user_code(frame) and not paths.is_installed(frame.file) else None
    around = scope.statements_around(frame.line) if scope else []
    if not around or any(isinstance(statement, ast.While) for statement in around[-2:]):
        return None
    call = around[-1].value if isinstance(around[-1], ast.Expr) else None
    if isinstance(call, ast.Call) and SLEEP_IN_SOURCE.search(f"{ast.unparse(call.func)}("):
        return edits.replace(code, frame.file, call, "pass") if last_line(call) >= frame.line else None
    return None
