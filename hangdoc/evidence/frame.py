"""A frame of a stack or a traceback, or a line that no stack shows."""

from msgspec import Struct


class Frame(Struct, frozen=True, omit_defaults=True):
    function: str  # bare, without its class
    file: str
    line: int
    short_file: str = ""  # from the top of its package: deepspeed/runtime/engine.py
