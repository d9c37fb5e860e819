"""gdb's `bt`, `thread apply all bt` and `info threads`."""

from __future__ import annotations

import re

from hangdoc.readers.cleanup import Line
from hangdoc.readers.traces import Trace

_CALL = r"(?:0x[0-9a-f]{1,16} in )?([\w:~?]{1,200})"
_FRAME = re.compile(rf"#(\d{{1,4}}) +{_CALL}[^(]{{0,400}}\(")
_HEADING = re.compile(r"Thread (\d{1,5}) \((?:Thread 0x\w{1,16} \()?LWP (\d{1,8})")
_LISTED = re.compile(rf'\*? *(\d{{1,5}}) +Thread 0x\w{{1,16}} \(LWP (\d{{1,8}})\) (?:"[^"]{{0,40}}" +)?{_CALL}')


def read(lines: list[Line]) -> list[Trace]:
    traces: list[Trace] = []
    headed = False
    for line in lines:
        text = line.text.strip()
        if text[:1] == "#" and (found := _FRAME.match(text)):
            if not traces or (found[1] == "0" and not headed):
                traces.append(Trace("gdb backtrace", line, main=True))
            traces[-1].add_native(found[2])
            headed = False
        elif "LWP" in text and (found := _HEADING.match(text) or _LISTED.match(text)):
            main, headed = found[1] == "1", found.re is _HEADING
            traces.append(Trace("gdb backtrace", line, main=main, pid=int(found[2]) if main else None))
            if not headed:
                traces[-1].add_native(found[3])
        elif not text.startswith("(gdb)"):
            continue
        line.known = True
    return [trace for trace in traces if trace.native]
