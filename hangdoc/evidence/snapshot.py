"""What was seen of a job: its ranks, their stacks over time, and the source behind them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from hangdoc.evidence.config import Config
from hangdoc.evidence.container import Container
from hangdoc.evidence.device import Device
from hangdoc.evidence.device import GpuLoad as GpuLoad
from hangdoc.evidence.engine import EngineState
from hangdoc.evidence.frame import Frame as Frame
from hangdoc.evidence.history import History, Route
from hangdoc.evidence.host import Companion, HostWaits, Sleeper
from hangdoc.evidence.hosts import EquivalenceClass, Gap, JobMark, Reach
from hangdoc.evidence.lifecycle import ExitedRank, Life
from hangdoc.evidence.mesh import Mesh, ProcessGroup
from hangdoc.evidence.outside import Outside
from hangdoc.evidence.profile import Tick
from hangdoc.evidence.ray import RayView
from hangdoc.evidence.replica import Replica
from hangdoc.evidence.trainer import Trainer
from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Model, Zero3State


class Usage(Struct, omit_defaults=True):
    """What the kernel has counted for one thread."""

    id: int
    cpu_seconds: float
    io_bytes: int | None = None
    wakeups: int | None = None


class Thread(Struct, omit_defaults=True):
    stack: str  # key in Snapshot.stacks
    name: str | None = None
    main: bool = False
    locals_digest: str = ""  # all that older snapshots have of `frame_digests`, which reading fills from it
    # By frame index: the user's integers, and all else after a close look. A `<module>` frame holds its globals.
    locals: dict[int, dict[str, Value]] = {}
    native: list[str] = []  # the native calls beneath the innermost Python frame
    # Hashes of each frame's locals. They tell a thread that came back to a line from one that stayed.
    frame_digests: list[int] = []
    usage: Usage | None = None
    joined: bool = False  # the main thread waits for this one to end
    awaits: str | None = None  # the unfinished collective, by PyTorch's Flight Recorder


class Child(Struct, omit_defaults=True):
    pid: int
    name: str
    state: str


class Sample(Struct, omit_defaults=True):
    time: float  # seconds on a monotonic clock of the rank's host
    state: str = ""  # of the main thread, as in ps: R, S, D, T, t, Z
    kernel_wait: str = ""  # the kernel function that the main thread sleeps in
    any_thread_in_disk_wait: bool = False
    traced: bool = False
    cpu_seconds: float | None = None
    children_cpu_seconds: float | None = None
    io_bytes: int | None = None
    threads: list[Thread] = []
    counters: dict[str, int] = {}  # a framework's own: "steps", "micro_steps", "modules_entered"
    wakeups: int | None = None  # how often the main thread has gone to sleep, but for hangdoc's own pauses
    children_io_bytes: int | None = None  # as their CPU time: of those that it waits for, where that is known
    received_bytes: int | None = None  # over its open TCP connections
    sent_bytes: int | None = None
    output_blocked: bool | None = None  # a thread waits to write to standard output or error
    gpu: GpuLoad | None = None
    sleepers: list[Sleeper] = []
    companions: list[Companion] = []
    calls: dict[str, tuple[int, int]] = {}  # issued and completed, by ProcessGroup.key
    engine: EngineState | None = None


class Rank(Struct, omit_defaults=True):
    id: str
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    source: Literal["py-spy", "agent", "proc", "file"] = "py-spy"
    problem: str | None = None  # why no stack could be had
    remedy: str | None = None
    python: str | None = None
    uses_cuda: bool = False
    output_age_seconds: float | None = None  # since it last wrote to its log file or terminal
    samples: list[Sample] = []
    life: Life | None = None  # after a close look
    children: list[Child] = []
    host_waits: HostWaits | None = None
    zero3: list[Zero3State] = []  # one per engine
    config: Config | None = None  # after a close look
    replicas: list[Replica] = []
    trainer: Trainer | None = None  # after a close look
    history: History | None = None
    container: Container | None = None
    mesh: Mesh | None = None  # after a close look
    process_groups: list[ProcessGroup] = []  # as of the last sample; their pending calls after a close look
    versions: dict[str, str] = {}  # of the frameworks, after a close look
    devices: list[Device] = []  # after a close look
    profile: list[Tick] = []  # of a job that moves, oldest first


MissingReason = Literal["dead", "never-started", "out-of-sight"]


class MissingRanks(Struct):
    ranks: list[int]
    reason: MissingReason


class Sibling(Struct):
    """A process beside the job, beneath the same command, that a watch has seen at work."""

    pid: int
    quiet_seconds: float  # since it last was
    is_a_rank: bool  # of another job


class SourceFile(Struct, omit_defaults=True):
    """Parts of a file, with comments removed and string literals masked."""

    blocks: dict[int, str] = {}  # whole functions and top-level statements, by first line
    lines: dict[int, str] = {}  # single lines that no block holds
    changed_since_start: bool = False
    differs_between_hosts: bool = False  # then this is one host's
    original: str | None = None  # of transformers' copy of a model's remote code: the equal file in the model's folder


class Snapshot(Struct, omit_defaults=True):
    ranks: list[Rank]
    world_size: int | None = None
    missing: list[MissingRanks] = []
    departures: list[ExitedRank] = []
    only_rank_asked_for: bool = False  # the user named one rank of a larger job
    stall_seconds: float | None = None  # as the user gave it
    longest_pause_seconds: float = 0.0  # that the job was seen to recover from
    stacks: dict[str, list[Frame]] = {}  # innermost frame first; equal stacks are stored once
    models: dict[str, Model] = {}
    sources: dict[str, SourceFile] = {}
    may_restart: bool = False  # the launcher answers a failed rank by starting all of them again
    test: str | None = None  # the pytest test that started the job
    outside: Outside | None = None  # where a stack could be read, only RAS, and only of a job on GPUs
    ray: RayView | None = None
    routes: dict[str, Route] = {}
    sites: list[Frame] = []
    exit_status: int | None = None  # of a job that has ended, and left only its ranks' histories
    job: JobMark | None = None  # of one host's part of a larger job
    peers: list[str] = []  # the addresses of that job's other hosts, where its connections show them all
    reach: Reach | None = None  # set once the evidence is of several hosts
    gaps: list[Gap] = []
    crowds: list[EquivalenceClass] = []
    siblings: list[Sibling] = []


def stack_key(frames: Iterable[Frame]) -> str:
    text = "\n".join(f"{frame.function} {frame.file} {frame.line}" for frame in frames)
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
