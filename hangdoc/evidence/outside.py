"""What a job shows without its stacks, or has left behind: its logs, NCCL's counts and the Flight Recorder."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from hangdoc.evidence.device import LoggedFault
from hangdoc.evidence.lifecycle import Place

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
    frames: list[Place] = []  # innermost first. A call from the autograd engine's own thread has none.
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
    recent: list[int] = []  # of a saved dump: a hash of each call's kind, size and stack, up to `last_sequence`


class LoggedOp(Struct, omit_defaults=True):
    """A collective that a rank did not get through."""

    id: str | None
    source: Literal["timeout", "fingerprint", "recorder", "launch"]  # the last is NCCL's own log of its calls
    operation: str | None = None
    sequence: int | None = None
    elements: int | None = None  # of the tensor that must be equal on all ranks
    group: str = ""  # its name, after a "?" if it is known to be only a part of the job
    group_size: int | None = None
    seconds: float | None = None
    line: int = 0


LogEventKind = Literal[
    "launched", "joining", "joined", "starting", "nccl-init", "nccl-ready", "training", "step", "saving", "evaluating",
    "finished", "exiting", "build-root", "building", "built", "lock-wait", "prompt", "trace-left", "order-differs",
    "unused", "sizes-differ", "absent", "idle", "barrier-timeout", "dump-signal", "heartbeat", "store-timeout",
    "clients-missing", "setup-timeout", "peer-lost", "network", "gpu-fault", "loader-timeout", "killed", "failed",
    "raised", "folded", "exit-barrier", "store-lost", "launcher-stack",
]  # fmt: skip


class LogEvent(Struct, omit_defaults=True):
    """Lines of one known kind in one file. None of their text is kept."""

    kind: LogEventKind
    first: int  # line numbers
    last: int
    count: int = 1
    ranks: list[int] = []  # that they are about
    numbers: list[int] = []  # in the last of them


class Bar(Struct, omit_defaults=True):
    """A progress bar, as it was last drawn."""

    line: int
    done: int
    total: int  # 0 where it has none
    seconds: int
    task: Literal["data", "evaluation", "other"]


class Raised(Struct, omit_defaults=True):
    """An error of a rank's own, and not one that follows from waiting."""

    id: str | None
    type: str
    line: int
    frames: list[Place] = []  # innermost first


class LogFile(Struct, omit_defaults=True):
    """One file."""

    name: str
    formats: list[str] = []
    lines: int = 0
    unknown_lines: int = 0
    unknown_errors: list[int] = []  # the first few of those that read like an error
    skimmed: bool = False  # too long to read every line; its line numbers count only those that were read
    lost_trouble: bool = False  # some of the parts left out have timeouts or stacks
    refusal: str | None = None
    attempts: list[LoggedOp] = []
    signs: list[LogEvent] = []
    errors: list[Raised] = []
    bar: Bar | None = None  # the last before any timeout
    steps_before_timeouts: list[int] = []  # the lines of the last few
    steps_after_timeouts: int = 0
    faults: list[LoggedFault] = []


class Settings(Struct, omit_defaults=True):
    """From configuration files, command lines and what the frameworks log of them."""

    zero_stages: list[int] = []
    fsdp: bool = False
    leaf_modules: bool = False
    finds_unused: bool = False
    p2p_disabled: bool = False
    gloo: bool = False
    timeout_seconds: int | None = None
    processes: int | None = None  # on each host
    hosts: int | None = None


class Files(Struct, omit_defaults=True):
    """What `analyze` read, beside the ranks' stacks."""

    transcripts: list[LogFile] = []
    settings: Settings = field(default_factory=Settings)
    profile: list[Place] = []  # the rows of `py-spy top`, busiest first; the line is 0 where it gives none
    workers: list[list[Place]] = []  # the stacks of DataLoader workers
    states: dict[int, str] = {}  # of Python processes by PID, as in ps
    moved: list[str] = []  # processes that were dumped twice, in different places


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
