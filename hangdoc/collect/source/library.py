"""The source behind frames and methods, read through the job's own view of the file system and masked at once."""

from __future__ import annotations

import ast
import io
import os
import re
import threading
import tokenize
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from hangdoc.collect.source import callees, literals
from hangdoc.collect.source.callees import Function
from hangdoc.collect.source.masking import Vocabulary, mask_statements
from hangdoc.collect.system import deadline, procfs
from hangdoc.collect.system.files import read_whole
from hangdoc.evidence import paths, redaction
from hangdoc.evidence.snapshot import Frame, SourceFile
from hangdoc.evidence.zero3 import INHERITED_FORWARD, Method

REMOTE_CODE = "/transformers_modules/"
_MAX_BYTES = 4 << 20
_READ_SECONDS = 1.0
_MAX_TIMEOUTS = 2
_MAX_METHODS = 24
_CLOCK_SLACK_SECONDS = 2.0


@dataclass
class _Text:
    lines: list[str]
    modified: float

    @cached_property
    def tree(self) -> ast.Module | None:
        return parse("\n".join(self.lines))

    @cached_property
    def top_level(self) -> list[list[ast.stmt]]:
        """But for definitions. Statements that share a line stay together."""
        runs: list[list[ast.stmt]] = []
        for statement in self.tree.body if self.tree else ():
            if runs and statement.lineno == runs[-1][-1].end_lineno:
                runs[-1].append(statement)
            elif not isinstance(statement, Function | ast.ClassDef):
                runs.append([statement])
        return runs

    @cached_property
    def switches(self) -> set[str]:
        return literals.switches("\n".join(self.lines))

    @cached_property
    def functions(self) -> list[Function]:
        """Outer ones first."""
        # Not ast.walk: statements alone can define a function, and are a tenth of the nodes.
        blocks: list[ast.AST] = [self.tree] if self.tree else []
        for node in blocks:
            for field in ("body", "orelse", "finalbody", "handlers", "cases"):
                blocks += getattr(node, field, [])
        return [node for node in blocks if isinstance(node, Function)]

    def around(self, line: int) -> list[Function]:
        return [node for node in self.functions if _first_line(node) <= line <= (node.end_lineno or 0)]


class SourceLibrary:
    def __init__(self, is_user_code: Callable[[Frame], bool]) -> None:
        self.files: dict[str, SourceFile] = {}
        self.vocabulary = Vocabulary()
        self.is_user_code = is_user_code
        self._texts: dict[str, _Text | None] = {}
        self._block_names: dict[tuple[str, int], set[str]] = {}
        self._added: set[Frame] = set()
        self._helped: set[Frame] = set()
        self._helper_files: set[str] = set()
        self._late: set[str] = set()  # files whose read was abandoned
        self._reading = threading.Lock()

    def kept(self, files: set[str]) -> dict[str, SourceFile]:
        files = files | self._helper_files
        return {file: kept for file, kept in self.files.items() if file in files and (kept.blocks or kept.lines)}

    def retry_late_files(self) -> None:
        for file in self._late:
            del self._texts[file]
        self._late.clear()

    def add_frame(self, frame: Frame, pid: int, started: float) -> None:
        """Keeps the whole function for the user's code, and the one line for a library's."""
        text = None if frame in self._added else self._text(frame.file, pid, started)
        if text is None or not 0 < frame.line <= len(text.lines):
            return
        self._added.add(frame)
        if not self.is_user_code(frame) or text.tree is None:
            self._add_line(frame, text)
            return
        around = text.around(frame.line)
        if frame.function == "<module>" or (not around and frame.function.startswith("<")):
            self._add_top_level(frame.file, text)
        elif frame.function.startswith("<") or any(node.name == frame.function for node in around):
            self._add_function(frame.file, text, around[0])

    def add_users_frames(self, frames: Iterable[Frame], pid: int, started: float) -> None:
        for frame in filter(self.is_user_code, frames):
            self.add_frame(frame, pid, started)

    def add_method(self, name: str, method: Method, pid: int, started: float) -> set[str] | None:
        """Gives the names that the method uses, or None if its source is not where the job says."""
        text = self._text(method.file, pid, started)
        for node in text.functions if text else []:
            if text and _first_line(node) == method.line and (name == node.name or name.endswith("forward")):
                return self._add_function(method.file, text, node)
        return None

    def add_forward(self, find: Callable[[str], Method | None], pid: int, started: float) -> dict[str, Method]:
        """A module's `forward`, and those of its methods that it leads to. `find` knows them by name."""
        methods: dict[str, Method] = {}
        wanted = ["forward"]
        for name in wanted:
            method = find(name) if len(methods) < _MAX_METHODS else None
            if method and (used := self.add_method(name, method, pid, started)) is not None:
                methods[name] = method
                used = used | {INHERITED_FORWARD} if "super" in used else used
                wanted += sorted(used.difference(wanted))
        return methods

    def add_original(self, copy: str, original: str, pid: int, started: float) -> None:
        ours, theirs = (self._text(file, pid, started) for file in (copy, original))
        if ours and theirs and ours.lines == theirs.lines:
            self.files[copy].original = redaction.path(original)

    def methods_beside(self, method: Method, pid: int, started: float) -> dict[str, Method]:
        """Those of the same class, by name."""
        text = self._text(method.file, pid, started)
        for node in ast.walk(text.tree) if text and text.tree else ():
            if isinstance(node, ast.ClassDef):
                own = {
                    each.name: Method(method.file, _first_line(each))
                    for each in node.body
                    if isinstance(each, Function)
                }
                if method in own.values():
                    return own
        return {}

    def add_helpers(self, frame: Frame, pid: int, started: float) -> None:
        """The user's functions that this frame's own one calls: what they decide and do is on no stack."""
        text = None if frame in self._helped else self._text(frame.file, pid, started)
        if text is None or text.tree is None or paths.is_installed(frame.file):
            return
        self._helped.add(frame)
        around = text.around(frame.line)
        top_level = [node for node in text.tree.body if not isinstance(node, Function | ast.ClassDef)]
        wanted = callees.used_by(around[:1] or top_level)
        for file in (frame.file, *callees.imported_files(frame.file, text.tree, wanted)):
            if other := self._text(file, pid, started):
                for node in callees.definitions(other.tree, wanted, frame.line if other is text else 0):
                    self._add_function(file, other, node)
                    self._helper_files.add(file)

    def assigned_around(self, frame: Frame, pid: int, started: float) -> set[str] | None:
        """The globals that the top-level statement at this frame assigns. None without its source."""
        text = self._text(frame.file, pid, started)
        for statement in text.tree.body if text and text.tree else []:
            if statement.lineno <= frame.line <= (statement.end_lineno or 0):
                names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
                return {node.id for node in names if isinstance(node.ctx, ast.Store)}
        return None

    def _add_line(self, frame: Frame, text: _Text) -> None:
        above = "\n".join(text.lines[: frame.line - 1])
        in_long_string = above.count('"""') % 2 or above.count("'''") % 2
        if not in_long_string:
            self.files[frame.file].lines[frame.line] = redaction.mask_line(text.lines[frame.line - 1])

    def _add_top_level(self, file: str, text: _Text) -> None:
        for run in text.top_level:
            self._add_block(file, text, run)

    def _add_function(self, file: str, text: _Text, node: ast.stmt) -> set[str]:
        """With the imports of a file of the user's: they say whose `gather` or `save` it calls."""
        for run in () if paths.is_installed(file) else text.top_level:
            if all(isinstance(each, ast.Import | ast.ImportFrom) for each in run):
                self._add_block(file, text, run)
        return self._add_block(file, text, [node])

    def _add_block(self, file: str, text: _Text, statements: list[ast.stmt]) -> set[str]:
        first = _first_line(statements[0])
        if (file, first) not in self._block_names:
            block = self.files[file].blocks[first] = mask_statements(statements, text.lines, first, text.switches)
            words = Vocabulary()
            try:
                words.learn(ast.parse(f"if 1:\n{block}" if block[:1].isspace() else block))
            except SyntaxError:
                del self.files[file].blocks[first]
            self.vocabulary.names |= words.names
            self.vocabulary.literals |= words.literals
            self._block_names[file, first] = words.names
        return self._block_names[file, first]

    def _text(self, file: str, pid: int, started: float) -> _Text | None:
        with self._reading:
            if file not in self._texts:
                if text := self._read(file, pid):
                    # transformers copies a model's remote code into place after the job has started.
                    changed = text.modified > started + _CLOCK_SLACK_SECONDS and REMOTE_CODE not in file
                    self.files[file] = SourceFile(changed_since_start=changed)
                self._texts[file] = text
            return self._texts[file]

    def _read(self, file: str, pid: int) -> _Text | None:
        if not file.endswith(".py") and (file.startswith("<") or "." in os.path.basename(file)):
            return None
        if len(self._late) >= _MAX_TIMEOUTS:
            self._late.add(file)
            return None
        outcome = deadline.within(_READ_SECONDS, lambda: [_read_source(procfs.reach(pid, file))])
        if outcome is None:
            self._late.add(file)
        return outcome[0] if outcome else None


def _first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(decorator.lineno for decorator in getattr(statement, "decorator_list", []))])


def parse(source: str) -> ast.Module | None:
    """None where the job's Python has syntax that ours lacks."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return None


def _read_source(name: str) -> _Text | None:
    with suppress(SyntaxError, ValueError, LookupError):
        if found := read_whole(name, _MAX_BYTES):
            data, modified = found
            encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            # Not splitlines: a form feed does not end a line of Python.
            return _Text(re.split(r"\r\n|\r|\n", data.decode(encoding, errors="replace")), modified)
    return None
