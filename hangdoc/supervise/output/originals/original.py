"""One of the job's files, checked against what the snapshot holds of it."""

from __future__ import annotations

import ast
import io
import os
import re
import stat
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from hangdoc.evidence.config import PATCH_FILE, Options
from hangdoc.evidence.redaction import code_may_hold_a_secret, mask_line, text_may_hold_a_secret, without_secrets
from hangdoc.evidence.snapshot import Snapshot, SourceFile
from hangdoc.evidence.values import MASK
from hangdoc.readers import config

_MAX_BYTES = 4 << 20
_BOM = "\ufeff"
# Where a snapshot has none of a YAML's settings, any YAML would match. Only one with such a key is taken for the job's.
_OF_TRAINING = {"output_dir", "model", "model_name_or_path", "distributed_type", "compute_environment"}


class Unusable(Exception):
    """Its text is a sentence for the user."""


class Missing(Unusable):
    pass


@dataclass
class Original:
    rows: list[bytes]  # with their ends
    encoding: str
    is_python: bool
    seen: dict[int, str | None] = field(default_factory=dict)  # the lines that match, and the snapshot's text of them

    @cached_property
    def lines(self) -> list[str]:
        text = b"".join(self.rows).decode(self.encoding, "surrogateescape").removeprefix(_BOM)
        return re.split(r"\r\n|\r|\n", text)[: len(self.rows)]

    def adds_nothing(self, number: int) -> bool:
        """To what the snapshot tells of this line."""
        text = self.lines[number - 1].rstrip()
        return not text or text == self.seen.get(number) == without_secrets(text)

    def may_hold_a_secret(self, number: int) -> bool:
        if self.adds_nothing(number):
            return False
        if not self.is_python:
            return text_may_hold_a_secret(self.lines[number - 1])
        span = next((span for span in self._statements if number in span), range(number, number + 1))
        return code_may_hold_a_secret("\n".join(self.lines[span.start - 1 : span.stop - 1]))

    @cached_property
    def _statements(self) -> list[range]:
        """Their lines; of a compound one, those of its head."""
        found, first = [], 0
        readable = (f"{line.encode(errors='replace').decode()}\n" for line in self.lines)
        with suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(readable.__next__):
                if token.type == tokenize.NEWLINE:
                    found.append(range(first, token.start[0] + 1))
                    first = 0
                elif token.string.strip() and token.type != tokenize.COMMENT:
                    first = first or token.start[0]
        return found


def read_original(snapshot: Snapshot, file: str, path: str, name: str) -> Original:
    """`file` is the job's name for it, `path` leads to it, and `name` is for messages. This can block."""
    is_python = file.endswith(".py") or "." not in os.path.basename(file)
    if not (is_python or file.endswith((".yaml", ".yml", ".json"))):
        raise Unusable(f"{name} is neither Python nor a configuration.")
    data = _regular_file(path, name)
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0] if is_python else "utf-8"
        original = Original(data.splitlines(keepends=True), encoding.removesuffix("-sig"), is_python)
        matches = _match(snapshot, file, original, name)
    except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError):
        matches = False
    if not matches:
        raise Unusable(f"{name} is not as it was when hangdoc saw the job.")
    return original


def _regular_file(path: str, name: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise Unusable(f"{name} is not a regular file of at most {_MAX_BYTES >> 20} MB.")
        with open(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)), "rb") as file:
            return file.read(_MAX_BYTES)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise Missing(f"{name} is not here. Run hangdoc in the job's folder, or in a copy of it.") from None
    except OSError as error:
        raise Unusable(f"{name} cannot be read: {error.strerror}.") from None


def _match(snapshot: Snapshot, file: str, original: Original, name: str) -> bool:
    copies = (each for each in snapshot.sources.values() if each.original == file)
    source = snapshot.sources.get(file) or next(copies, None)
    if original.is_python and source and source.blocks:
        return _match_python(source, original)
    text = "\n".join(original.lines)
    for known in filter(None, (rank.config for rank in snapshot.ranks)):
        for options in (known.trainer, known.accelerate):
            if options and options.file == file:
                return _match_yaml(options, text, original)
        if (saw := known.deepspeed) and saw.file == file:
            original.seen = {saw.stage.number: None} if saw.stage else {}
            return config.deepspeed_file(file, text) == replace(saw, changed_since_start=False)
        if known.has_patch and file.endswith(f"/{PATCH_FILE}"):
            return True  # hangdoc's own, to which lines are only added
    raise Unusable(f"The snapshot holds nothing by which to recognise {name}.")


def _match_yaml(saw: Options, text: str, original: Original) -> bool:
    keys = config.yaml_keys(text)
    now = config.options({}, saw.file, keys)
    in_file = {key: setting for key, setting in saw.settings.items() if setting.line}
    overridden = saw.settings.keys() - in_file.keys()
    original.seen = {(each.line or 0) + more: None for each in now.settings.values() for more in range(each.lines)}
    kept = {key: setting for key, setting in now.settings.items() if key not in overridden}
    return bool(in_file or _OF_TRAINING & keys.keys()) and (now.first_line, kept) == (saw.first_line, in_file)


def _match_python(source: SourceFile, original: Original) -> bool:
    lines = original.lines
    starting: dict[tuple[int, int], ast.stmt] = {}
    for node in ast.walk(_parse(b"".join(original.rows))):
        if isinstance(node, ast.stmt):
            starting.setdefault((node.lineno, node.col_offset), node)
    for first, block in source.blocks.items():
        rows = dict(enumerate(block.split("\n"), first))
        if first < 1 or max(rows) > len(lines):
            return False
        for saw in _statements(block, first):
            here = [node for (line, _), node in starting.items() if line == saw.lineno]
            if not any(_is_masked_as(saw, node) for node in here):
                return False
            if any(_margin(rows[line]) != _margin(lines[line - 1]) for line in _first_lines(saw)):
                return False
            top = min(node.lineno for node in (saw, *getattr(saw, "decorator_list", [])))
            original.seen |= {line: rows[line] for line in range(top, (saw.end_lineno or top) + 1)}
    single = source.lines.items()
    return all(0 < line <= len(lines) and without_secrets(mask_line(lines[line - 1])) == saw for line, saw in single)


def _parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _statements(block: str, first: int) -> list[ast.stmt]:
    is_indented = block[:1] in " \t"
    tree = ast.increment_lineno(_parse("if 1:\n" * is_indented + block), first - 1 - is_indented)
    return tree.body[0].body if is_indented and isinstance(tree.body[0], ast.If) else tree.body


def _first_lines(statement: ast.stmt) -> Iterator[int]:
    return (node.lineno for node in ast.walk(statement) if isinstance(node, ast.stmt))


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _is_masked_as(saw: object, now: object) -> bool:
    """The same code on the same lines. A mask stands for any literal."""
    if isinstance(saw, list) and isinstance(now, list):
        return len(saw) == len(now) and all(map(_is_masked_as, saw, now))
    if not isinstance(saw, ast.AST):
        return saw == now
    if any(getattr(saw, end, None) != getattr(now, end, None) for end in ("lineno", "end_lineno")):
        return False
    if isinstance(saw, ast.Constant) and isinstance(saw.value, str) and MASK in saw.value:
        return type(now).__name__ in ("Constant", "JoinedStr", "TemplateStr")
    fields = (name for name in saw._fields if name != "kind")
    return type(saw) is type(now) and all(_is_masked_as(getattr(saw, name), getattr(now, name)) for name in fields)
