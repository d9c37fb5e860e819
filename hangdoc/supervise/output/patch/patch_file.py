"""The file that `--report fix.patch` names, and what the user is told of it."""

from __future__ import annotations

import shlex
import zlib
from pathlib import Path

from hangdoc.collect.system import deadline
from hangdoc.diagnose.model.result import Diagnosis, Patch
from hangdoc.report.fixes import first_fix
from hangdoc.report.printable import printable

_SECONDS = 3.0
_MAX_BYTES = 4 << 20
_NOT_ENOUGH = "The patch alone is not enough. The fix also needs this, as the report explains:"


def content(diagnosis: Diagnosis) -> bytes | None:
    fix, patch = first_fix(diagnosis), diagnosis.patch
    if not (fix and patch and patch.diff):
        return None
    notes = "".join(f"# {printable(line)}\n" for line in (fix.title, *_notes(diagnosis)))
    body = notes.encode(errors="replace") + patch.diff
    return _mark(body) + b"\n" + body


def _mark(body: bytes) -> bytes:
    """By the sum, a later call knows a patch of hangdoc's that nobody has worked on."""
    return b"# Written by hangdoc (%08x)." % zlib.crc32(body)


def _notes(diagnosis: Diagnosis) -> list[str]:
    fix, patch = first_fix(diagnosis), diagnosis.patch
    rest = [_NOT_ENOUGH, *(f"  {line}" for line in fix.example)] if fix and fix.example else []
    return [*rest, *([patch.advice] if patch and patch.advice else [])]


def command(path: Path, patch: Patch) -> str:
    folder = "" if patch.folder == "." else f" -d {shlex.quote(patch.folder)}"
    return f"patch{folder} -p1 < {shlex.quote(str(path))}{'  # in the container' * patch.in_container}"


def settle(path: Path, diagnosis: Diagnosis) -> list[str]:
    """After the files are written. Without a patch, an earlier one goes. Gives the lines for the user."""
    fix, patch = first_fix(diagnosis), diagnosis.patch
    if patch and patch.diff:
        return [f"hangdoc: Wrote {path}. To apply it: {command(path, patch)}", *_notes(diagnosis)]
    if patch:
        why = patch.refusal
    elif fix:
        why = f"The first fix is not an edit that can be applied as it stands: {fix.title}"
    else:
        why = "There is no fix to apply."
    earlier = deadline.within(_SECONDS, lambda: _remove_if_ours(path))
    earlier = " Any file of that name is from before." if earlier is None else earlier
    return [f"hangdoc: No patch was written to {path}. {why}{earlier}"]


def _remove_if_ours(path: Path) -> str:
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            mark, _, body = file.read(_MAX_BYTES).partition(b"\n")
        if mark == _mark(body):
            path.unlink()
            return " hangdoc's earlier patch of that name is removed."
    except OSError:
        pass
    return " The file of that name is from before, and is not for this job."
