"""Words about a fix that every format shares."""

from hangdoc.diagnose.model.result import Diagnosis, Edit, Fix


def introduction(fix: Fix) -> str:
    shifts = any(len(edit.lines) != edit.replaces for edit in fix.edits[:-1])
    order = "Make the last edit first, so that the line numbers hold." if shifts else ""
    return " ".join(filter(None, (fix.title, fix.detail, order)))


def first_fix(diagnosis: Diagnosis) -> Fix | None:
    return next((fix for finding in diagnosis.findings[:1] for fix in finding.fixes), None)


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
