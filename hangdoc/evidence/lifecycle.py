"""How a rank joins its job, is cut off from it, stops, fails and leaves."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hangdoc.evidence.device import Device
from hangdoc.evidence.frame import Frame


class Error(Struct, omit_defaults=True):
    type: str
    message: str = ""  # redacted word by word
    traceback: list[Frame] = []  # innermost first
    # "handled": a handler or `finally` block runs for it. "escaped": it ended the script. "written": found in `file`.
    state: Literal["handled", "escaped", "written"] = "written"
    file: str | None = None


class Process(Struct, omit_defaults=True):
    pid: int
    name: str  # of its executable


class ExitedRank(Struct, omit_defaults=True):
    """What is left of a rank that no longer runs."""

    rank: int
    pid: int | None = None
    exit_code: int | None = None
    signal: str | None = None
    error: Error | None = None
    oom_kills: int | None = None  # in the job's cgroup, since that was made
    heirs: list[Process] = []  # forked children that outlived it, and hold its connections open
    host: str | None = None  # in a snapshot of several
    devices: list[Device] = []


class Stop(Struct, omit_defaults=True):
    by: Literal["signal", "tracer", "terminal", "freezer"]
    signal: str | None = None
    tracer: Process | None = None


class Meeting(Struct, omit_defaults=True):
    """Where a rank expects the others, while it waits for them to join."""

    address: str | None = None
    port: int | None = None
    world_size: int | None = None
    connection: Literal["made", "unanswered", "none"] = "none"
    listening: bool = False  # something does on that port, in the rank's network namespace
    listener: Process | None = None
    listener_is_of_the_job: bool = False
    is_local: bool | None = None  # the address is this host's; None for a name, which hangdoc does not resolve


class Connection(Struct, omit_defaults=True):
    """A TCP connection that has sent data again and again without an answer."""

    address: str
    peer_address: str
    peer_pid: int | None  # of a rank in sight
    unacknowledged_bytes: int
    retries: int


class Lingerer(Struct, omit_defaults=True):
    """A thread or child that an ending process waits for."""

    kind: Literal["thread", "child"]
    frames: list[Frame] = []  # innermost first
    pid: int | None = None
    made_at: Frame | None = None  # the one call in its file that has its function as `target=`


class Life(Struct, omit_defaults=True):
    error: Error | None = None
    stop: Stop | None = None
    meeting: Meeting | None = None
    unanswered: list[Connection] | None = None  # None where its connections could not be read
    addresses: list[str] = []  # its own, on its connections to other ranks; kept only where a cut could matter
    lingerers: list[Lingerer] = []
    script_ended: bool = False  # the main thread has left its script, and runs what was registered for the exit
    reads_input: bool = False  # its main thread waits to read standard input
    nccl_settings: list[str] = []  # the names of those in force, of the few that a fix would set
