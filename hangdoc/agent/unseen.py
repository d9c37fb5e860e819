"""Keeps the agent's thread out of the job's view of its own threads.

`threading` does not know it, or the job might count it and wait for it. So `sys` must not list it either: a stack
dumper looks up the one list in the other.
"""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

threads: set[int] = set()


def hide() -> None:
    for name in ("_current_frames", "_current_exceptions"):
        if hasattr(sys, name):
            setattr(sys, name, _WithoutOurs(getattr(sys, name)))


class _WithoutOurs:
    """Not a function, which would turn into a method where the job keeps it in a class."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__, self.__name__, self.__doc__ = original, original.__name__, original.__doc__

    def __call__(self) -> dict[int, Any]:
        found = {ident: each for ident, each in self.__wrapped__().items() if ident not in threads}
        if self.__name__ == "_current_frames":
            found[get_ident()] = sys._getframe().f_back  # the caller's, as without us
            if found[get_ident()] is None:
                del found[get_ident()]
        return found
