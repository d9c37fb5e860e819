"""Words about a fix that every format shares."""

from hangdoc.diagnose.model.result import Edit, Fix


def introduction(fix: Fix) -> str:
    shifts = any(len(edit.lines) != edit.replaces for edit in fix.edits[:-1])
    order = "Make the last edit first, so that the line numbers hold." if shifts else ""
    return " ".join(filter(None, (fix.title, fix.detail, order)))


def edit_heading(edit: Edit) -> str:
    if edit.creates:
        return f"Create {edit.file} with"
    if not edit.replaces:
        return f"Insert before {edit.file}:{edit.line}"
    last = f"-{edit.line + edit.replaces - 1}" if edit.replaces > 1 else ""
    return f"Replace {edit.file}:{edit.line}{last} with"
