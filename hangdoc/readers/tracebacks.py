"""Stacks with one frame to a line and no process around them: Python's own, faulthandler's, and debuggers'."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from msgspec import structs

from hangdoc.evidence import redaction
from hangdoc.evidence.snapshot import Frame
from hangdoc.readers import frame_lines, titles
from hangdoc.readers.cleanup import Line, squeezed
from hangdoc.readers.frame_lines import FAULTHANDLER, PDB, PYCHARM, RECORDED, TRACEBACK, FrameMaker
from hangdoc.readers.traces import Origin, Trace, frame

PYSTACK, TASK = "pystack", "asyncio task"
_HEADINGS = (
    (re.compile(r"Traceback for thread (\d{1,8})\b"), PYSTACK),
    (re.compile(r"(?:[Tt]hread (0x\w{1,16})|Stack) (?:\[.{0,40}\] )?\(most recent call first"), FAULTHANDLER),
    (re.compile(r"Traceback \(most recent call first"), "gdb py-bt"),
    (re.compile(r"^Stack for <Task "), TASK),
    (re.compile(r"(?:Traceback|Stack) \(most recent call last"), TRACEBACK),
    (re.compile(r"^\W{0,20}Thread(?: ?ID)?\b[^()]{0,60}(?:\(\w{1,20}\))?\W{0,20}$"), "stack dump"),
)
_INNERMOST_FIRST = (FAULTHANDLER, "gdb py-bt", RECORDED, PYCHARM)
_UNFINISHED = re.compile(r'File(?: "[^"]{0,400}(?:",(?: line(?: \d{1,7},?(?: in)?)?)?)?)?')
_EXCEPTION = re.compile(r"((?:(?:\w{1,60}|<locals>)\.){0,12})([A-Za-z_]\w{0,80})(?:\((\w{1,80})\))?(?::(?!:)|$)")
_SURELY_AN_ERROR = re.compile(r"[A-Z]\w*(?:Error|Exception|Interrupt|Exit)|Exception|StopIteration|Empty")
# What a shell, a logger or a person writes below a traceback that was cut short.
_NO_CLASS = re.compile(
    r"[A-Z\d_]+|Killed|Terminated|Aborted|Note|Warning|Epoch|Step|Loss|Train(?:ing|er)?|Output|Edit|Locals"
)
_RAISE = re.compile(r"raise (?:\w+\.)*(\w+)")
_MAX_MESSAGE = 1200
_LOGGED = re.compile(r"^\[|\d:\d\d:\d\d|NCCL INFO")
# The line above a traceback that says what it ended, or how it is tied to the one before.
_ORIGINS: tuple[tuple[Origin, re.Pattern[str]], ...] = (
    ("thread", re.compile(r"Exception in thread ")),
    ("process", re.compile(r"Process ([A-Za-z][\w.-]{0,80}(?::\d{1,4}){0,4}):$")),
    ("caught", re.compile(r"Exception ignored |--- Logging error ---|Error in atexit\._run_exitfuncs")),
    ("chained", re.compile(r"During handling of the above exception|The above exception was the direct cause")),
    ("chained", re.compile(r"\+?-?\+-{4,40} \d{1,4} -{4,40}$")),  # one of an exception group
    ("new dump", re.compile(r"Timeout \(\d{1,4}:\d\d:\d\d|Fatal Python error: ")),
)
_WARNING = re.compile(r"\bWARN(?:ING)?\b|\bDEBUG\b|\[(?i:warn(?:ing)?)\]|\b[Rr]etrying\b")
_GLOG_WARNING = re.compile(r"(?<!\w)W\d{4} \d\d:")
_FAILED_RANK = re.compile(r"rank +: (\d{1,5}) \(local_rank")
_RAY_TASK = re.compile(r"ray::[\w.<>]{1,200}\(\) \(pid=(\d{1,8})")


def read(lines: list[Line], make_frame: FrameMaker = frame) -> list[Trace]:
    """The lines are those of one writer."""
    reader = _Reader(make_frame)
    for line, text in _mended(lines):
        if text and reader.take(line, text):
            line.known = True
    for trace in reader.traces:
        if trace.format not in _INNERMOST_FIRST and not _is_turned(trace):
            trace.frames.reverse()
            trace.native.reverse()
    for stop, trace in pairwise(reader.traces):
        if stop.format == trace.format == PDB and stop.frames == trace.frames[:1]:
            stop.frames = []  # pdb shows where it stopped, and then the whole stack
    return [trace for trace in reader.traces if trace.frames or trace.error]


class _Reader:
    def __init__(self, make_frame: FrameMaker) -> None:
        self._make_frame = make_frame
        self.traces: list[Trace] = []
        self._open: Trace | None = None
        self._ended: Trace | None = None  # by the line before, so that its message may go on
        self._above: tuple[Origin, str | None] | None = None
        self._before: Line | None = None  # the line before, if it was of no stack
        self._failed_rank: int | None = None
        self._indent = 0
        self._source_follows = self._paused = False

    def take(self, line: Line, text: str) -> bool:
        """Whether it is a part of a stack."""
        after_a_frame, self._source_follows = self._source_follows, False
        ended, self._ended = self._ended, None
        if text.startswith(("(Pdb)", "ipdb>")) and self._open and self._open.format == PDB:
            self._open = None
        frames, format = frame_lines.read(text, self._make_frame)
        if frames and not self._only_quotes_them(text):
            self._add(line, text, frames, format, ended)
        elif heading := _heading(text):
            trace, named = self._begin(heading[0], line), heading[1] or ""
            trace.pid, trace.address = (int(named), None) if named.isdecimal() else (None, named or None)
        elif above := _origin(text):
            self._above, self._open = above, None
        elif text == "Call stack:" and ended and ended.origin == "caught":  # logging adds it to its own errors
            self._above = "caught", None
        elif "ray::" in text and (task := _RAY_TASK.search(text)):
            self._end(line, text)
            self._above = "relayed", None
            self._begin(TRACEBACK, line).pid = int(task[1])
        elif ended and _goes_on(ended.message, text):
            ended.message, self._ended = (ended.message + squeezed(text))[:_MAX_MESSAGE], ended
        elif not self._end(line, text) and not self._keep_source(line, text, after_a_frame):
            return self._pass(line, text)
        self._before = None
        return True

    def _only_quotes_them(self, text: str) -> bool:
        """An error's message may quote frames, and so may the source that raises it."""
        if not (self._open and self._open.format == TRACEBACK and self._open.frames):
            return False
        return bool(_RAISE.match(text) or ((found := _EXCEPTION.match(text)) and _SURELY_AN_ERROR.fullmatch(found[2])))

    def _begin(self, format: str, line: Line) -> Trace:
        trace = Trace(format, line)
        trace.origin, trace.name = self._above or (None, None)
        if format == TRACEBACK and trace.origin is None:
            is_relayed = "Original Traceback" in line.text
            trace.origin = "relayed" if is_relayed else "warned" if _is_a_warning(line, self._before) else None
        if line.text.lstrip().startswith("traceback :"):  # in torchelastic's summary
            trace.rank = self._failed_rank
        self.traces.append(trace)
        self._open, self._above, self._paused = trace, None, False
        return trace

    def _add(self, line: Line, text: str, frames: list[Frame], format: str, ended: Trace | None) -> None:
        trace = self._open
        if ended and ended.frames and not _is_certain(ended) and not _is_top(frames[0]):
            trace, ended.error, ended.message = ended, None, ""  # that was another writer's line
        if trace and trace.frames:
            restarts = self._paused and _is_top(trace.frames[-1] if trace.format in _INNERMOST_FIRST else frames[0])
            if restarts or text.startswith("#0 ") or (format == PDB) != (trace.format == PDB) or len(frames) > 1:
                trace = None
        self._open = trace = trace or self._begin(format, line)
        if text.startswith("(C)"):
            trace.add_native(frames[0].function)
            return
        for each in frames:
            trace.add(each)
        trace.native.clear()
        self._source_follows, self._paused = format == TRACEBACK and 'File "' in text, False
        self._indent = _indent(line)

    def _end(self, line: Line, text: str) -> bool:
        found = _EXCEPTION.match(text)
        if not found:
            return False
        trace = self._open if self._open and self._open.format == TRACEBACK else None
        module, name = found[1], found[2]
        if not _is_an_error(module, name, trace):
            if not trace or not trace.frames or _indent(line) > self._indent or _NO_CLASS.fullmatch(name):
                return False
            is_a_class = name.lstrip("_")[:1].isupper()
            is_headed = "Traceback" in trace.start.text and not self._paused
            if not (is_a_class and (module or is_headed)) and not (module and is_headed and ": " in text):
                return False
        elif trace and trace.frames and _indent(line) > self._indent > 0 and line.text[:1] == " ":
            return False  # a class in a line of source
        self._ended = trace = trace or self._begin(TRACEBACK, line)
        trace.error, trace.said, self._open = found[3] or name, text[found.end() :].lstrip(), None
        trace.message = squeezed(text[found.end() : 600])
        return True

    def _keep_source(self, line: Line, text: str, after_a_frame: bool) -> bool:
        trace = self._open
        if not trace or not trace.frames:
            return False
        if pointed := frame_lines.pointed_at(text):
            text = pointed[1]
            if not trace.frames[-1].line:
                trace.frames[-1] = structs.replace(trace.frames[-1], line=pointed[0])
        elif not after_a_frame or _indent(line) < 4:  # another writer's line can land here
            return after_a_frame
        trace.sources[trace.frames[-1]] = redaction.mask_line(text[:200])
        return True

    def _pass(self, line: Line, text: str) -> bool:
        """Beside its frames a stack may show more source, and the values of variables."""
        if text.startswith("rank ") and (found := _FAILED_RANK.match(text)):
            self._failed_rank = int(found[1])
        if self._open and (line.text[:1] in "│╰" or not text.strip("^~ ") or _indent(line) > self._indent):
            return True
        self._paused, self._before = True, line
        self._above = self._above if self._above and self._above[0] == "new dump" else None
        return False


def _indent(line: Line) -> int:
    """An exception group has a margin of bars."""
    return len(line.text) - len(line.text.lstrip(" |\t"))


def _is_a_warning(heading: Line, before: Line | None) -> bool:
    """A logger gives its level on each line, or on the one above. PyTorch's "[rank0]: " is of an uncaught error."""
    lead = titles.prefix(heading) + heading.text.partition("Traceback")[0][:300]
    if _WARNING.search(lead) or _GLOG_WARNING.search(lead):
        return True
    is_plain = heading.rank is None and "ERROR" not in lead and heading.text.startswith("Traceback")
    return bool(is_plain and before and before.number == heading.number - 1 and _WARNING.search(before.raw[:300]))


def _is_top(frame: Frame) -> bool:
    return frame.function == "<module>"


def _is_turned(trace: Trace) -> bool:
    """People who shorten a stack write it in either order."""
    return len(trace.frames) > 1 and ".py:" in trace.start.text and _is_top(trace.frames[-1]) > _is_top(trace.frames[0])


def _is_an_error(module: str, name: str, above: Trace | None) -> bool:
    """By its name, or because the line of source above it raises that name."""
    if _SURELY_AN_ERROR.fullmatch(name) or (module and name.endswith(("Failed", "Timeout"))):
        return True
    raised = _RAISE.match(above.sources.get(above.frames[-1], "")) if above and above.frames else None
    return bool(raised and raised[1] == name)


def _is_certain(trace: Trace) -> bool:
    return bool(_SURELY_AN_ERROR.fullmatch(trace.error or ""))


def _goes_on(message: str, text: str) -> bool:
    """The next line may as well be a log's."""
    if len(message) >= _MAX_MESSAGE or _LOGGED.search(text[:80]):
        return False
    return message.endswith(":") or text.startswith(("nccl", "Last error:"))


def _origin(text: str) -> tuple[Origin, str | None] | None:
    for origin, pattern in _ORIGINS if text[0] in "EPDTF+-^" else ():
        if found := pattern.match(text.removeprefix("^C")):
            return origin, found[1] if found.groups() else None
    return None


def _heading(text: str) -> tuple[str, str | None] | None:
    """Its format, and the thread's id or address."""
    for pattern, format in _HEADINGS if "hread" in text or "most recent" in text else ():
        if found := pattern.search(text):
            return format, found[1] if found.groups() else None
    return None


def _mended(lines: list[Line]) -> Iterator[tuple[Line, str]]:
    """An editor wraps a frame between its words, and Rich wraps one anywhere."""
    held: tuple[Line, str] | None = None
    for line in lines:
        boxed = line.text.lstrip()[:1] == "│"
        if boxed:
            line.known, line = True, replace(line, text=line.text.lstrip())
        text = line.text.strip(" │|\t")
        if text[:1] == "╰" and (below := text.partition("╯")[2]):  # a box is as wide as a line that was wrapped
            text = below
        if held:
            line.known = True
            first, start = held
            held = None
            glue = "" if boxed or start.count('"') == 1 else " "
            if text and not text.startswith(("File ", "❱")) and (boxed or line.text[:1] != " " or start[-2:] != "in"):
                line, text = first, start + glue + text
            else:
                yield first, start
        is_a_path = boxed and text[:1] == "/" and len(text) < 400
        if (is_a_path and not frame_lines.read(text)[0]) or (not boxed and _UNFINISHED.fullmatch(text)):
            held = line, text
        else:
            yield line, text
    if held:
        yield held
