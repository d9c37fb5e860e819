"""What a job shows without its stacks: its logs, NCCL's counts and the Flight Recorder."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hangdoc.evidence.files import Files
from hangdoc.evidence.frame import Frame

MAX_CALL_FRAMES = 64  # the innermost
MAX_PENDING = 16  # of a group's open calls, only the oldest are kept


class Timeout(Struct, frozen=True, omit_defaults=True):
    """A log's line that says a collective was given up."""

    backend: Literal["nccl", "gloo"]
    seconds: float
    rank: int | None = None
    operation: str | None = None
    sequence: int | None = None
    elements: tuple[int, int] | None = None  # in and out
    group_rank: int | None = None  # within the collective's group


class Log(Struct, omit_defaults=True):
    path: str
    ids: list[str]  # the ranks that write to it; none if only a launcher does
    silent_seconds: float
    grew: bool = False  # while hangdoc looked
    timeouts: list[Timeout] = []  # those that it ends in


class Communicator(Struct, omit_defaults=True):
    """One of NCCL's, as RAS reports it."""

    key: str
    launches: dict[str, dict[str, int]]  # by rank id and operation
    unresponsive: list[str] = []


class Call(Struct, omit_defaults=True):
    """A collective or a transfer in a Flight Recorder."""

    sequence: int  # a group counts its collectives and its transfers apart
    operation: str | None
    age_seconds: float  # when the dump was asked for
    elements: int | None = None  # of the tensor that must be equal on all ranks
    frames: list[Frame] = []  # innermost first. A call from the autograd engine's own thread has none.
    dtype: str | None = None
    peer: int | None = None  # of a transfer, as a rank of the job
    order: int | None = None  # among all the calls that this rank made on this backend
    batched: bool = False  # a transfer that was started together with the others of its sequence number


class GroupRecord(Struct, omit_defaults=True):
    """One rank's calls in one process group."""

    key: str
    last_sequence: int
    pending: list[Call] = []  # the oldest that have not ended
    has_transfers: bool = False  # sends or receives, which some versions number among the collectives
    # The rest is read only from a dump that was given as a file.
    recent: list[int] = []  # a hash of each call's kind, size and stack, up to `last_sequence`
    members: tuple[int, ...] = ()
    purpose: str = ""  # as its maker described it, such as TENSOR_MODEL_PARALLEL_GROUP
    on_device: bool = False
    has_frames: bool = False  # some entry of the dump has, so that a lack of them means something
    transfers: list[Call] = []  # the oldest that have not ended
    is_of_its_status: bool = False  # it has no entries, and the status may number a transfer


# "old" is found only in saved snapshots.
RasGap = Literal["hidden", "absent", "shared", "elsewhere", "old", "silent", "garbled"]
RecorderGap = Literal["hidden", "absent", "not-held", "not-asked", "silent", "garbled"]


class Outside(Struct, omit_defaults=True):
    logs: list[Log] = []
    ras: list[list[Communicator]] = []  # up to two answers, 2 seconds apart or more. Text has no equal counts.
    ras_gap: RasGap | None = None
    records: dict[str, list[GroupRecord]] = {}  # by rank id
    recorder_gaps: dict[str, RecorderGap] = {}
    files: Files | None = None  # then nothing here was seen live
