"""What a diagnosis says. Reports show this and decide nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Literal, get_args

from hangdoc.diagnose.model.traits import Tier
from hangdoc.evidence.hosts import Gap, to_exclude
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

    @classmethod
    def of_any(cls, frame: Frame | None) -> Location | None:
        return cls.of(frame) if frame else None


@dataclass(frozen=True)
class Edit:
    """Puts `lines` in place of `replaces` lines from `line` on. With `replaces` 0 they go in before `line`."""

    file: str
    line: int
    replaces: int
    lines: list[str]
    creates: bool = False  # the file is new, and its folder may be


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


@dataclass(frozen=True)
class Link:
    """One step in a chain of waits. It reads as a sentence: "rank 2" "waits for its DataLoader worker 4123"."""

    who: str
    does: str
    location: Location | None = None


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
    chain: list[Link] = field(default_factory=list)  # who waits for whom, the cause last
    first_divergence: list[str] = field(default_factory=list)  # by the recorders, with the ranks' batches
    fault: Literal["code", "machine", "unknown"] = "unknown"
    suspect_hosts: list[str] = field(default_factory=list)  # to leave out
    pattern: str = ""  # on several hosts: what the suspects have in common, and where the cause lies
    tier: Tier | None = None  # its signature's, unless that sets another

    @property
    def exclude_hosts(self) -> str | None:
        return to_exclude(self.suspect_hosts)

    def at_most(self, confidence: Confidence) -> None:
        self.confidence = max(self.confidence, confidence, key=get_args(Confidence).index)


class Support(IntEnum):
    """What logs and pastes say for one account of a root."""

    POSSIBLE = auto()  # it fits, as others do
    DEFAULT = auto()  # it only says where the waits end
    HINTED = auto()  # by a name, a size, or what the log said last
    SHOWN = auto()  # by the root's own ops or stacks
    STATED = auto()  # by an error or a frame that means nothing else


@dataclass
class Hint:
    finding: Finding
    support: Support
    in_short: str = ""  # its summary as an alternative, where the first has already said who waits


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


@dataclass
class RankSummary:
    rank: Rank
    state: str
    doing: str
    step: int | None


@dataclass(frozen=True)
class Ending:
    """How a job under `hangdoc run` ended."""

    by: Literal["job", "hang", "timeout", "signal"] | None  # None while it runs on, under --no-kill
    status: int | None = None  # the job's own, as a shell gives it
    detail: str = ""


@dataclass(frozen=True)
class Patch:
    """The first fix as a diff of the files at hand, or why there is none."""

    diff: bytes = b""
    folder: str = "."  # where it applies
    in_container: bool = False
    refusal: str = ""
    lacks_source: bool = False  # where the files are, there may be a patch
    advice: str = ""  # on applying it
    commands: list[str] = field(default_factory=list)  # that write and apply it


@dataclass
class Diagnosis:
    verdict: Verdict
    reason: str
    stall_seconds: float
    still_seconds: float | None = None  # for how long nothing was seen to move
    working: bool = False  # a rank works, whether or not it moves, or an engine has nothing to do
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
    test: str | None = None
    ending: Ending | None = None
    from_files: bool = False  # logs and pastes, which do not tell the hosts
    of_several_hosts: bool = False
    gaps: list[Gap] = field(default_factory=list)
    rerun: str | None = None  # the command that gives this diagnosis again
    patch: Patch | None = None  # kept here by the output: the source may have been edited by the next report
    closeup: Any = None  # kept here by the HTML report


@dataclass(frozen=True)
class RankStatus:
    id: str
    doing: str
    step: int | None
    location: Location | None
    seen_at: float
    quiet_seconds: float


@dataclass(frozen=True)
class RankPace:
    waiting: float  # the share of its time
    is_throttled: bool


@dataclass(frozen=True)
class Status:
    """A job between verdicts."""

    word: str
    ranks: list[RankStatus]
    stall_seconds: float
