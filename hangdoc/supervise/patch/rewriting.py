"""An edit of masked source, as bytes for the real file: with its encoding, its line ends and its comments."""

from __future__ import annotations

import codecs
from difflib import SequenceMatcher

from hangdoc.diagnose.model.result import Edit
from hangdoc.evidence.redaction import trailing_comment
from hangdoc.evidence.values import MASK
from hangdoc.report.diff import Change
from hangdoc.supervise.source.original import Original, Unusable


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
    """A line that is only moved keeps its strings and its comment. One that is rewritten keeps its comment."""
    numbers = range(edit.line, edit.line + edit.replaces)
    real = [original.lines[number - 1] for number in numbers]
    masked = [original.seen[number] or "" for number in numbers] if original.is_python else real
    lines = list(edit.lines)
    if any('"""' in text for text in masked):  # within a long string, nothing is a comment or a margin
        masked = []
    old, new = ([text.strip() for text in each] for each in (masked, lines))
    for kind, start, stop, first, end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "equal":
            for was, now in zip(range(start, stop), range(first, end), strict=True):
                beside = next((text for text in edit.lines[now:] if text.strip()), real[was])
                lines[now] = beside.removesuffix(beside.lstrip()) + real[was].lstrip() if real[was].strip() else ""
        elif kind == "replace":
            for was in range(start, stop) if stop - start in (1, end - first) else ():
                now = max(range(first, end), key=lambda at: SequenceMatcher(None, old[was], new[at]).ratio())
                if not (trailing_comment(lines[now]) or lines[now].endswith("\\")):
                    lines[now] += trailing_comment(real[was]) if old[was] else ""
    if any(f'"{MASK}' in line and f'"{MASK}' not in "".join(real) for line in lines):
        raise Unusable(f"The edit at {edit.file}:{edit.line} needs a string that the snapshot does not hold.")
    return lines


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
