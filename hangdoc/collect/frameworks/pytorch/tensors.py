"""A tensor's shape and type, never its data."""

from __future__ import annotations

import math
from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap

_DTYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64"}
_DTYPES |= {11: "bool", 15: "bfloat16"}
_INLINE_DIMENSIONS = 5
# In c10::TensorImpl the number of dimensions is followed by 5 sizes, 5 strides, the offset, numel and the dtype.
_NUMEL, _DTYPE = 12, 13
# torch releases differ in what stands before that, and in a flag before the pointer to the TensorImpl.
_POINTER_OFFSETS = (16, 24)
_DIMENSION_WORDS = (7, 8)
_AUTOGRAD_RECORD = 24
# In that record the gradient follows a std::string, whose size depends on the C++ ABI.
_GRADIENT_OFFSETS = (40, 16)


def shape_and_dtype(heap: Heap, tensor: int) -> tuple[list[int], str] | None:
    return next(filter(None, (_behind(heap, tensor + offset) for offset in _POINTER_OFFSETS)), None)


def numel(heap: Heap, weight: int) -> int:
    found = shape_and_dtype(heap, weight) if heap.is_a(weight, "Tensor") else None
    return math.prod(found[0]) if found else 0


def element_size(heap: Heap, tensor: int) -> int | None:
    """In bytes. None for a quantized weight, whose elements hold several values each."""
    found = shape_and_dtype(heap, tensor)
    return int(found[1][-2:]) // 8 if found and "float" in found[1] else None


def has_gradient(heap: Heap, tensor: int) -> bool:
    """Only where a tensor of the weight's own shape is found in its place. False also means "not readable"."""
    for pointer in (tensor + offset for offset in _POINTER_OFFSETS):
        with suppress(BadRead):
            if heap.is_a(tensor, "Tensor") and (own := _behind(heap, pointer)):
                record = heap.word(heap.word(pointer) + _AUTOGRAD_RECORD)
                gradients = (_behind(heap, record + offset) for offset in _GRADIENT_OFFSETS)
                return any(found and found[0] == own[0] for found in gradients)
    return False


def _behind(heap: Heap, pointer: int) -> tuple[list[int], str] | None:
    """Believed only where exactly one of the known layouts gives sizes that multiply to numel."""
    try:
        words = heap.words(heap.word(pointer), max(_DIMENSION_WORDS) + _DTYPE + 1)
    except BadRead:
        return None
    readings = [found for start in _DIMENSION_WORDS if (found := _reading(words[start:]))]
    return readings[0] if len(readings) == 1 else None


def _reading(words: tuple[int, ...]) -> tuple[list[int], str] | None:
    dimensions, dtype = words[0], _DTYPES.get(words[_DTYPE] & 0xFFFF)
    if not 0 <= dimensions <= _INLINE_DIMENSIONS or dtype is None:
        return None
    shape = list(words[1 : 1 + dimensions])
    return (shape, dtype) if min(shape, default=0) >= 0 and math.prod(shape) == words[_NUMEL] else None
