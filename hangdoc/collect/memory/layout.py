"""Where 64-bit CPython keeps the fields that we read, by version. tests/collect/test_memory.py checks each one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

# The same in every version.
OBJECT_TYPE = 8
OBJECT_BODY = 16  # the size of a container, the value of a float, the content of a cell
TYPE_NAME = 24
TYPE_BASIC_SIZE = 32
TYPE_FLAGS = 168
TYPE_DICT = 264
TYPE_DICT_OFFSET = 288
TYPE_MRO = 344
DICT_KEYS = 32
LIST_ITEMS = 24
SET_USED = 24
INT_DIGITS = 24
STR_STATE = 32
MEMBER_DEFINITION = 40  # in the descriptor of a __slots__ entry
MEMBER_OFFSET = 16

FLAG_INLINE_VALUES = 1 << 2
FLAG_MANAGED_DICT = 1 << 4
FLAG_HEAP_TYPE = 1 << 9


@dataclass(frozen=True)
class Layout:
    ascii_data: int
    unicode_data: int
    tuple_items: int
    tagged_ints: bool  # sign and length share one word
    packed_dict_keys: bool  # sizes are logarithms, and string keys carry no hash
    values_header: int  # bytes before the values of a split dict
    # Where an instance keeps its attributes until something asks for its __dict__.
    instance_values: Literal["none", "pointer", "tagged", "inline"]
    type_shared_keys: int
    function_code: int
    function_globals: int
    code_first_line: int
    code_filename: int


_V3_9 = Layout(
    ascii_data=48,
    unicode_data=72,
    tuple_items=24,
    tagged_ints=False,
    packed_dict_keys=False,
    values_header=0,
    instance_values="none",
    type_shared_keys=0,
    function_code=16,
    function_globals=24,
    code_first_line=40,
    code_filename=104,
)
_V3_10 = replace(_V3_9, function_code=48, function_globals=16)
_V3_11 = replace(
    _V3_10,
    packed_dict_keys=True,
    instance_values="pointer",
    type_shared_keys=872,
    code_first_line=72,
    code_filename=112,
)
_V3_12 = replace(
    _V3_11,
    ascii_data=40,
    unicode_data=56,
    tagged_ints=True,
    instance_values="tagged",
    type_shared_keys=880,
    code_first_line=68,
)
_V3_13 = replace(_V3_12, values_header=8, instance_values="inline")
_V3_14 = replace(_V3_13, tuple_items=32)

LAYOUTS = {"3.9": _V3_9, "3.10": _V3_10, "3.11": _V3_11, "3.12": _V3_12, "3.13": _V3_13, "3.14": _V3_14}
