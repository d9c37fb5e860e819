"""What is kept of a variable: its kind, size and numbers, never its text or data."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

# Stands in the source for a string literal that was not kept.
MASK = "…"
BOTH_WAYS = "both"

Kind = Literal["none", "bool", "int", "float", "str", "tensor", "mapping", "sequence", "module", "engine", "object"]


class Value(Struct, omit_defaults=True):
    kind: Kind
    type: str = ""
    # A string is here only if it is also a literal that was kept in the job's source.
    scalar: bool | int | float | str | None = None
    length: int | None = None
    shape: list[int] | None = None
    dtype: str | None = None
    path: str | None = None  # of a module in its model; "" is the model itself
    members: list[int] | None = None  # the ranks of a process group that is not the whole world
    group: str | None = None  # its name, which is the same on all of them
    foreign: bool = False  # a process group that new_group() did not make, so its members need not be the job's
    transfer: str | None = None  # of gloo's request, or a list of them: "send", "recv" or BOTH_WAYS
    # Keys of a mapping, positions in a sequence or attributes of an object: those that the job's source names.
    # None where they were not read, so that an absent key can be told from an unknown one.
    items: dict[str, Value] | None = None

    @property
    def holds_a_foreign_group(self) -> bool:
        return self.foreign or any(item.foreign for item in (self.items or {}).values())
