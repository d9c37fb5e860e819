"""What `analyze` read in logs and pastes. None of it is ever saved."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from hangdoc.evidence.device import LoggedFault
from hangdoc.evidence.frame import Frame

# A log may go on for a few steps on the other ranks, until they too need the one that is held up.
RUNS_ON_STEPS = 6
# NCCL connects the ranks in a job's first collectives, and a few more set up the model.
FIRST_CALLS, SET_UP_CALLS = 2, 10


class LoggedOp(Struct, omit_defaults=True):
    """A collective that a rank did not get through."""

    id: str | None
    source: Literal["timeout", "fingerprint", "launch"]  # the last is NCCL's own log of its calls
    operation: str | None = None
    sequence: int | None = None
    elements: int | None = None  # of the tensor that must be equal on all ranks
    group: str = ""  # its name, after a "?" if it is known to be only a part of the job
    group_size: int | None = None
    seconds: float | None = None  # the timeout
    ran_seconds: float = 0.0  # by these, a rank's ops in several groups can be put in order
    line: int = 0
    is_world: bool = False  # the line names the default group
    member: int | None = None  # its rank within the group
    is_stated: bool = False  # the id is from a [rankN] prefix or the file's name, and not just its rank in the group
    purpose: str = ""  # of the group, such as TENSOR_MODEL_PARALLEL_GROUP
    is_batch: bool = False  # of transfers or of collectives, which the line does not tell apart


class LoggedStatus(Struct, omit_defaults=True):
    """How far a rank had come in one group, by its watchdog or by a desync report. These number collectives."""

    id: str  # "member 2 of group 17" where its rank in the job is not known
    group: str = ""  # as in LoggedOp
    issued: int | None = None
    started: int | None = None  # on its device
    completed: int | None = None
    operation: str | None = None  # of the last that started
    line: int = 0


LogEventKind = Literal[
    # The course of a job.
    "launched", "joining", "joined", "starting", "nccl-init", "nccl-ready", "training", "step", "saving", "evaluating",
    "finished", "exiting", "build-root", "building", "built", "trace-left", "requests",
    # It waits, and says so.
    "lock-wait", "prompt", "engine-wait",
    # A wait was given up. "gave-up" is any for other ranks that has no kind of its own.
    "barrier-timeout", "dump-signal", "heartbeat", "store-timeout", "clients-missing", "setup-timeout", "exit-barrier",
    "loader-timeout", "engine-timeout", "gave-up",
    # A check names the cause, or the ranks.
    "order-differs", "fsdp-order-differs", "models-differ", "unused", "sizes-differ", "absent",
    # The machine.
    "peer-lost", "store-lost", "network", "interface", "gpu-fault",
    # The end.
    "killed", "failed", "raised", "interrupted", "time-limit", "cancelled",
    # Of the file itself.
    "folded", "launcher-stack",
]  # fmt: skip


class LogEvent(Struct, omit_defaults=True):
    """Lines of one kind and meaning in one file. None of their text is kept."""

    kind: LogEventKind
    first: int  # line numbers
    last: int
    count: int = 1
    ranks: list[int] = []  # that they are about
    numbers: list[int] = []  # in the last of them
    what: str = ""  # in hangdoc's own words, as a clause: "an InfiniBand port went down"
    path: str = ""  # of the lock file that the last of them waits for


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
    frames: list[Frame] = []  # innermost first
    helper: Literal["thread", "child"] | None = None  # if it ended one of these, and not the rank
    may_be_a_childs: bool = False  # multiprocessing printed it, which starts both ranks and their children
    what: str = ""  # as in LogEvent, where the message is a known one


class Timing(Struct, omit_defaults=True):
    """What a log's timestamps show, in seconds."""

    # From the job's last work in any file to its end in this one, or to the last line of all.
    silence: float | None = None
    may_be_a_zone: bool = False  # two clocks measured that, and it is near enough to a difference of time zones
    longest_pause: float | None = None  # between earlier steps
    went_on: bool = False  # work followed the last line that says that it waits
    leads: dict[str, float] = {}  # ranks that fell silent before the others, and by how much


class LogFile(Struct, omit_defaults=True):
    """One file."""

    name: str
    formats: list[str] = []
    lines: int = 0
    unknown_lines: int = 0
    unknown_errors: list[int] = []  # the first few of those that read like an error
    skimmed: bool = False  # too long to read every line; its line numbers count only those that were read
    lost_trouble: bool = False  # some of the parts left out have timeouts or stacks
    cut_short: bool = False  # its archive or compressed stream ends early, in it or after it
    begins_at: int = 0  # the line at which its last run does, if those before were left out
    refusal: str | None = None
    ops: list[LoggedOp] = []
    statuses: list[LoggedStatus] = []
    events: list[LogEvent] = []
    errors: list[Raised] = []
    bar: Bar | None = None  # the last before any timeout
    steps_before_timeouts: list[int] = []  # the lines of the last few
    steps_after_timeouts: int = 0
    steps_left: int = 0  # by the last line that counts towards a total, other than a bar
    faults: list[LoggedFault] = []
    timing: Timing = field(default_factory=Timing)

    @property
    def is_folded(self) -> bool:
        """Ray has left out the lines that ranks repeat."""
        return any(event.kind == "folded" for event in self.events)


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

    @property
    def launched(self) -> int:
        """Ranks in all, or 0."""
        return (self.processes or 0) * (self.hosts or 1)


class Files(Struct, omit_defaults=True):
    """What `analyze` read, beside the ranks' stacks."""

    logs: list[LogFile] = []
    settings: Settings = field(default_factory=Settings)
    profile: list[Frame] = []  # the rows of `py-spy top`, busiest first; the line is 0 where it gives none
    workers: list[list[Frame]] = []  # the stacks of DataLoader workers
    states: dict[int, str] = {}  # of Python processes by PID, as in ps
    moved: list[str] = []  # processes that were dumped twice, in different places
    repeated: list[str] = []  # those that were dumped twice or more, with the main thread in the same place
    gave_up: list[str] = []  # those whose stack is the traceback of a wait that failed, and not of an interrupt
    the_rest: str | None = None  # the stack under a caption such as "all other ranks"
