"""The exception that a thread is handling, with its traceback. Nothing has printed it yet."""

from __future__ import annotations

import struct
from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect.memory import layout as at
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import oldest_thread, thread_states
from hangdoc.collect.memory.lines import line_at

_MAX_DEPTH = 1100
_MAX_NESTED = 64
_MAX_LINE_TABLE = 1 << 20
_EXCEPTION_ARGUMENTS = 24
_TRACEBACK_NEXT = 16
_TRACEBACK_INSTRUCTION = 32


@dataclass(frozen=True)
class _Offsets:
    handled: int  # in a thread's state: the stack of exceptions being handled
    value: int  # in an item of that stack
    previous: int
    traceback: int  # in an exception; its context follows
    frame_code: tuple[int, ...]  # from a frame object to its code


_OFFSETS = {
    "3.9": _Offsets(144, 8, 24, 32, (32,)),
    "3.10": _Offsets(144, 8, 24, 32, (32,)),
    "3.11": _Offsets(120, 0, 8, 40, (24, 32)),
    "3.12": _Offsets(104, 0, 8, 40, (24, 0)),
    "3.13": _Offsets(120, 0, 8, 40, (24, 0)),
    "3.14": _Offsets(120, 0, 8, 40, (24, 0)),
}


@dataclass
class Raised:
    type: str
    text: str  # not redacted
    traceback: list[tuple[str, str, int]]  # function, file and line; innermost first


class ErrorReader:
    def __init__(self, heap: Heap, python: str) -> None:
        self._heap = heap
        self._offsets = _OFFSETS[python.rpartition(".")[0]]

    def being_handled(self, interpreter: int, thread_id: int) -> Raised | None:
        with suppress(BadRead):
            for ident, state in thread_states(self._heap, oldest_thread(self._heap, interpreter)):
                if ident == thread_id:
                    return self._innermost_handled(self._heap.word(state + self._offsets.handled))
        return None

    def read(self, exception: int) -> Raised | None:
        """None for what is no failure, such as sys.exit(0)."""
        heap = self._heap
        with suppress(BadRead):
            if not heap.is_a(exception, "BaseException") or heap.is_a(exception, "GeneratorExit"):
                return None
            arguments = heap.sequence(heap.word(exception + _EXCEPTION_ARGUMENTS), 2)
            text = " ".join(filter(None, map(self._text, arguments)))
            if heap.is_a(exception, "SystemExit"):
                context = heap.word(exception + self._offsets.traceback + 8)
                if text in ("", "0"):
                    return None
                if context and not heap.is_a(context, "SystemExit"):
                    return self.read(context)
            return Raised(heap.type_of(exception).name, text, self._traceback(exception))
        return None

    def _text(self, address: int) -> str:
        with suppress(BadRead):
            return str(self._heap.integer(address)) if self._heap.is_a(address, "int") else self._heap.text(address)
        return ""

    def _innermost_handled(self, item: int) -> Raised | None:
        """Each running generator has an item of its own."""
        for _ in range(_MAX_NESTED):
            if not item:
                break
            value = self._heap.word(item + self._offsets.value)
            if value and (found := self.read(value)):
                return found
            item = self._heap.word(item + self._offsets.previous)
        return None

    def _traceback(self, exception: int) -> list[tuple[str, str, int]]:
        heap = self._heap
        places: list[tuple[str, str, int]] = []
        entry = heap.word(exception + self._offsets.traceback)
        while entry and len(places) < _MAX_DEPTH and heap.is_a(entry, "traceback"):
            following, code = heap.words(entry + _TRACEBACK_NEXT, 2)
            for offset in self._offsets.frame_code:
                code = heap.word(code + offset) & ~3  # 3.14 tags its references
            instruction, line = struct.unpack("<ii", heap.read(entry + _TRACEBACK_INSTRUCTION, 8))
            file, function = map(heap.text, heap.words(code + heap.layout.code_filename, 2))
            places.append((function, file, line if line > 0 else self._line(code, instruction)))
            entry = following
        return places[::-1]

    def _line(self, code: int, instruction: int) -> int:
        """From 3.11.7 on, a traceback works its line out only when asked."""
        heap = self._heap
        table = heap.word(code + heap.layout.frames.line_table)
        size = min(max(heap.word(table + at.OBJECT_BODY), 0), _MAX_LINE_TABLE)
        first = heap.int32(code + heap.layout.code_first_line)
        return line_at(heap.read(table + at.BYTES_DATA, size), "locations", first, instruction)
