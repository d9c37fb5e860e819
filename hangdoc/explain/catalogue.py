"""Which pages there are, and which one a user means."""

from __future__ import annotations

import re
from difflib import get_close_matches
from importlib.resources import files

from hangdoc.errors import CannotLook

GROUPS = {
    "The ranks took different paths": (
        "zero3-divergent-module",
        "zero3-unsynced-generate",
        "fsdp-divergent-module",
        "collective-mismatch",
        "rank-conditional-collective",
        "uneven-steps",
        "unused-parameters",
        "p2p-deadlock",
    ),
    "One rank holds up the others": (
        "rank-died",
        "rank-stopped",
        "device-fault",
        "dataloader-stall",
        "stale-lock",
        "debugger-prompt",
        "thread-deadlock",
        "blocking-io",
        "busy-rank",
        "compile-stall",
    ),
    "The start, the network and the end": ("rendezvous-incomplete", "transport-stall", "teardown-hang"),
    "Anything else": ("unknown",),
}
# Every page uses these words, and a reader may arrive at any of them first.
TERMS = (
    "A rank is one process of the job. A collective is a call that all ranks of a group must make together, "
    "such as `all_reduce` or `barrier`."
)
_SUGGESTIONS = 3


def ids() -> tuple[str, ...]:
    return tuple(name for names in GROUPS.values() for name in names)


def source(name: str) -> str:
    return (files("hangdoc.explain") / "pages" / f"{name}.md").read_text(encoding="utf-8")


def resolve(typed: str) -> str:
    name = "-".join(re.findall(r"[^\W_]+", typed.lower()))
    if name in ids():
        return name
    listing = "`hangdoc explain` lists them all."
    nearest = " or ".join(_nearest(name))
    raise CannotLook(f"There is no signature {typed!r}.", f"Did you mean {nearest}? {listing}" if nearest else listing)


def _nearest(name: str) -> list[str]:
    # A part of an id is too short to resemble the whole, so parts are tried first.
    containing = [known for known in ids() if name and f"-{name}" in f"-{known}"]
    return containing or get_close_matches(name, ids(), _SUGGESTIONS)
