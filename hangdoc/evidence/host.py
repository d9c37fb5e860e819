"""What a rank waits for on its own host, as one close look found it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hangdoc.evidence.engine import EngineState
from hangdoc.evidence.values import Value

Action = Literal["read", "write", "open", "inspect", "connect", "accept", "lock", "child", "futex", "sleep"]
ChannelKind = Literal["file", "fifo", "pipe", "tcp", "socket", "terminal", "device"]
LockKind = Literal["lock", "rlock", "queue", "event", "condition", "semaphore", "barrier", "future"]
# As /proc names them: by a signal, and by a tracer.
STOPPED_STATES = ("T", "t")
# Where a frozen cgroup's processes sleep: `docker pause`, or a scheduler's suspend.
FREEZER_WAITS = ("__refrigerator", "do_freezer_trap", "get_signal")


class Party(Struct, omit_defaults=True):
    """A process that holds a lock file, or the other end of a pipe. It need not be the job's."""

    pid: int
    name: str
    state: str = ""
    ancestors: list[int] = []  # its parent first
    # Known of a lock's holder only.
    works: bool = False
    programs: list[str] = []  # that run beneath it


class Channel(Struct, omit_defaults=True):
    kind: ChannelKind
    path: str | None = None
    standard: Literal["input", "output"] | None = None
    peer: str | None = None  # address:port
    to_store: bool = False  # the peer is the job's own store
    other_end: list[Party] | None = None  # None where it was not, or could not be, searched for
    inode: int | None = None  # of a socket
    zeromq: bool = False
    mount: str | None = None
    file_system: str | None = None


class Call(Struct, omit_defaults=True):
    """The system call that a thread is blocked in."""

    action: Action
    channel: Channel | None = None
    child: int | None = None
    timed: bool = False


class Peer(Struct, omit_defaults=True):
    """A server at the other end of a socket: a process of the same user and host that is not a rank."""

    pid: int
    address: str  # address:port, or a Unix socket's path
    connection: int | None = None  # the inode of its end; None until it has accepted the connection
    serves: bool = True  # or else it connected to us


class LockFile(Struct, omit_defaults=True):
    path: str
    # The first two are held while the file exists. The kernel frees the third when its holder ends.
    kind: Literal["baton", "soft", "kernel"]
    exists: bool | None = None  # None where the file system did not answer
    holders: list[Party] = []
    searched_all: bool = False  # no process of this host that could hold it was hidden
    written_pid: int | None = None  # as a soft lock's file gives them
    written_elsewhere: bool = False
    age_seconds: float | None = None
    older_than_process: bool = False
    file_system: str | None = None


class Lock(Struct, omit_defaults=True):
    """An object that threads wait on."""

    kind: LockKind
    held: bool | None = None
    owner: int | None = None  # the ident of a thread: only an RLock knows it


class HostThread(Struct, omit_defaults=True):
    stack: str | None = None  # key in Snapshot.stacks; a forked child's is without the frames of its parent
    main: bool = False
    name: str | None = None
    id: int | None = None
    ident: int | None = None  # Python's own
    state: str = ""
    call: Call | None = None
    lock_file: LockFile | None = None
    joins: int | None = None  # the ident of a thread
    awaits_child: int | None = None  # the PID of the Popen or Process whose method it is in
    waits_on: int | None = None  # key in Process.locks
    lock_names: dict[int, dict[str, int]] = {}  # by frame index: "self.mutex" to its key in Process.locks
    locals: dict[int, dict[str, Value]] = {}  # a child's; the rank's own are in its last sample
    files: list[str] = []  # existing files that the variables of the user's frames name, innermost first
    peers: list[Peer] = []  # behind the sockets that it waits on
    connections: list[int] = []  # in a server: the inodes of the sockets that its variables lead to
    is_a_task: bool = False  # a suspended coroutine of a server, and no thread


class Process(Struct, omit_defaults=True):
    pid: int
    name: str = ""
    parent: int | None = None
    state: str = ""
    forked: bool = False
    idle: bool = False  # a loader's or pool's worker that waits for its next task
    of_a_pool: bool = False  # known of an idle one: it is not a loader's
    build_settings: list[str] = []  # the names of the compilers' variables that it was started with
    threads: list[HostThread] = []
    locks: dict[int, Lock] = {}  # by address, which a fork keeps
    server: int | None = None  # the PID of the server that it is, or is beneath
    script: str | None = None  # a server's
    named: bool = False  # with --also
    title: str = ""  # of an inference engine's core or worker


class HostWaits(Struct):
    time: float  # on the clock of the rank's samples
    processes: list[Process]  # the rank, and then what runs beneath it, and its servers


class Sleeper(Struct, omit_defaults=True):
    """An awaited child or a server's thread, found asleep or running. Its stack shows whether it gets on."""

    pid: int
    stack: str
    frame_digests: list[int]
    thread: int | None = None  # of a server: Python's ident, or a task's address
    has_the_request: bool = False  # it has the rank's connection in hand
    cpu_seconds: float = 0.0  # of a server's thread
    runs: bool = False
    engine: EngineState | None = None  # on the main thread of an engine's process, which is read whatever it does


class Companion(Struct, omit_defaults=True):
    """What the kernel has counted for a server that a rank waits for, or for one process beneath it."""

    pid: int
    server: int  # the server's own PID
    cpu_seconds: float
    io_bytes: int | None = None
    received_bytes: int | None = None
    runs: bool = False  # a thread is on a core, or ready for one
    gpu_memory_percent: int = 0
    gpu_kernel_percent: int = 0
    waiters: list[int] = []  # the ids of the threads whose wait leads to it
    named: bool = False  # with --also, or asked by one that is
    receives: bool = False  # it is connected to a rank that syncs weights or generates, or is beneath one that is
