"""py-spy's `dump`, as text or JSON, and the table of its `top`."""

from __future__ import annotations

import re

import msgspec

from hangdoc.evidence.snapshot import Frame
from hangdoc.readers import Unreadable, titles, variables
from hangdoc.readers.cleanup import Line
from hangdoc.readers.traces import Trace, frame

_FORMAT = "py-spy dump"
_PROCESS = re.compile(r"Process (\d{1,8}): ")
_COMMAND = re.compile(r"py-spy dump .{0,40}?(?:-p|--pid)[ =](\d{1,8})")
_RAY_STACK = re.compile(r"Stack dump for \S{1,40} +(\d{1,8}) ")
_PARENT = re.compile(r"Parent Process (\d{1,8}):")
_REMARK = r"(?: +(?:<[-=]|←|#|//).*)?"
_THREAD = re.compile(
    r"Thread(?: (\d{1,20})| 0x[0-9A-Fa-f]{1,16}| [.x…]{1,9})?(?: \((active|idle)(?:\+gil)?\)|(?=:? \"))"
    r':?(?: "?([^"]{1,200})"?)?' + _REMARK
)
_FRAME = re.compile(
    r"(?:(?:[-*→]|->) )?([\w.<>]{0,200}) {0,40}\(([^()]{1,400}\.py|<[\w .-]{1,80}>)(?::~?(\d{1,7}))?\)" + _REMARK
)
_SCRIPT = re.compile(r"<module> \(([\w/.-]{1,400}):(\d{1,7})\)")  # an installed command has no ".py"
_NATIVE_FILE = re.compile(
    r"[^ ()]{1,400}(?:\.so[.\d]{0,20}|\.(?:c|cc|cpp|cu|h|hpp|S|rs|pyx|pxd|pxi)(?::\d{1,7})?)\)|python[\d.]{0,5}\)"
)
_TOP_ROW = re.compile(
    r"([\d.]{1,9})% +[\d.]{1,9}% +[\d.]{1,9}s +[\d.]{1,9}s +([\w.<>]{1,200}) \(([^():]{1,400})(?::(\d{1,7}))?\)"
)
_MAX_ROWS = 200


def read_dumps(lines: list[Line]) -> list[Trace]:
    """The lines are those of one writer. VS Code copies a call stack in the same form."""
    traces: list[Trace] = []
    current: Trace | None = None
    process: Trace | None = None  # what the heading says, for each of its threads
    has_heading = has_main = paused = False

    def begin(line: Line) -> Trace:
        trace = Trace(_FORMAT, line)
        if process:
            trace.pid, trace.parent, trace.title = process.pid, process.parent, process.title
            trace.origin, process.origin = process.origin, None  # only its first thread begins a dump
        traces.append(trace)
        return trace

    for line in lines:
        text = line.text.strip()
        if text.startswith("Thread ") and (found := _THREAD.fullmatch(text)):
            main = found[3] == "MainThread" or (process is not None and found[1] == str(process.pid))
            process = None if main and has_main else process
            new = begin(line)
            new.name, new.active = found[3], found[2] == "active" if found[2] else None
            new.main = main or (False if found[3] else None)
            new.pid = new.pid or (int(found[1]) if main and found[1] and len(found[1]) < 9 else None)
            if main and current and current.main and not current.frames and not paused:
                new.frames = current.frames  # several headings above the one stack that they share
            current, has_heading, has_main, paused = new, True, has_main or main, False
        elif "(" in text and (found := _FRAME.fullmatch(text)) and (found[1] or found[3] or current):
            if current is None or (paused and current.frames and (not has_heading or current.is_whole)):
                process = None if current else process
                current, has_heading = begin(line), False
            current.add(frame(found[1] or "<module>", found[2], int(found[3] or 0)))  # Markdown swallows "<module>"
            paused = False
        elif current and text.endswith(")") and _NATIVE_FILE.fullmatch(text.rpartition(" (")[2]):
            if not current.frames:
                current.add_native(text)
        elif current and text.startswith("<module>") and (found := _SCRIPT.fullmatch(text)):
            current.add(frame("<module>", found[1], int(found[2])))
        elif found := _PROCESS.match(text) or _RAY_STACK.match(text) or _COMMAND.search(text):
            title = titles.title(text[found.end() :]) if found.re is _PROCESS else None
            process = Trace(_FORMAT, line, pid=int(found[1]), title=title, origin="new dump")
            current, has_main = None, False
        elif process and (found := _PARENT.match(text)):
            process.parent = int(found[1])
        else:
            is_a_variable = current is not None and (line.text.startswith(" " * 8) or text in ("Arguments:", "Locals:"))
            if current and is_a_variable:
                variables.keep(current.locals, current.frames, text)
            paused |= not is_a_variable and text not in ("...", "…")
            line.known |= is_a_variable or text.startswith("Python v")
            continue
        line.known = True
    return [trace for trace in traces if trace.native or (trace.frames and not _may_be_prose(trace))]


def _may_be_prose(trace: Trace) -> bool:
    return len(trace.frames) == 1 and not trace.frames[0].line and not trace.start.text.lstrip().startswith("Thread")


def read_top(lines: list[Line]) -> list[Frame]:
    rows = []
    for line in lines:
        if "% " in line.text and (found := _TOP_ROW.fullmatch(line.text.strip())):
            line.known = True
            rows.append(frame(found[2], found[3], int(found[4] or 0)))
    return rows[:_MAX_ROWS]


class _Local(msgspec.Struct):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[_Local] | None = None


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    pid: int | None = None
    thread_name: str | None = None
    os_thread_id: int | None = None
    active: bool | None = None


def read_json(data: bytes, start: Line) -> list[Trace]:
    try:
        threads = msgspec.json.decode(data, type=list[_Thread])
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise Unreadable from None
    traces = []
    for thread in threads:
        main = thread.thread_name == "MainThread" or (thread.pid is not None and thread.os_thread_id == thread.pid)
        trace = Trace("py-spy JSON", start, name=thread.thread_name, main=main, active=thread.active, pid=thread.pid)
        for each in thread.frames:
            if each.filename.endswith((".py", ">")):
                trace.add(frame(each.name, each.filename, each.line))
                for local in each.locals or ():
                    variables.keep(trace.locals, trace.frames, f"{local.name}: {local.repr}")
            elif not trace.frames:
                trace.add_native(each.name)
        traces.append(trace)
    return sorted((trace for trace in traces if trace.frames), key=lambda trace: (trace.pid or 0, not trace.main))
