"""What a close-up holds. Reports show this and decide nothing."""

from __future__ import annotations

from dataclasses import dataclass, field

from hangdoc.diagnose.model.result import DecidingValue, Location, ShownFrame

# The label of all the cohorts that are too many to tell apart.
OTHERS = "+"


@dataclass
class Cohort:
    """Ranks that do the same with the same stack, or have none."""

    label: str  # "A" is the largest
    ids: list[str]
    names: str  # with the place in the mesh that they share
    doing: str
    group: int | None = None  # index in Diagnosis.groups
    rests_at: ShownFrame | None = None  # in the user's code, if any is on the stack


@dataclass
class Stop:
    """One frame of the merged stacks."""

    shown: ShownFrame
    excerpt: list[tuple[int, str]]
    variables: list[DecidingValue]  # those that differ first
    read_on: list[str]  # the ranks whose values these are: all in this call, on whichever of its lines
    more_variables: int = 0
    is_blamed: bool = False  # the first finding points into this function


@dataclass
class Branch:
    """Frames that some cohorts share, outermost first, and the ways in which they go on."""

    cohorts: list[Cohort]
    stops: list[Stop] = field(default_factory=list)
    resting: list[Cohort] = field(default_factory=list)  # their stacks end here
    branches: list[Branch] = field(default_factory=list)  # the suspects' first


@dataclass
class Waiter:
    """Ranks that wait for the same others, or for none."""

    ids: list[str]
    label: str | None  # of their cohort; None for ranks that were not read
    doing: str
    told: str = ""  # for whom they wait
    place: Location | None = None
    certain: bool = False
    awaited: list[Waiter] = field(default_factory=list, repr=False, compare=False)


@dataclass(frozen=True)
class Event:
    what: str
    detail: str = ""
    happened: bool = True


@dataclass
class Moment:
    name: str
    events: list[Event]  # one for each lane
    differs: bool
    mark: str = ""


@dataclass
class Track:
    """A stretch of what the ranks did, side by side."""

    title: str
    lanes: list[list[str]]  # ranks whose events are the same
    moments: list[Moment]  # in their order
    remark: str = ""


@dataclass
class Closeup:
    suspects: set[str] = field(default_factory=set)
    cohorts: list[Cohort] = field(default_factory=list)
    tree: list[Branch] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)  # furthest from the cause first
    tracks: list[Track] = field(default_factory=list)  # that with the first divergence first
    faults: list[str] = field(default_factory=list)
