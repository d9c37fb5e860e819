"""One line of a stack, as each tool but py-spy and gdb writes it."""

from __future__ import annotations

import re
from collections.abc import Callable

from hangdoc.evidence.snapshot import Frame

FrameMaker = Callable[[str, str, int], Frame]  # of a function, a file and a line

TRACEBACK, FAULTHANDLER, RECORDED = "Python traceback", "faulthandler dump", "stack of a failed collective"
PDB, PYCHARM = "pdb stack", "debugger's call stack"

_NAME = r"(?P<function>[\w.<>]{1,200})"
_LINE = r"(?P<line>\d{1,7})"
_PATH = r"(?P<file>(?:[A-Z]:)?[^ :()]{1,400}\.py|<[\w .-]{1,80}>)"
_FILE = re.compile(r'File "([^"]{1,400})", line (\d{1,7})(,?) in(?: ([\w.<>:~]{1,200})|$)')
_SUMMARY = re.compile(r"<FrameSummary file ([^,]{1,400}), line (\d{1,7}) in (<\w{1,20}>|\w{1,200})>")
# What the line must hold, its form, and the format of a stack that has no heading.
_FORMS = [
    (sign, re.compile(form), format)
    for sign, form, format in (
        ("in", rf"{_PATH}:{_LINE}:? ?in ?{_NAME}", TRACEBACK),  # Rich and pytest
        (" from ", rf"#\d{{1,4}} {_NAME} from (?P<file>\S.{{0,400}}):{_LINE}", RECORDED),
        (
            "()",
            rf"(?:\(Pdb\)|ipdb>)?[> ]{{0,4}}(?:\[\d{{1,4}}\][> ]{{0,4}})?{_PATH}\({_LINE}\){_NAME}\(\)(?:->.*)?",
            PDB,
        ),
        (".py:", rf"{_NAME}, {_PATH}:{_LINE}", PYCHARM),
        # IPython 8 and later, and before. The older gives the line's number only beside the source.
        ("File ", rf"File {_PATH}:{_LINE}(?:, in {_NAME}(?:\(.*)?)?", TRACEBACK),
        ("In", rf"(?:Cell|Input) (?P<file>In ?\[\d{{1,6}}\])(?:, line {_LINE})?(?:, in (?:{_NAME}\(|<).*)?", TRACEBACK),
        (" in ", rf"{_PATH} in (?:<cell line: \d{{1,7}}>\(\)|<module>(?:\(\))?|{_NAME}\(.*)", TRACEBACK),
    )
]
_POINTED_AT = re.compile(r"(?:❱ +|-{0,6}> +)(\d{1,7}) [│ ]*(.*)|-> (.*)")


def read(text: str, frame: FrameMaker = Frame) -> tuple[list[Frame], str]:
    """The line's frames and their format. It has several where a list of them was printed."""
    if 'File "' in text and (rows := _FILE.findall(text)):
        frames = [frame(function or "<module>", file, int(line)) for file, line, _, function in rows]
        return frames, TRACEBACK if rows[0][2] else FAULTHANDLER
    if "<FrameSummary" in text:
        return [frame(function, file, int(line)) for file, line, function in _SUMMARY.findall(text)], TRACEBACK
    if ".py" in text or text.startswith(("<", "Cell In", "Input In", "File <", "#")):
        for sign, form, format in _FORMS:
            if sign in text and (found := form.fullmatch(text)):
                line = int(found.groupdict().get("line") or 0)
                return [frame(found["function"] or "<module>", found["file"], line)], format
    return [], ""


def pointed_at(text: str) -> tuple[int, str] | None:
    """The number, or 0, and the text of the source line that Rich, IPython or pdb marks as the current one."""
    found = _POINTED_AT.fullmatch(text) if text[:1] in "❱->" else None
    return (int(found[1] or 0), found[2] or found[3] or "") if found else None
