"""Words about a fix that every format shares."""

from hangdoc.diagnose.result import Edit


def edit_heading(edit: Edit) -> str:
    if not edit.replaces:
        return f"Insert before {edit.file}:{edit.line}"
    last = f"-{edit.line + edit.replaces - 1}" if edit.replaces > 1 else ""
    return f"Replace {edit.file}:{edit.line}{last} with"
