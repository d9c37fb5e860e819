"""Fixes for lines that are not the user's own: an upgrade undoes an edit in a package."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes.config.settings import config_of, is_an_option
from hangdoc.diagnose.frameworks.names import is_packaged, path_in_package
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.evidence.config import PATCH_FILE, PATCH_FOLDER
from hangdoc.evidence.snapshot import SourceFile
from hangdoc.evidence.values import MASK

# Its files are links to blobs, which other revisions share.
_HUB_CACHE = re.compile(r"/models--[^/]+/snapshots/")


def editable(case: Case, file: str) -> str | None:
    """The file itself, or the one in the model's folder of which transformers runs a copy."""
    if not is_packaged(file):
        return file
    original = case.snapshot.sources.get(file, SourceFile()).original
    return None if not original or is_packaged(original) or _HUB_CACHE.search(original) else original


def kept_outside(case: Case, fixes: list[Fix]) -> list[Fix]:
    """Those that would edit a package only show their lines, behind any that can be applied."""
    moved = [_moved(case, fix) for fix in fixes]
    shown = [fix for fix, was in zip(moved, fixes, strict=True) if was.edits and not fix.edits]
    return sorted(moved, key=lambda fix: not (fix.edits or is_an_option(fix))) if shown else moved


def _moved(case: Case, fix: Fix) -> Fix:
    files = [editable(case, edit.file) for edit in fix.edits]
    if all(files):
        return replace(fix, edits=[replace(edit, file=file or "") for edit, file in zip(fix.edits, files, strict=True)])
    how = "Clone that package, install it with `pip install -e`, and make this change there:"
    if any("/transformers_modules/" in edit.file for edit in fix.edits):
        how = "Download the model to a folder, load it from there, and make this change in that folder:"
    lines = [line for edit in fix.edits for line in (_heading(edit), *edit.lines)]
    detail = f"{fix.detail} The lines are not in a file of yours. {how}".strip()
    return replace(fix, detail=detail, edits=[], example=[*lines, *fix.example])


def _heading(edit: Edit) -> str:
    place = f"{path_in_package(edit.file).lstrip('/')}:{edit.line}"
    if edit.replaces > 1:
        place += f"-{edit.line + edit.replaces - 1}"
    action = "Before" if not edit.replaces else "In place of" if edit.lines else "Delete"
    return f"# {action} {place}"


def at_start_up(case: Case, fix: Fix, lines: list[str]) -> Fix:
    """Lines for a sitecustomize.py in the job's folder, where there is no script to hold them."""
    config = config_of(case)
    how = "Python loads this file once it is on the path: run the `export` below before the job, on every node."
    if config.loads_patch:
        how = "The job loads this file already."
    elif config.has_patch:
        how = "The job was started without this file. If it has these lines, only the `export` is missing."
    edit = Edit(_in_folder(case, PATCH_FILE), 1, 0, lines, creates=not config.has_patch)
    example = [] if config.loads_patch else [_export(case)]
    return replace(fix, detail=f"{fix.detail} {how}".strip(), edits=[edit], example=example)


def _folder(case: Case) -> str | None:
    """Not one that has lost a part to redaction, or that a terminal would not show as it is."""
    folder = config_of(case).folder
    return folder if folder and MASK not in folder and folder.isprintable() else None


def _in_folder(case: Case, name: str) -> str:
    folder = _folder(case)
    return f"{folder.rstrip('/')}/{name}" if folder else name


def _export(case: Case) -> str:
    """Last on the path, since hangdoc's agent runs the next sitecustomize and this one does not."""
    folder = shlex.quote(_in_folder(case, PATCH_FOLDER)) if _folder(case) else f'"$PWD"/{PATCH_FOLDER}'
    return f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{folder}'
