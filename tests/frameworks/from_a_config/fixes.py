"""Does what the first printed fix says, which may also create a file and set a variable."""

import re
from pathlib import Path

from tests.support.fixes import apply_first_fix

_CREATE = re.compile(r"^ {5}Create ([^\n]+) with\n\n(.+?)\n\n", re.MULTILINE | re.DOTALL)


def follow_first_fix(report):
    """Gives the line of shell to run before the job."""
    first = report.partition("\nFix\n")[2].partition("\n  2. ")[0]
    if not (created := _CREATE.search(first)):
        apply_first_fix(report)
        return "true"
    Path(created[1]).parent.mkdir()
    Path(created[1]).write_text(created[2] + "\n")
    return re.search(r"^ +(export .*)", first, re.MULTILINE)[1]
