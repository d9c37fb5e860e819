"""py-spy's `dump`, as text or JSON, and the table of its `top`."""

from __future__ import annotations

import re

import msgspec

from hangdoc.evidence.lifecycle import Place
from hangdoc.evidence.snapshot import as_places
from hangdoc.readers import Unreadable, variables
from hangdoc.readers.cleanup import Line
from hangdoc.readers.traces import Trace, caption, frame

_FORMAT = "py-spy dump"
_PROCESS = re.compile(r"Process (\d{1,8}): ")
_COMMAND = re.compile(r"py-spy dump .{0,40}?(?:-p|--pid)[ =](\d{1,8})")
_LOCAL_RANK = re.compile(r"--local[_-]rank[= ](\d{1,5})\b")
_THREAD = re.compile(r'Thread (?:(\d{1,20})|0x[0-9A-Fa-f]{1,16})(?: \((active|idle)(?:\+gil)?\)|(?=: "))(?:: "(.*)")?')
_FRAME = re.compile(r"([\w.<>]{0,200}) ?\(([^()]{1,400}\.py|<[\w .]{1,80}>):(\d{1,7})\)(?: +(?:<-|#).*)?")
_NATIVE_FILE = re.compile(
    r"[^ ()]{1,400}(?:\.so[.\d]{0,20}|\.(?:c|cc|cpp|cu|h|hpp|S|pyx):\d{1,7})\)|python[\d.]{0,5}\)"
)
_TOP_ROW = re.compile(
    r"([\d.]{1,9})% +[\d.]{1,9}% +[\d.]{1,9}s +[\d.]{1,9}s +([\w.<>]{1,200}) \(([^():]{1,400})(?::(\d{1,7}))?\)"
)
_MAX_ROWS = 200


def read_dumps(lines: list[Line]) -> list[Trace]:
    """The lines are those of one writer."""
    traces: list[Trace] = []
    current: Trace | None = None
    ranks: list[int] = []
    pid, local_rank, has_heading, paused = None, None, False, False
    for line in lines:
        text = line.text.strip()
        if found := _THREAD.fullmatch(text):
            main = found[3] == "MainThread" or (pid is not None and found[1] == str(pid))
            new = Trace(_FORMAT, line, name=found[3], main=main or (False if found[3] else None), ranks=ranks)
            new.active, new.local_rank = found[2] == "active" if found[2] else None, local_rank
            new.pid = pid or (int(found[1]) if main and found[1] and len(found[1]) < 9 else None)
            if main and current and current.main and not current.frames and not paused:
                new.frames = current.frames  # several headings above the one stack that they share
            traces.append(current := new)
            has_heading, paused = True, False
            if main:
                pid, local_rank, ranks = None, None, []
        elif found := _FRAME.fullmatch(text):
            if current is None or (paused and current.frames and (not has_heading or _is_whole(current))):
                traces.append(current := Trace(_FORMAT, line, pid=pid, local_rank=local_rank, ranks=ranks))
                pid, local_rank, ranks, has_heading = None, None, [], False
            current.add(frame(found[1] or "<module>", found[2], int(found[3])))  # Markdown swallows "<module>"
            paused = False
        elif current and text.endswith(")") and _NATIVE_FILE.fullmatch(text.rpartition(" (")[2]):
            if not current.frames:
                current.add_native(text)
        elif found := _PROCESS.match(text) or ("py-spy" in text and _COMMAND.search(text)) or None:
            given = _LOCAL_RANK.search(text)
            pid, local_rank, current = int(found[1]), int(given[1]) if given else None, None
        elif named := caption(line):
            ranks, current = named, None
        else:
            is_a_variable = current is not None and (line.text.startswith(" " * 8) or text in ("Arguments:", "Locals:"))
            if current and is_a_variable:
                variables.keep(current.locals, current.frames, text)
            paused |= not is_a_variable and text not in ("...", "…")
            line.known |= is_a_variable or text.startswith("Python v")
            continue
        line.known = True
    return [trace for trace in traces if trace.frames or trace.native]


def _is_whole(trace: Trace) -> bool:
    return trace.frames[-1].function in ("<module>", "_bootstrap", "_run_module_as_main")


def read_top(lines: list[Line]) -> list[Place]:
    rows = []
    for line in lines:
        if "% " in line.text and (found := _TOP_ROW.fullmatch(line.text.strip())):
            line.known = True
            rows.append(frame(found[2], found[3], int(found[4] or 0)))
    return as_places(rows[:_MAX_ROWS])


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
