"""Reads a pickle of plain data. The opcodes that import, call or build an object do not exist here."""

from __future__ import annotations

import pickletools
import warnings
from typing import Any

from hangdoc.readers import Refused, Unreadable

_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SHORT_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_GLOBALS = {"GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"}
MAX_DEPTH = 100


def is_pickle(start: bytes) -> bool:
    """The oldest protocols have no mark, and are known only by parsing to their end."""
    if start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return start.endswith(b".") and not _GLOBALS.isdisjoint([op.name for op, _, _ in pickletools.genops(start)])
    except (ValueError, OverflowError):
        return False


def load(data: bytes) -> object:
    """Tuples come back as lists. Keys are strings, so that nothing nested is ever hashed."""
    try:
        return _run(data)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise Unreadable from None


def _run(data: bytes) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}

    def take(start: int) -> list[Any]:
        if not 0 <= start <= len(stack):
            raise Unreadable
        taken, stack[start:] = stack[start:], []
        return taken

    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _VALUES or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            marks.append(len(stack))
            if len(marks) > MAX_DEPTH:
                raise Refused(f"is nested more than {MAX_DEPTH} deep")
        elif name in _GLOBALS:
            raise Refused("is a pickle that names a class or function, which loading it would run")
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name == "TUPLE" or name in _SHORT_TUPLES:
            stack.append(take(marks.pop() if name == "TUPLE" else len(stack) - _SHORT_TUPLES[name]))
        elif name in ("APPENDS", "APPEND"):
            items = take(marks.pop() if name == "APPENDS" else len(stack) - 1)
            stack[-1].extend(items)
        elif name in ("SETITEMS", "SETITEM"):
            items = take(marks.pop() if name == "SETITEMS" else len(stack) - 2)
            pairs = zip(items[::2], items[1::2], strict=True)
            stack[-1].update((key, value) for key, value in pairs if isinstance(key, str))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise Unreadable
    return stack.pop()
