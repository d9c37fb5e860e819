"""From a fix's edits to a diff that holds no secret, or to the reason why there is none."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from hangdoc.collect.system import deadline
from hangdoc.diagnose.model.result import Edit, Patch
from hangdoc.evidence.redaction import without_secrets
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.evidence.values import MASK
from hangdoc.report import diff
from hangdoc.report.diff import Change
from hangdoc.supervise.output.originals import lookup
from hangdoc.supervise.output.originals.original import Missing, Original, Unusable
from hangdoc.supervise.output.patch import rewriting

_SECONDS = 3.0
_CONTEXT = 3
_WITHOUT_CONTEXT = "A line beside an edit may hold a secret and is left out, so `git apply` needs --unidiff-zero."


def make_patch(edits: list[Edit], snapshot: Snapshot, is_live: bool) -> Patch:
    def attempt() -> Patch:
        try:
            return _make(edits, snapshot, is_live)
        except Unusable as cause:
            return Patch(refusal=str(cause), lacks_source=isinstance(cause, Missing))
        except Exception as error:  # that must not cost the user the report, or the job's end
            return Patch(refusal=f"The source could not be read ({type(error).__name__}).")

    late = Patch(refusal=f"Reading the job's source did not finish in {_SECONDS:g} s.", lacks_source=True)
    return deadline.within(_SECONDS, attempt) or late


def _make(edits: list[Edit], snapshot: Snapshot, is_live: bool) -> Patch:
    new = list(dict.fromkeys(edit.file for edit in edits if edit.creates))
    files = list(dict.fromkeys(edit.file for edit in edits if edit.file not in new))
    place, originals = lookup.find(snapshot, files, new, is_live)
    # `patch` refuses a name that leads out of its folder.
    top = os.path.commonpath([place.folder, *map(os.path.dirname, place.paths.values())])
    parts, advice = [], ""
    for file, path in place.paths.items():
        own, name = [edit for edit in edits if edit.file == file], Path(path).relative_to(top).as_posix()
        if MASK in name or without_secrets(name) != name:
            raise Unusable(f"The name of {file} may hold a secret.")
        if file in new:
            if os.path.lexists(place.root + path):
                raise Unusable(f"{path} exists already.")
            parts.append(diff.creation(name, [f"{line}\n".encode() for edit in own for line in edit.lines]))
            continue
        original = originals[file]
        changes = _with_context(rewriting.changes(own, original), original, file)
        parts.append(diff.of_file(name, original.rows, changes))
        if any(not change.after and change.stop < len(original.rows) for change in changes):
            advice = _WITHOUT_CONTEXT
    is_here = not place.root and top == os.path.realpath(".")
    return Patch(b"".join(parts), "." if is_here else top, bool(place.root), advice=advice)


def _with_context(changes: list[Change], original: Original, file: str) -> list[Change]:
    """Only lines that the snapshot has in full, but for the one after a change, which `git apply` insists on."""
    found: list[Change] = []
    for change in changes:
        for number in range(change.start + 1, change.stop + 1):
            if original.may_hold_a_secret(number):
                raise Unusable(f"A patch would quote {file}:{number}, which may hold a secret. Make the edit by hand.")
        below = range(change.stop + 1, len(original.rows) + 1)[:_CONTEXT]
        after = _count_plain(original, below[1:]) + 1 if below and not original.may_hold_a_secret(below[0]) else 0
        before = _count_plain(original, range(change.start, 0, -1)[:_CONTEXT])
        if change.start == change.stop and below and not after:
            change, before = _anchored(change, original, file, found[-1].stop if found else 0), 0
        found.append(replace(change, before=before, after=after))
    return found


def _count_plain(original: Original, numbers: range) -> int:
    return next((count for count, number in enumerate(numbers) if not original.adds_nothing(number)), len(numbers))


def _anchored(change: Change, original: Original, file: str, free_from: int) -> Change:
    """Rewrites the line above. `git apply` would put an insertion without context at the end of the file."""
    if change.start <= free_from or original.may_hold_a_secret(change.start):
        raise Unusable(f"A patch would quote {file}:{change.stop + 1}, which may hold a secret. Make the edit by hand.")
    return Change(change.start - 1, change.stop, [original.rows[change.start - 1], *change.rows])
