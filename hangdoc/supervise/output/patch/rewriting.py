"""An edit of masked source, as bytes for the real file: with its encoding, its line ends and its comments."""

from __future__ import annotations

import codecs
import re
from difflib import SequenceMatcher

from hangdoc.diagnose.model.result import Edit
from hangdoc.evidence.redaction import trailing_comment
from hangdoc.evidence.values import MASK
from hangdoc.report.diff import Change
from hangdoc.supervise.output.originals.original import Original, Unusable

_MASKED = f'"{MASK}"'


def changes(edits: list[Edit], original: Original) -> list[Change]:
    """The edits are of one file. Those that touch become one change."""
    found: list[Change] = []
    rows, file = original.rows, edits[0].file
    if any(row.endswith(b"\r") for row in rows):
        raise Unusable(f"{file} ends a line with a bare carriage return, which `patch` does not take for an end.")
    for edit in sorted(edits, key=lambda edit: (edit.line, edit.replaces)):
        start, stop = edit.line - 1, edit.line - 1 + edit.replaces
        is_known = stop <= len(rows) and all(line + 1 in original.seen for line in range(start, stop))
        if not is_known or start < (found[-1].stop if found else 0):
            raise Unusable(f"The edit at {file}:{edit.line} does not fit the lines that hangdoc has seen.")
        new = _encoded(_with_what_was_masked(edit, original), original, edit)
        if found and found[-1].stop == start:
            found[-1] = Change(found[-1].start, stop, found[-1].rows + new)
        else:
            found.append(Change(start, stop, new))
    return [_with_the_ends_kept(change, rows) for change in found]


def _with_what_was_masked(edit: Edit, original: Original) -> list[str]:
    """A line that is only moved keeps its strings and its comment. So does one that is rewritten around them."""
    numbers = range(edit.line, edit.line + edit.replaces)
    real = [original.lines[number - 1] for number in numbers]
    masked = [original.seen[number] or "" for number in numbers] if original.is_python else real
    lines, rewritten = list(edit.lines), list[int]()
    if any('"""' in text for text in masked):  # within a long string, nothing is a comment or a margin
        masked = []
    old, new = ([text.strip() for text in each] for each in (masked, lines))
    for kind, start, stop, first, end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        rewritten += range(start, stop) if kind != "equal" else ()
        if kind == "equal":
            for was, now in zip(range(start, stop), range(first, end), strict=True):
                beside = next((text for text in edit.lines[now:] if text.strip()), real[was])
                lines[now] = beside.removesuffix(beside.lstrip()) + real[was].lstrip() if real[was].strip() else ""
        elif kind == "replace":
            for was in range(start, stop) if 1 in (stop - start, end - first) or stop - start == end - first else ():
                now = max(range(first, end), key=lambda at: SequenceMatcher(None, old[was], new[at]).ratio())
                if not (trailing_comment(lines[now]) or lines[now].endswith("\\")):
                    lines[now] += trailing_comment(real[was]) if old[was] else ""
    lines = _with_strings(lines, [string for was in rewritten for string in _strings(masked[was], real[was])])
    if any(f'"{MASK}' in line and f'"{MASK}' not in "".join(real) for line in lines):
        raise Unusable(f"The edit at {edit.file}:{edit.line} needs a string that the snapshot does not hold.")
    return lines


def _strings(masked: str, real: str) -> list[str]:
    pattern = r"""([a-zA-Z]*["'].*?["'])""".join(map(re.escape, masked.split(_MASKED)))
    found = re.fullmatch(pattern, real.removesuffix(trailing_comment(real)).rstrip())
    return list(found.groups()) if found else []


def _with_strings(lines: list[str], strings: list[str]) -> list[str]:
    """In their order, if the lines have a place for each."""
    if sum(line.count(_MASKED) for line in lines) != len(strings):
        return lines
    left = iter(strings)
    return [re.sub(_MASKED, lambda _: next(left), line) for line in lines]


def _encoded(lines: list[str], original: Original, edit: Edit) -> list[bytes]:
    beside = (row for row in reversed(original.rows[: edit.line]) if row.endswith(b"\n"))
    end = b"\r\n" if next(beside, b"").endswith(b"\r\n") else b"\n"
    try:
        rows = [row for line in lines for row in line.split("\n")]
        return [row.encode(original.encoding, "surrogateescape") + end for row in rows]
    except UnicodeError:
        raise Unusable(f"The edit of {edit.file} has a character that {original.encoding} lacks.") from None


def _with_the_ends_kept(change: Change, rows: list[bytes]) -> Change:
    """A byte order mark stays first, and a file without a final line end stays so."""
    start, stop, new = change.start, change.stop, list(change.rows)
    if start == 0 and rows and rows[0].startswith(codecs.BOM_UTF8):
        if stop == 0 or not new:
            new, stop = [*new, *(row.removeprefix(codecs.BOM_UTF8) for row in rows[stop : stop + 1])], stop + 1
        new[:1] = [codecs.BOM_UTF8 + row for row in new[:1]]
    if new and rows and stop == len(rows) and not rows[-1].endswith(b"\n"):
        last = new[-1].rstrip(b"\r\n")
        if start == stop:
            start, new = start - 1, [rows[-1] + new[-1][len(last) :], *new]
        new[-1:] = [last] if last else []
    return Change(start, stop, new)
