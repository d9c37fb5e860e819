"""Words about a fix that every format shares."""

from hangdoc.diagnose.model.result import Diagnosis, Edit, Fix


def introduction(fix: Fix) -> str:
    return " ".join(filter(None, (fix.title, fix.detail)))


def in_order(edits: list[Edit]) -> list[Edit]:
    """As they can be made one after the other: from a file's end, where one would move the lines of the next."""
    found = []
    for file in dict.fromkeys(edit.file for edit in edits):
        own = sorted((edit for edit in edits if edit.file == file), key=lambda edit: (edit.line, edit.replaces))
        found += own[::-1] if any(len(edit.lines) != edit.replaces for edit in own[:-1]) else own
    return found


def offered(diagnosis: Diagnosis) -> list[Fix]:
    return diagnosis.findings[0].fixes if diagnosis.findings else []


def first_fix(diagnosis: Diagnosis) -> Fix | None:
    return next(iter(offered(diagnosis)), None)


def patch_offer(diagnosis: Diagnosis) -> tuple[str, list[str]] | None:
    """A sentence and its commands, for below the first fix."""
    patch, fix = diagnosis.patch, first_fix(diagnosis)
    if not (patch and patch.commands and fix):
        return None
    where = " in the job's folder" if patch.refusal else ""
    if fix.example:
        return f"A patch makes the edits, but is not enough without the rest above. To apply it{where}:", patch.commands
    return f"To apply it as a patch{where}:", patch.commands


def edit_heading(edit: Edit) -> str:
    if edit.creates:
        return f"Create {edit.file} with"
    if not edit.replaces:
        return f"Insert before {edit.file}:{edit.line}"
    last = f"-{edit.line + edit.replaces - 1}" if edit.replaces > 1 else ""
    return f"Replace {edit.file}:{edit.line}{last} with"
