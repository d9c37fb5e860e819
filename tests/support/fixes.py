"""Does what the first fix of a printed report says, as a user would."""

import re
from pathlib import Path

_EDIT = re.compile(
    r"^ {5}(Insert before|Replace) ([^\n]+):(\d+)(?:-(\d+))?(?: with)?\n\n(.+?)\n\n", re.MULTILINE | re.DOTALL
)


def apply_first_fix(report):
    first = report.partition("\nFix\n")[2].partition("\n  2. ")[0]
    edits = _EDIT.findall(first)
    assert edits, f"the first fix has nothing to paste:\n{first}"
    for action, file, start, end, code in sorted(edits, key=lambda edit: -int(edit[2])):
        assert "site-packages" not in file
        lines = Path(file).read_text().split("\n")
        lines[int(start) - 1 : int(end or start) if action == "Replace" else int(start) - 1] = code.split("\n")
        Path(file).write_text("\n".join(lines))
