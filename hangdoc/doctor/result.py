"""What a check found."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

# "fail" breaks jobs here. "warn" is known to hang or hide a hang, but not on every machine or in every job.
# "unknown" could not be checked. "n/a" cannot arise here.
Status = Literal["fail", "warn", "unknown", "ok", "n/a"]
WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "unknown", "ok", "n/a")
_MOST_LISTED = 6


@dataclass(frozen=True)
class Remedy:
    text: str
    commands: tuple[str, ...] = ()
    cost: str = ""


@dataclass
class Check:
    status: Status
    summary: str
    details: list[str] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)


def together(parts: list[Check]) -> Check:
    """As bad as the worst of them, which comes first."""
    first, *others = parts = sorted(parts, key=lambda part: WORST_FIRST.index(part.status))
    details = first.details + [sentence for part in others for sentence in (part.summary, *part.details)]
    remedies = dict.fromkeys(remedy for part in parts for remedy in part.remedies)
    return Check(first.status, first.summary, details, list(remedies))


def some(names: Iterable[object]) -> str:
    told = list(map(str, names))
    rest = len(told) - _MOST_LISTED
    return ", ".join(told) if rest < 2 else f"{', '.join(told[:_MOST_LISTED])} and {rest} more"


def size(count: float) -> str:
    units = ((2**30, "GB"), (2**20, "MB"), (2**10, "KB"))
    return next((f"{count / unit:.0f} {name}" for unit, name in units if count >= unit), f"{count:.0f} bytes")
