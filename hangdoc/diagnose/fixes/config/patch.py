"""Turns edits of a package's files into one sitecustomize.py in the job's folder."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes.config.settings import config_of
from hangdoc.diagnose.frameworks.names import is_packaged, path_in_package
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.evidence.config import PATCH_FILE, PATCH_FOLDER
from hangdoc.evidence.values import MASK

_MAX_LOOK_BACK = 8
# The lines keep their numbers, since tracebacks, inspect and Triton read the file itself.
_MEND = """\
def mend(file, check, edits):  # changes a file's lines while Python loads it
    import ast, importlib.machinery
    usual = importlib.machinery.SourceFileLoader.get_code
    def get_code(loader, name):
        if not loader.path.endswith(file):
            return usual(loader, name)
        lines = list(enumerate(loader.get_source(name).split("\\n"), 1))
        assert check[1] in dict(lines).get(check[0], ""), f"{file} has changed: remove {__file__}"
        for at, replaced, new in edits:
            lines[at - 1 : at - 1 + replaced] = [(at, text) for text in new]
        tree = ast.parse("\\n".join(text for _, text in lines))
        for node in (node for node in ast.walk(tree) if hasattr(node, "end_lineno")):
            node.lineno, node.end_lineno = lines[node.lineno - 1][0], lines[node.end_lineno - 1][0]
            node.end_col_offset = max(node.col_offset, node.end_col_offset)
        return compile(tree, loader.path, "exec")
    importlib.machinery.SourceFileLoader.get_code = get_code"""


def kept_outside(case: Case, fix: Fix) -> Fix:
    """An upgrade undoes an edit in a package, and transformers overwrites its copy of remote code."""
    inside = [edit for edit in fix.edits if is_packaged(edit.file) and edit.file.endswith(".py")]
    if not inside:
        return fix
    own = [edit for edit in fix.edits if edit not in inside]
    patched = with_patch(case, fix, _mending(case, inside))
    return replace(patched, edits=[*own, *patched.edits])


def to_complete(case: Case, fix: Fix, draft: Edit) -> Fix:
    """For lines with a gap that only the user can fill."""
    detail = f"Fill in the <...>, save this as {_in_folder(case, PATCH_FILE)}, and start the job after its last line."
    return replace(fix, detail=detail, example=[*_mending(case, [draft]), f"# In the shell: {_export(case)}"])


def with_patch(case: Case, fix: Fix, lines: list[str]) -> Fix:
    config = config_of(case)
    how = "This patch leaves the package as it is. Start the job with the `export` below it, on every node."
    if config.loads_patch:
        how = "The job runs with your earlier patch. If that mends the same file, join the two lists of edits."
    elif config.has_patch:
        how = "The job was started without your earlier patch. If that has these lines, only the `export` is missing."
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


def _mending(case: Case, edits: list[Edit]) -> list[str]:
    lines = _MEND.split("\n")
    for file in dict.fromkeys(edit.file for edit in edits):
        last_first = sorted((edit for edit in edits if edit.file == file), key=lambda edit: edit.line)[::-1]
        lines.append(f"mend({path_in_package(file)!r}, {_landmark(case, last_first[0])!r}, [")
        for edit in last_first:
            lines += [f"    ({edit.line}, {edit.replaces}, [", *(f"        {new!r}," for new in edit.lines), "    ]),"]
        lines.append("])")
    return lines


def _landmark(case: Case, edit: Edit) -> tuple[int, str]:
    """A line by which the patch knows another version of the file. Its strings are masked, so it ends before them."""
    for number in range(edit.line, max(0, edit.line - _MAX_LOOK_BACK), -1):
        if text := re.split(r"""\w{0,2}["']""", case.code.line(edit.file, number) or "")[0].strip():
            return number, text
    return edit.line, ""
