"""What a diagnosis says. Reports show this and decide nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from hangdoc.evidence.snapshot import Frame, MissingRanks, Rank

Verdict = Literal["hung", "waiting", "progressing", "finished", "failed", "inconclusive"]
Confidence = Literal["high", "medium", "low"]
Origin = Literal["user", "framework", "library", "stdlib"]


@dataclass(frozen=True)
class Location:
    function: str
    file: str
    line: int

    @classmethod
    def of(cls, frame: Frame) -> Location:
        return cls(frame.function, frame.file, frame.line)


@dataclass(frozen=True)
class Edit:
    """Puts `lines` in place of `replaces` lines from `line` on. With `replaces` 0 they go in before `line`."""

    file: str
    line: int
    replaces: int
    lines: list[str]


@dataclass(frozen=True)
class Fix:
    title: str
    detail: str
    cost: str
    edits: list[Edit] = field(default_factory=list)  # only where they can be applied as they stand
    example: list[str] = field(default_factory=list)  # code that the user must adapt


@dataclass(frozen=True)
class DecidingValue:
    expression: str
    values: list[tuple[list[str], str]]  # rank ids, and the value on them


@dataclass
class Finding:
    id: str
    confidence: Confidence
    summary: str
    explanation: str = ""
    suspect_ids: list[str] = field(default_factory=list)
    location: Location | None = None
    related_locations: list[Location] = field(default_factory=list)
    excerpt: list[tuple[int, str]] = field(default_factory=list)  # source around the location
    values: list[DecidingValue] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    step: int | None = None
    evidence: list[str] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)


@dataclass(frozen=True)
class ShownFrame:
    frame: Frame
    origin: Origin
    package: str
    source: str | None


@dataclass
class Group:
    """Ranks with the same stack."""

    ids: list[str]
    thread: str | None
    frames: list[ShownFrame]  # innermost first
    parts_at: int | None = None  # index of the outermost frame that not all groups share


@dataclass(frozen=True)
class RankSummary:
    rank: Rank
    state: str
    doing: str
    step: int | None


@dataclass
class Diagnosis:
    verdict: Verdict
    reason: str
    stall_seconds: float
    still_seconds: float | None = None  # for how long nothing was seen to move
    output_age_seconds: float | None = None
    step: int | None = None
    world_size: int | None = None
    ranks: list[RankSummary] = field(default_factory=list)
    missing: list[MissingRanks] = field(default_factory=list)
    only_rank_asked_for: bool = False
    groups: list[Group] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)
