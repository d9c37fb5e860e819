"""Which pages there are, and which one a user means."""

from __future__ import annotations

import re
from difflib import get_close_matches
from functools import cache
from importlib.resources import files

from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.signatures import FOR_FILES, unknown
from hangdoc.errors import CannotLook

_PATHS, _ONE_RANK = "The ranks took different paths", "One rank holds up the others"
_AROUND = "The start, the network and the end"
# Every page uses these words, and a reader may arrive at any of them first.
TERMS = (
    "A rank is one process of the job. A collective is a call that all ranks of a group must make together, "
    "such as `all_reduce` or `barrier`."
)
_SUGGESTIONS = 3


@cache
def groups() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {title: [] for title in (_PATHS, _ONE_RANK, _AROUND)}
    for signature in sorted((each for each in FOR_FILES if each is not unknown), key=lambda each: each.ID):
        tier = signature.TRAITS.tier
        is_around = tier in (Tier.START, Tier.TRANSPORT, Tier.EXIT)
        found[_AROUND if is_around else _PATHS if tier.is_a_divergence else _ONE_RANK].append(signature.ID)
    return found | {"Anything else": [unknown.ID]}


def ids() -> tuple[str, ...]:
    return tuple(name for names in groups().values() for name in names)


def source(name: str) -> str:
    return (files("hangdoc.explain") / "pages" / f"{name}.md").read_text(encoding="utf-8")


def resolve(typed: str) -> str:
    name = "-".join(re.findall(r"[^\W_]+", typed.lower()))
    if name in ids():
        return name
    listing = "`hangdoc explain` lists them all."
    nearest = " or ".join(_nearest(name))
    raise CannotLook(
        f"No kind of hang has the id {typed!r}.", f"Did you mean {nearest}? {listing}" if nearest else listing
    )


def _nearest(name: str) -> list[str]:
    # A part of an id is too short to resemble the whole, so parts are tried first.
    containing = [known for known in ids() if name and f"-{name}" in f"-{known}"]
    return containing or get_close_matches(name, ids(), _SUGGESTIONS)
