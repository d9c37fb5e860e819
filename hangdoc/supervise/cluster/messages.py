"""What a collector is asked, and what it answers. A change here raises `framing.PROTOCOL`."""

from __future__ import annotations

from msgspec import MsgspecError, Raw, Struct, json

from hangdoc.diagnose.model.result import RankPace, RankStatus
from hangdoc.evidence.hosts import JobMark, Roster


class Wanted(Struct, omit_defaults=True):
    """Which job. It comes with each request, for a collector that has only just joined."""

    mark: JobMark | None = None
    slurm_job: int | None = None
    pid: int | None = None
    stall_seconds: float | None = None
    asks_agents: bool = True


class Find(Struct, tag=True):
    """Answered by Offers."""


class Pulse(Struct, tag=True):
    """Answered by a Beat. From the first on, the collector samples by itself."""


class Look(Struct, tag=True):
    """Samples for a few seconds, as `dump` does, and pauses no rank. Answered by Done."""

    seconds: float = 0.0  # at least


class Confirm(Struct, tag=True):
    """One more sample, and a Listing. It is sent when all hosts have looked, so that their rests share a moment."""


class Send(Struct, tag=True):
    """Answered by the Evidence that was confirmed."""

    unwind: list[str] = []  # the ids of ranks to pause for their native frames


class End(Struct, tag=True):
    """Ends the job's processes. Answered by Done."""


class Hung(Struct, tag=True):
    """To the nodes of `run --share`. Answered by Done."""

    snapshot: Raw


Order = Find | Pulse | Look | Confirm | Send | End | Hung


class Request(Struct):
    number: int
    to: list[str] | None  # tokens; None is all who read it
    wanted: Wanted
    order: Order


def request_for(token: str, data: bytes) -> Request | None:
    """None if it is damaged, or for other collectors."""
    try:
        request = json.decode(data, type=Request)
    except MsgspecError:
        return None
    return request if request.to is None or token in request.to else None


class Offer(Struct):
    mark: JobMark
    program: str
    pids: list[int]  # the first names it best
    is_a_part: bool


class Offers(Struct, tag=True):
    jobs: list[Offer]
    is_starting: bool = False
    why_none: str = ""


class Beat(Struct, tag=True, omit_defaults=True):
    ranks: list[RankStatus] = []  # with `seen_at` in seconds from now, so below zero
    mark: JobMark | None = None
    all_wait: bool = False
    suspended: bool = False
    waiting_seconds: float = 0.0  # of the rank that has waited longest
    has_seen_motion: bool = False
    is_refused: bool = False
    is_over: bool = False  # no rank runs here, and nothing that would start one
    paces: list[RankPace] = []


class Done(Struct, tag=True, omit_defaults=True):
    ended: int = 0
    left: list[int] = []


class Listing(Struct, tag=True):
    roster: Roster


class Evidence(Struct, tag=True):
    snapshot: Raw  # as `--save` would write it


class Failure(Struct, tag=True):
    cause: str
    remedy: str


Answer = Offers | Beat | Done | Listing | Evidence | Failure


class Reply(Struct):
    number: int
    answer: Answer
