"""Where 64-bit CPython keeps the fields that we read, by version. The tests of collect/ check each one."""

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
RANGE_LENGTH = 40
SET_USED = 24
INT_DIGITS = 24
STR_STATE = 32
MEMBER_DEFINITION = 40  # in the descriptor of a __slots__ entry
MEMBER_OFFSET = 16
BYTES_DATA = 32
METHOD_SELF = 24
THREAD_NEWER = 0
THREAD_OLDER = 8
THREAD_INTERPRETER = 16

FLAG_INLINE_VALUES = 1 << 2
FLAG_MANAGED_DICT = 1 << 4
FLAG_HEAP_TYPE = 1 << 9


LineFormat = Literal["starts", "ranges", "locations"]


@dataclass(frozen=True)
class Frames:
    # In a thread's state.
    current: tuple[int, ...]  # the pointers that lead to its innermost frame
    thread_ident: int
    has_native_id: bool  # in the next word
    # In a frame.
    caller: int
    code: int
    instruction: int
    instruction_bytes: int  # for each unit of that index; 0 where it is a pointer
    locals: int
    owner: int  # 0 where every frame is a function's
    tag_bits: int  # of its references
    # In a code object.
    local_count: int
    local_names: int
    line_table: int
    line_format: LineFormat


_FRAMES_3_9 = Frames(
    current=(24,),
    thread_ident=176,
    has_native_id=False,
    caller=24,
    code=32,
    instruction=104,
    instruction_bytes=1,
    locals=360,
    owner=0,
    tag_bits=0,
    local_count=28,
    local_names=72,
    line_table=120,
    line_format="starts",
)
_FRAMES_3_10 = replace(_FRAMES_3_9, instruction=96, instruction_bytes=2, locals=352, line_format="ranges")
_FRAMES_3_11 = replace(
    _FRAMES_3_10,
    current=(56, 8),
    thread_ident=152,
    has_native_id=True,
    caller=48,
    instruction=56,
    instruction_bytes=0,
    locals=72,
    local_count=80,
    local_names=96,
    line_table=136,
    line_format="locations",
)
_FRAMES_3_12 = replace(_FRAMES_3_11, current=(56, 0), thread_ident=136, caller=8, code=0, owner=70)
_FRAMES_3_13 = replace(_FRAMES_3_12, current=(72,), thread_ident=152)
_FRAMES_3_14 = replace(_FRAMES_3_13, locals=80, owner=74, tag_bits=1)


@dataclass(frozen=True)
class Layout:
    frames: Frames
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
    function_closure: int
    code_variables: int  # a tuple of names that ends with those of the closure
    code_first_line: int
    code_filename: int


_V3_9 = Layout(
    frames=_FRAMES_3_9,
    ascii_data=48,
    unicode_data=72,
    tuple_items=24,
    tagged_ints=False,
    packed_dict_keys=False,
    values_header=0,
    instance_values="none",
    type_shared_keys=0,
    function_code=16,
    function_closure=48,
    code_variables=80,
    code_first_line=40,
    code_filename=104,
)
_V3_10 = replace(_V3_9, frames=_FRAMES_3_10, function_code=48, function_closure=72)
_V3_11 = replace(
    _V3_10,
    frames=_FRAMES_3_11,
    packed_dict_keys=True,
    instance_values="pointer",
    type_shared_keys=872,
    code_variables=96,
    code_first_line=72,
    code_filename=112,
)
_V3_12 = replace(
    _V3_11,
    frames=_FRAMES_3_12,
    ascii_data=40,
    unicode_data=56,
    tagged_ints=True,
    instance_values="tagged",
    type_shared_keys=880,
    code_first_line=68,
)
_V3_13 = replace(_V3_12, frames=_FRAMES_3_13, values_header=8, instance_values="inline")
_V3_14 = replace(_V3_13, frames=_FRAMES_3_14, tuple_items=32)

LAYOUTS = {"3.9": _V3_9, "3.10": _V3_10, "3.11": _V3_11, "3.12": _V3_12, "3.13": _V3_13, "3.14": _V3_14}
