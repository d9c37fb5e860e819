"""Stacks made of `File "...", line N`: Python's own, faulthandler's, pystack's and py-bt's. Rich's and c10d's too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from hangdoc.evidence import redaction
from hangdoc.readers.cleanup import Line, squeezed
from hangdoc.readers.traces import Trace, caption, frame

TRACEBACK, FAULTHANDLER, _RECORDED = "Python traceback", "faulthandler dump", "stack of a failed collective"
_HEADINGS = (
    (re.compile(r"Traceback for thread (\d{1,8})\b"), "pystack"),
    (re.compile(r"(?:[Tt]hread 0x\w{1,16}|Stack) (?:\[.{0,40}\] )?\(most recent call first"), FAULTHANDLER),
    (re.compile(r"Traceback \(most recent call first"), "gdb py-bt"),
    (re.compile(r"(?:Traceback|Stack) \(most recent call last"), TRACEBACK),
    (re.compile(r"^\W{0,20}Thread(?: ?ID)?\b[^()]{0,60}(?:\(\w{1,20}\))?\W{0,20}$"), "stack dump"),
)
_INNERMOST_FIRST = (FAULTHANDLER, "gdb py-bt", _RECORDED)
_FILE = re.compile(r'File "([^"]{1,400})", line (\d{1,7})(,?) in(?: ([\w.<>:~]{1,200})|$)')
_UNFINISHED = re.compile(r'File(?: "[^"]{0,400}(?:",(?: line(?: \d{1,7},?(?: in)?)?)?)?)?')
_RICH = re.compile(r"([^ :]{1,400}\.py):(\d{1,7}) ?in ?([\w.<>]{1,200})")
_RICH_SOURCE = re.compile(r"❱ +\d{1,7} [│ ]*(.*)")
_RECORDED_FRAME = re.compile(r"#(\d{1,4}) ([\w.<>]{1,200}) from (\S{1,400}):(\d{1,7})")
_ERROR = re.compile(
    r"(?:[a-z_]\w{0,40}\.){0,8}((?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt|Exit)|StopIteration|Empty)(?::|$)"
)


def read(lines: list[Line]) -> list[Trace]:
    """The lines are those of one writer."""
    traces: list[Trace] = []
    current: Trace | None = None
    ranks: list[int] = []
    source_follows = paused = False

    def begin(format: str, line: Line) -> Trace:
        nonlocal ranks
        traces.append(Trace(format, line, ranks=ranks))
        ranks = []
        return traces[-1]

    for line, text in _mended(lines):
        after_a_frame, source_follows = source_follows, False
        if (
            found := ('File "' in text and _FILE.search(text))
            or (line.text[:1] == "│" and _RICH.fullmatch(text))
            or None
        ):
            file, number, function = found[1], int(found[2]), found[found.re.groups] or "<module>"
            restarts = paused and function == "<module>" and current and current.format not in _INNERMOST_FIRST
            if current is None or (restarts and current.frames):
                current = begin(FAULTHANDLER if found.re is _FILE and not found[3] else TRACEBACK, line)
            if text.startswith("(C)"):
                current.add_native(function)
            else:
                current.add(frame(function, file, number))
                current.native.clear()
                source_follows, paused = found.re is _FILE and bool(found[3]), False
        elif text[:1] == "#" and (found := _RECORDED_FRAME.fullmatch(text)):
            current = current if current and found[1] != "0" else begin(_RECORDED, line)
            current.add(frame(found[2], found[3], int(found[4])))
        elif heading := _heading(text):
            current, paused = begin(heading[0], line), False
            current.pid = heading[1]
        elif found := _ERROR.match(text):
            ended = current if current and current.format == TRACEBACK else begin(TRACEBACK, line)
            ended.error, ended.message, current = found[1], squeezed(text[found.end() : 600]), None
        elif current and current.frames and (after_a_frame or text[:1] == "❱") and text:
            shown = _RICH_SOURCE.match(text)
            # Another writer's line can land here, so only one that is indented like source counts.
            if shown or line.text.startswith("    "):
                current.sources[current.frames[-1]] = redaction.mask_line((shown[1] if shown else text)[:200])
        elif named := caption(line):
            ranks, current = named, None
        else:
            paused = True
            line.known |= current is not None and (line.text[:1] in "│╰" or not text.strip("^~ "))
            continue
        line.known = True
    for trace in traces:
        if trace.format not in _INNERMOST_FIRST:
            trace.frames.reverse()
            trace.native.reverse()
    return [trace for trace in traces if trace.frames or trace.error]


def _heading(text: str) -> tuple[str, int | None] | None:
    for pattern, format in _HEADINGS if "hread" in text or "most recent" in text else ():
        if found := pattern.search(text):
            return format, int(found[1]) if found.groups() else None
    return None


def _mended(lines: list[Line]) -> Iterator[tuple[Line, str]]:
    """An editor wraps a frame between its words, and Rich wraps one anywhere."""
    held: tuple[Line, str] | None = None
    for line in lines:
        boxed = line.text.lstrip()[:1] == "│"
        if boxed:
            line.known, line = True, replace(line, text=line.text.lstrip())
        text = line.text.strip(" │|\t")
        if held:
            line.known = True
            first, start = held
            held = None
            glue = "" if boxed or start.count('"') == 1 else " "
            if text and not text.startswith(("File ", "❱")) and (boxed or line.text[:1] != " " or start[-2:] != "in"):
                line, text = first, start + glue + text
            else:
                yield first, start
        cut = (
            text[:1] == "/" and len(text) < 400 and not _RICH.fullmatch(text) if boxed else _UNFINISHED.fullmatch(text)
        )
        if cut:
            held = line, text
        else:
            yield line, text
    if held:
        yield held
