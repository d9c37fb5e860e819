"""What was seen of a job: its ranks, their stacks over time, and the source behind them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Model, Zero3State


class Frame(Struct, frozen=True, omit_defaults=True):
    function: str  # bare, without its class
    file: str
    line: int
    short_file: str = ""  # from the top of its package: deepspeed/runtime/engine.py


class Thread(Struct, omit_defaults=True):
    stack: str  # key in Snapshot.stacks
    name: str | None = None
    main: bool = False
    # A hash of the locals' identities and numbers. It tells a thread that came back to a line from one that stayed.
    locals_digest: str = ""
    # By frame index. Read only in a close look; a `<module>` frame holds its globals.
    locals: dict[int, dict[str, Value]] = {}
    native: list[str] = []  # the native calls beneath the innermost Python frame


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
    children: list[Child] = []
    zero3: list[Zero3State] = []  # one per engine


MissingReason = Literal["dead", "never-started", "out-of-sight"]


class MissingRanks(Struct):
    ranks: list[int]
    reason: MissingReason


class SourceFile(Struct, omit_defaults=True):
    """Parts of a file, with comments removed and string literals masked."""

    blocks: dict[int, str] = {}  # whole functions and top-level statements, by first line
    lines: dict[int, str] = {}  # single lines that no block holds
    changed_since_start: bool = False


class Snapshot(Struct, omit_defaults=True):
    ranks: list[Rank]
    world_size: int | None = None
    missing: list[MissingRanks] = []
    only_rank_asked_for: bool = False  # the user named one rank of a larger job
    stall_seconds: float | None = None  # as the user gave it
    longest_pause_seconds: float = 0.0  # that the job was seen to recover from
    stacks: dict[str, list[Frame]] = {}  # innermost frame first; equal stacks are stored once
    models: dict[str, Model] = {}
    sources: dict[str, SourceFile] = {}


def stack_key(frames: Iterable[Frame]) -> str:
    text = "\n".join(f"{frame.function} {frame.file} {frame.line}" for frame in frames)
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
