"""CPython's basic objects, read from outside. The process keeps running, so every read is bounded and checked."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from hangdoc.collect.memory import layout as at
from hangdoc.collect.memory.layout import LAYOUTS, Layout
from hangdoc.collect.system import procfs

MAX_ITEMS = 1 << 18
MAX_TEXT = 4096
MAX_BASES = 64
_CHUNK = 1024  # divides a page, so a chunk is mapped whole or not at all
_MAX_CHUNKS = 256
_word_at = struct.Struct("<q").unpack_from
_LENGTH_AND_STATE = struct.Struct(f"<q{at.STR_STATE - at.OBJECT_BODY - 8}xB")
_COMPACT_ASCII = 32 | 64


class BadRead(Exception):
    """The memory is not what it should be: freed meanwhile, or laid out in a way that we do not know."""


@dataclass(frozen=True)
class PyType:
    address: int
    name: str
    flags: int
    basic_size: int
    dict_offset: int
    bases: tuple[int, ...]  # in method resolution order, itself first
    base_names: frozenset[str]


class Heap:
    """One short read of a process. It caches types and keys by address, so it must not outlive a sample."""

    def __init__(self, memory: int | None, layout: Layout | None) -> None:
        """Without either, every read is a BadRead."""
        self.is_open = memory is not None and layout is not None
        self.layout = layout or LAYOUTS["3.9"]
        self._memory = memory if memory is not None and layout else -1
        self._chunks: dict[int, bytes] = {}
        self._types: dict[int, PyType] = {}
        self._keys: dict[int, str | None] = {}

    def read(self, address: int, size: int) -> bytes:
        """An object's fields are read one after another, so its neighbourhood is kept for a moment."""
        offset = address % _CHUNK
        if offset + size > _CHUNK or not size:
            return self._read(address, size)
        chunk = self._chunks.get(address - offset)
        if chunk is None:
            if len(self._chunks) == _MAX_CHUNKS:
                self._chunks.clear()
            chunk = self._chunks[address - offset] = self._read(address - offset, _CHUNK)
        return chunk[offset : offset + size]

    def forget_memory(self) -> None:
        """So that the next read shows whether something has changed."""
        self._chunks.clear()

    def _read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._memory, size, address) if size else b""
        except (OSError, OverflowError):
            raise BadRead(f"nothing at {address:#x}") from None
        if len(data) != size:
            raise BadRead(f"short read at {address:#x}")
        return data

    def word(self, address: int) -> int:
        # A sample reads thousands for each rank, so a kept chunk is used without a call to `read`.
        offset = address % _CHUNK
        chunk = self._chunks.get(address - offset) if offset <= _CHUNK - 8 else None
        value: int = (_word_at(chunk, offset) if chunk else _word_at(self.read(address, 8)))[0]
        return value

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{_bounded(count, MAX_ITEMS * 3)}q", self.read(address, 8 * count))

    def int32(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little", signed=True)

    def type_of(self, address: int) -> PyType:
        kind = self.word(address + at.OBJECT_TYPE)
        return self._types.get(kind) or self._type(kind)

    def is_a(self, address: int, class_name: str) -> bool:
        return class_name in self.type_of(address).base_names

    def _type(self, address: int) -> PyType:
        if address not in self._types:
            metatype = self.word(self.word(address + at.OBJECT_TYPE) + at.OBJECT_TYPE)
            if self._type_name(metatype) != "type":
                raise BadRead(f"no type at {address:#x}")
            mro = self.word(address + at.TYPE_MRO)
            bases = self.words(mro + self.layout.tuple_items, _bounded(self.word(mro + at.OBJECT_BODY), MAX_BASES))
            self._types[address] = PyType(
                address=address,
                name=self._type_name(address),
                flags=self.word(address + at.TYPE_FLAGS),
                basic_size=self.word(address + at.TYPE_BASIC_SIZE),
                dict_offset=self.word(address + at.TYPE_DICT_OFFSET),
                bases=bases,
                base_names=frozenset(self._type_name(base) for base in bases),
            )
        return self._types[address]

    def _type_name(self, address: int) -> str:
        start = self.word(address + at.TYPE_NAME)
        try:
            # Not `read`: a name may end just before an unmapped page.
            name = os.pread(self._memory, 128, start).partition(b"\0")[0].decode()
        except (OSError, OverflowError, UnicodeDecodeError):
            raise BadRead(f"no type name at {start:#x}") from None
        return name.rpartition(".")[2]

    def _expect(self, address: int, class_name: str) -> None:
        if not self.is_a(address, class_name):
            raise BadRead(f"no {class_name} at {address:#x}")

    def integer(self, address: int) -> int:
        self._expect(address, "int")
        size = self.word(address + at.OBJECT_BODY)
        count, negative = (size >> 3, size & 3 == 2) if self.layout.tagged_ints else (abs(size), size < 0)
        digits = struct.unpack(f"<{_bounded(count, 2)}I", self.read(address + at.INT_DIGITS, 4 * count))
        value: int = sum(digit << (30 * place) for place, digit in enumerate(digits))
        return -value if negative else value

    def count(self, fields: Mapping[str, int], name: str) -> int:
        """0 unless that field is there, and an int."""
        return self.integer(fields[name]) if name in fields and self.is_a(fields[name], "int") else 0

    def is_true(self, address: int) -> bool:
        return self.is_a(address, "bool") and bool(self.integer(address))

    def floating(self, address: int) -> float:
        self._expect(address, "float")
        value: float = struct.unpack("<d", self.read(address + at.OBJECT_BODY, 8))[0]
        return value

    def text(self, address: int) -> str:
        self._expect(address, "str")
        length, state = _LENGTH_AND_STATE.unpack(self.read(address + at.OBJECT_BODY, _LENGTH_AND_STATE.size))
        _bounded(length, MAX_TEXT)
        width, compact, is_ascii = state >> 2 & 7, state & 32, state & 64
        if width not in (1, 2, 4):
            raise BadRead(f"no string at {address:#x}")
        if compact:
            start = address + (self.layout.ascii_data if is_ascii else self.layout.unicode_data)
        else:
            start = self.word(address + self.layout.unicode_data)
        encoding = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width]
        return self.read(start, length * width).decode(encoding, errors="replace")

    def length(self, address: int) -> int:
        """Of a str, list, tuple, dict, deque or set."""
        is_set = self.type_of(address).base_names & {"set", "frozenset"}
        return _bounded(self.word(address + (at.SET_USED if is_set else at.OBJECT_BODY)), 1 << 40)

    def sequence(self, address: int, limit: int = MAX_ITEMS) -> tuple[int, ...]:
        if self.is_a(address, "list"):
            start = self.word(address + at.LIST_ITEMS)
        else:
            self._expect(address, "tuple")
            start = address + self.layout.tuple_items
        return self.words(start, min(self.length(address), limit))

    def pairs(self, address: int) -> list[tuple[int, int]]:
        self._expect(address, "dict")
        if self.word(address + at.OBJECT_BODY) == 0:
            return []
        return self._entries(*self.words(address + at.DICT_KEYS, 2))

    def _entries(self, keys: int, values: int) -> list[tuple[int, int]]:
        """`values` is where a split table keeps them, or 0 where they stand beside their keys."""
        if self.layout.packed_dict_keys:
            log2_index_bytes, kind, count = struct.unpack("<9xBB13xq", self.read(keys, 32))
            start, width = keys + 32 + (1 << _bounded(log2_index_bytes, 32)), 3 if kind == 0 else 2
        else:
            slots, count = struct.unpack("<8xq16xq", self.read(keys, 40))
            start, width = keys + 40 + slots * (1 if slots <= 0xFF else 2 if slots <= 0xFFFF else 4), 3
        table = self.words(start, _bounded(count, MAX_ITEMS) * width)
        held = self.words(values + self.layout.values_header, count) if values else table[width - 1 :: width]
        return [(key, value) for key, value in zip(table[width - 2 :: width], held, strict=True) if key and value]

    def _by_name(self, pairs: list[tuple[int, int]]) -> dict[str, int]:
        names = self._keys
        for key in [key for key, _ in pairs if key not in names]:
            names[key] = self.name(key) if self.is_a(key, "str") else None
        return {name: value for key, value in pairs if (name := names[key]) is not None}

    def name(self, address: int) -> str | None:
        """Of what is known to be a string, and quicker than `text`."""
        length, state = _LENGTH_AND_STATE.unpack(self.read(address + at.OBJECT_BODY, _LENGTH_AND_STATE.size))
        if state & _COMPACT_ASCII == _COMPACT_ASCII and 0 <= length <= MAX_TEXT:  # as nearly all names are
            return self.read(address + self.layout.ascii_data, length).decode("latin-1")
        return self.text(address) if self.length(address) <= MAX_TEXT else None

    @contextmanager
    def remembering(self, keys: dict[int, str | None]) -> Iterator[None]:
        """Keeps the names of keys in `keys`, beyond this sample. Only for objects that keep their attributes."""
        own, self._keys = self._keys, keys
        try:
            yield
        finally:
            self._keys = own

    def mapping(self, address: int) -> dict[str, int]:
        """The entries of a dict that have string keys."""
        return self._by_name(self.pairs(address))

    def attributes(self, address: int) -> dict[str, int]:
        """What `vars()` would give, wherever this version keeps it."""
        kind = self.type_of(address)
        if self.layout.instance_values != "none" and kind.flags & at.FLAG_MANAGED_DICT:
            table, values = self._managed_attributes(address, kind)
            if values:
                return self._by_name(self._entries(self.word(kind.address + self.layout.type_shared_keys), values))
        else:
            table = self.word(address + kind.dict_offset) if kind.dict_offset > 0 else 0
        return self.mapping(table) if table else {}

    def follow(self, variable: int, path: str) -> int:
        """To an attribute such as "_popen.pid". Raises KeyError if there is none."""
        address = self.without_cell(variable)
        for name in path.split("."):
            address = self.attributes(address)[name]
        return address

    def _managed_attributes(self, address: int, kind: PyType) -> tuple[int, int]:
        """The instance's dict, or else its bare values. The pointers stand before the object."""
        values, table = self.words(address - 32, 2)
        if self.layout.instance_values == "pointer":
            return table, 0 if table else values
        if self.layout.instance_values == "tagged":
            return (0, table + 1) if table & 1 else (table, 0)
        inline = address + kind.basic_size
        in_use = not table and kind.flags & at.FLAG_INLINE_VALUES and self.read(inline + 3, 1)[0]
        return table, inline if in_use else 0

    def class_namespaces(self, kind: PyType) -> list[dict[str, int]]:
        """What the class and each of its bases define, as far as they were written in Python."""
        written = [base for base in kind.bases if self._type(base).flags & at.FLAG_HEAP_TYPE]
        return [self.mapping(self.word(base + at.TYPE_DICT)) for base in written]

    def class_attributes(self, kind: PyType) -> dict[str, int]:
        return {name: at for namespace in reversed(self.class_namespaces(kind)) for name, at in namespace.items()}

    def slots(self, address: int) -> dict[str, int]:
        """The attributes that a class declares in `__slots__`."""
        defined = self.class_attributes(self.type_of(address))
        if "__slots__" not in defined:
            return {}
        offsets = {
            name: self.word(self.word(member + at.MEMBER_DEFINITION) + at.MEMBER_OFFSET)
            for name, member in defined.items()
            if self.is_a(member, "member_descriptor")
        }
        return {name: value for name, offset in offsets.items() if (value := self.word(address + offset))}

    def without_cell(self, address: int) -> int:
        """A variable that an inner function uses is wrapped in a cell. Gives 0 for an empty one."""
        return self.word(address + at.OBJECT_BODY) if self.is_a(address, "cell") else address

    def closure(self, function: int) -> dict[str, int]:
        """The cells that a function shares with the one around it."""
        self._expect(function, "function")
        if not (cells := self.word(function + self.layout.function_closure)):
            return {}
        names = self.sequence(self.word(self.word(function + self.layout.function_code) + self.layout.code_variables))
        return {self.text(name): cell for name, cell in zip(names[::-1], self.sequence(cells)[::-1], strict=False)}

    def function_place(self, address: int) -> tuple[str, int]:
        """The file and first line of a function, beneath any decorators that use functools.wraps."""
        for _ in range(16):
            inner = self.attributes(address).get("__wrapped__")
            if inner is None:
                break
            address = inner
        self._expect(address, "function")
        code = self.word(address + self.layout.function_code)
        self._expect(code, "code")
        return self.text(self.word(code + self.layout.code_filename)), self.int32(code + self.layout.code_first_line)


@contextmanager
def open_heap(pid: int, python: str | None) -> Iterator[Heap]:
    """It is not open for a process that we may not read, or a version whose layout we do not know."""
    version, _, patch = (python or "").rpartition(".")
    layout = LAYOUTS.get(version) if patch.isdigit() else None  # a letter marks a build with other layouts
    with procfs.memory(pid) as memory:
        yield Heap(memory, layout)


def _bounded(count: int, limit: int) -> int:
    if not 0 <= count <= limit:
        raise BadRead(f"implausible size {count}")
    return count
