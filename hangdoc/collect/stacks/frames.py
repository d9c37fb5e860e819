"""The stacks of a process, read from its memory as py-spy would."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

from hangdoc.collect.memory import layout as at
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules, thread_states
from hangdoc.collect.memory.lines import line_at
from hangdoc.collect.stacks.pyspy import Local, SpyFrame, SpyThread

_MAX_FRAMES = 4096
_MAX_LOCALS = 4096
_MAX_TABLE = 1 << 22
_MAX_CODES = 4096
_OWNED_BY_THE_INTERPRETER = 3


@dataclass
class _Code:
    function: str
    file: str
    first_line: int
    table: bytes
    header_bytes: int
    lines: dict[int, int] = field(default_factory=dict)  # by offset
    names: list[str] | None = None

    def place(self, heap: Heap, offset: int) -> SpyFrame:
        if offset not in self.lines:
            self.lines[offset] = line_at(self.table, heap.layout.frames.line_format, self.first_line, offset)
        return SpyFrame(self.function, self.file, self.lines[offset])


@dataclass
class Codes:
    """The code objects that were read. That is most of the work, and the ranks of a job have much the same."""

    of_the_job: dict[object, _Code] = field(default_factory=dict)
    by_address: dict[int, tuple[object, _Code]] = field(default_factory=dict)  # with what tells it from a later one


class Threads:
    """Of one interpreter."""

    def __init__(self, heap: Heap, oldest: int, codes: Codes) -> None:
        self.interpreter = heap.word(oldest + at.THREAD_INTERPRETER)
        self.states: dict[int, int] = {}  # by Python's number for the thread, as of the last read
        self._oldest = oldest
        self._codes = Codes(codes.of_the_job)
        self._active: int | None = None  # threading's dict of them

    def read(self, heap: Heap) -> list[SpyThread]:
        """The oldest last."""
        names, where = self._names(heap), heap.layout.frames
        threads: list[SpyThread] = []
        states = {}
        for ident, state in thread_states(heap, self._oldest):
            states[ident] = state
            name, native = names.get(ident, (None, None))
            if where.has_native_id:
                native = heap.word(state + where.thread_ident + 8)
            threads.insert(0, SpyThread(self.stack(heap, state, with_locals=True), name, ident, native))
        self.states = states
        return threads

    def _names(self, heap: Heap) -> dict[int, tuple[str, int]]:
        found = {}
        with suppress(BadRead, KeyError):
            if self._active is None:
                self._active = Modules(heap, self.interpreter).globals_of("threading")["_active"]
            for ident, thread in heap.pairs(self._active):
                with suppress(BadRead, KeyError):
                    fields = heap.attributes(thread)
                    found[heap.integer(ident)] = heap.text(fields["_name"]), heap.integer(fields["_native_id"])
        return found

    def stack(self, heap: Heap, state: int, with_locals: bool) -> list[SpyFrame]:
        if heap.word(state + at.THREAD_INTERPRETER) != self.interpreter:
            raise BadRead(f"no thread at {state:#x}")
        where, stack = heap.layout.frames, list[SpyFrame]()
        frame = state
        for offset in where.current:
            frame = heap.word(frame + offset)
        for _ in range(_MAX_FRAMES):
            if not frame:
                return stack
            is_shim = where.owner and heap.read(frame + where.owner, 1)[0] >= _OWNED_BY_THE_INTERPRETER
            if not is_shim and (found := frame_at(heap, frame, self._codes, with_locals)):
                stack.append(found)
            frame = heap.word(frame + where.caller)
        raise BadRead("the frames form a cycle")


def frame_at(heap: Heap, frame: int, codes: Codes, with_locals: bool = True) -> SpyFrame | None:
    where = heap.layout.frames
    address = heap.word(frame + where.code) & ~where.tag_bits
    if (code := _code_at(heap, address, codes)) is None:
        return None
    if where.instruction_bytes:
        found = code.place(heap, heap.int32(frame + where.instruction) * where.instruction_bytes)
    else:
        found = code.place(heap, heap.word(frame + where.instruction) - address - code.header_bytes)
    if with_locals:
        if code.names is None:
            count = min(heap.int32(address + where.local_count), _MAX_LOCALS)
            code.names = [
                heap.name(each) or "" for each in heap.sequence(heap.word(address + where.local_names), count)
            ]
        slots = zip(code.names, heap.words(frame + where.locals, len(code.names)), strict=True)
        found.locals = [Local(name, held) for name, slot in slots if (held := slot & ~where.tag_bits) and slot & 3 != 3]
    return found


def place_in(heap: Heap, address: int, offset: int) -> SpyFrame | None:
    """Of the instruction so many bytes into a code object."""
    return code.place(heap, offset) if (code := _code_at(heap, address, Codes())) else None


def _code_at(heap: Heap, address: int, codes: Codes) -> _Code | None:
    layout = heap.layout
    first_line, table = heap.int32(address + layout.code_first_line), heap.word(address + layout.frames.line_table)
    mark = first_line, table, heap.read(address + layout.code_filename, 16)
    if (known := codes.by_address.get(address)) and known[0] == mark:
        return known[1]
    if not heap.is_a(address, "code"):
        raise BadRead(f"no code at {address:#x}")
    if not first_line or not heap.is_a(table, "bytes") or heap.length(table) > _MAX_TABLE:
        return None  # the interpreter's own clean-up after __init__
    file, function = map(heap.text, heap.words(address + layout.code_filename, 2))
    lines = heap.read(table + at.BYTES_DATA, heap.length(table))
    if max(len(codes.by_address), len(codes.of_the_job)) > _MAX_CODES:
        codes.by_address.clear()
        codes.of_the_job.clear()
    content = function, file, first_line, lines, heap.type_of(address).basic_size
    code = _Code(*content)
    if "<" not in function + file:  # two lambdas, or two dataclasses' __init__, may differ in their variables alone
        code = codes.of_the_job.setdefault(content, code)
    codes.by_address[address] = mark, code
    return code
