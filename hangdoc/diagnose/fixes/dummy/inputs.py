"""Dummy inputs, shaped as those that another rank has."""

from __future__ import annotations

import math
import re

from hangdoc.diagnose.fixes.dummy.site import CannotWrite
from hangdoc.evidence.values import Value

_CASTS = {"float32": "float", "float64": "double", "float16": "half", "bfloat16": "bfloat16", "bool": "bool"}
_CASTS |= {"int64": "long", "int32": "int", "uint8": "byte"}
_LENGTHS = re.compile(r"(?<![a-z])(lens?|lengths?|seqlens?|num_frames)$")
_IDS = re.compile(r"(?<![a-z])(ids?|tokens|codes|index|indices|positions)$")
_MAX_ELEMENTS = 8


def is_float(value: Value | None) -> bool:
    return value is not None and "float" in (value.dtype or "")


class Inputs:
    """`like` is a tensor on the right device. `dtype` is its type: None for an activation whose type was not read."""

    def __init__(self, examples: dict[str, Value], like: str, dtype: str | None) -> None:
        self._examples, self._like, self._dtype = examples, like, dtype
        self.guessed: list[str] = []  # those whose numbers matter. No tensor's data is ever read.

    def made(self, name: str, value: Value | None) -> str:
        if value and value.shape is not None:
            return self._tensor(name, value, value.shape)
        if value and (value.scalar is not None or value.kind == "none"):
            return repr(value.scalar)
        if value is None or not value.items or not (value.length or 0) <= len(value.items) <= _MAX_ELEMENTS:
            raise CannotWrite
        if value.kind == "mapping":
            return "{" + ", ".join(f'"{key}": {self.made(key, each)}' for key, each in value.items.items()) + "}"
        if value.kind != "sequence":
            raise CannotWrite
        elements = [self.made(name, each) for each in value.items.values()]
        return (
            f"[{elements[0]}] * {len(elements)}"
            if len(set(elements)) == 1 < len(elements)
            else f"[{', '.join(elements)}]"
        )

    def _tensor(self, name: str, value: Value, shape: list[int]) -> str:
        if value.dtype not in _CASTS:
            raise CannotWrite
        fits = value.dtype == self._dtype or (is_float(value) and self._dtype is None)
        cast = "" if fits else f".{_CASTS[value.dtype]}()"
        sizes = ", ".join(map(str, shape)) or "()"
        if "mask" in name or "flag" in name or value.dtype == "bool":
            return f"{self._like}.new_ones({sizes}){cast}"
        if is_float(value) or value.dtype == "uint8" or _IDS.search(name) or len(self._examples) == 1:
            return f"{self._like}.new_zeros({sizes}){cast}"
        self.guessed.append(name)
        # A number that went through a half-precision tensor would be rounded.
        whole = self._like if value.dtype == self._dtype else f"{self._like}.new_zeros(0).{_CASTS[value.dtype]}()"
        return f"{whole}.new_tensor({self._describing(name, shape)})"

    def _describing(self, name: str, shape: list[int]) -> str:
        """Grids, sizes and lengths have to fit the dummy that they describe."""
        floats = [(key, each.shape) for key, each in self._examples.items() if is_float(each) and each.shape]
        words = set(name.split("_"))
        if not floats or not shape:
            raise CannotWrite
        described = max(floats, key=lambda each: len(words & set(each[0].split("_"))))[1]
        rows = shape[0]
        row: object
        if "grid" in name and shape[1:] == [3] and len(described) == 2:
            return repr([[1, *_sides(described[0])]])
        if "size" in name and shape[1:] == [2] and len(described) > 3:
            row = described[-2:]
        elif _LENGTHS.search(name) and not shape[1:] and described[1:] and (described[0] == rows or rows == 1):
            row = max(described[1:] if described[0] == rows else described)
        elif re.search("num_|count", name) and not shape[1:] and described[0] % rows == 0:
            row = described[0] // rows
        else:
            raise CannotWrite
        return f"[{row}]" + f" * {rows}" * (rows > 1)


def _sides(patches: int) -> tuple[int, int]:
    """Of one picture with that many. Patches are merged two by two, so the sides are even where they can be."""
    step = 2 if patches % 4 == 0 else 1
    cells = patches // step**2
    side = max(each for each in range(1, math.isqrt(cells) + 1) if cells % each == 0)
    return side * step, cells // side * step
