"""The agents that hangdoc knows: those that have greeted `run`, and those that it has asked."""

from __future__ import annotations

import functools
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hangdoc.agent import wire

_SECONDS = 1.0
# So long is an agent that did not answer left alone: it is stopped, or a native call holds the GIL.
_SILENT_SECONDS = 4.0
_MOST_BYTES = 32 << 20
_MOST_ENDED = 128
_TIDY_EVERY = 8
_FRESH_SECONDS = 0.3


@dataclass(eq=False)
class Session:
    pid: int
    name: str | None  # None if it had ended when its greeting was read
    python: str
    thread_state: int
    thread_id: int  # of the agent's own thread; 0 without one
    descriptors: dict[str, int]
    greeting: bytes = b""
    greeted_at: float = field(default_factory=time.time)
    is_the_commands: bool = False  # it greeted this `run`; a search of the machine also meets other jobs' agents
    spares_py_spy: bool = False  # which has been refused
    listed: tuple[float, dict[str, str]] = field(default=(0.0, {}))

    def __del__(self) -> None:
        for descriptor in self.descriptors.values():
            os.close(descriptor)

    @property
    def is_current(self) -> bool:
        return self.name is not None and self.name == _name_of(self.pid)


_sessions: dict[int, Session] = {}
_silent_until: dict[int, float] = {}
_changing = threading.Lock()
_shunned = threading.Event()
_is_runs_own = threading.Event()


def ask_no_run() -> None:
    """In the process that keeps the greetings itself."""
    _is_runs_own.set()


def ask_no_agent() -> None:
    _shunned.set()


def _name_of(pid: int) -> str | None:
    try:
        return wire.name_of(pid)
    except (OSError, IndexError, ValueError):
        return None


def known(pid: int) -> Session | None:
    """Without asking. It may have ended."""
    return _sessions.get(pid)


def all_known() -> list[Session]:
    with _changing:
        return list(_sessions.values())


def find(pid: int, anew: bool = False) -> Session | None:
    session = _sessions.get(pid)
    if session and session.is_current and not anew:
        return session
    with suppress(OSError), _connected(pid, wire.HELLO) as connection:
        if greeted := receive_greeting(connection, pid):
            return greeted
    session = _kept_by_run(pid) or _sessions.get(pid)
    return session if session and session.is_current else None


def _kept_by_run(pid: int) -> Session | None:
    """A process that is stopped, holds the GIL or has no thread cannot answer. A `run` above it can, for it."""
    with suppress(OSError):
        if (run := run_above(pid)) is not None:
            with run:
                _request(run, pid, b"%s %d" % (wire.HELLO, pid))
                return receive_greeting(run, pid)
    return None


def run_above(pid: int) -> socket.socket | None:
    """A connection to the nearest, which is the one that its agent has greeted."""
    with suppress(OSError, IndexError, ValueError):
        may_ask = not _shunned.is_set() and not _is_runs_own.is_set() and _parent_and_user(pid)[1] == os.geteuid()
        while may_ask and (pid := _parent_and_user(pid)[0]):
            with suppress(ConnectionRefusedError), socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_SECONDS)
                connection.connect(f"\0{wire.address_of_run(pid)}")
                if peer_of(connection) == (pid, os.geteuid()):
                    return connection.dup()
    return None


def _parent_and_user(pid: int) -> tuple[int, int]:
    """The effective user. Not through `procfs`, which is built on this module."""
    lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    parent, users = (line.split() for line in lines if line.startswith((b"PPid:", b"Uid:")))
    return int(parent[1]), int(users[2])


def _request(connection: socket.socket, pid: int, request: bytes) -> None:
    """With a descriptor of that process's memory, if we have one or may open one. It shows our right to an answer."""
    session = _sessions.get(pid)
    with ExitStack() as opened:
        try:
            proof = [opened.enter_context(open(f"/proc/{pid}/mem", "rb", buffering=0)).fileno()]
        except OSError:
            is_lent = session and session.is_current and "memory" in session.descriptors
            proof = [session.descriptors["memory"]] if session and is_lent else []
        socket.send_fds(connection, [request], proof)


def receive_greeting(connection: socket.socket, pid: int, unasked: bool = False) -> Session | None:
    text, descriptors, _, _ = socket.recv_fds(connection, 256, 2)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    words = text.removeprefix(wire.DONE).decode(errors="replace").split()
    is_ours = len(words) == 4 + len(descriptors) and words[0] == str(wire.VERSION) and "".join(words[2:4]).isdigit()
    if not is_ours:
        for descriptor in descriptors:
            os.close(descriptor)
        return None
    held = dict(zip(words[4:], descriptors, strict=True))
    session = Session(pid, _name_of(pid), words[1], int(words[2]), int(words[3]), held, text)
    with _changing:
        before = _sessions.pop(pid, None)
        session.is_the_commands = unasked or bool(before and before.is_the_commands and before.name == session.name)
        _sessions[pid] = session
    if len(_sessions) % _TIDY_EVERY == 0:  # workers come and go
        forget_the_ended()
    return session


def forget_the_ended() -> None:
    """But for the latest with a ring, which may explain why they ended."""
    ended = [session for session in all_known() if not session.is_current]
    with_a_ring = [session for session in ended if session.is_the_commands and "ring" in session.descriptors][
        -_MOST_ENDED:
    ]
    with _changing:
        for session in ended:
            if session not in with_a_ring and _sessions.get(session.pid) is session:
                del _sessions[session.pid]
        for pid in [pid for pid in list(_silent_until) if not is_silent(pid)]:
            del _silent_until[pid]


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Its PID and user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, wire.CREDENTIALS.size)
    pid, user, _ = wire.CREDENTIALS.unpack(credentials)
    return pid, user


def is_silent(pid: int) -> bool:
    return time.monotonic() < _silent_until.get(pid, 0.0)


@contextmanager
def _connected(pid: int, request: bytes) -> Iterator[socket.socket]:
    """To the agent of just that process: anyone can bind a name."""
    if _shunned.is_set() or is_silent(pid) or (name := _name_of(pid)) is None:
        raise ConnectionRefusedError
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SECONDS)
            connection.connect(f"\0{name}")
            if peer_of(connection) != (pid, os.geteuid()):
                raise PermissionError
            _request(connection, pid, request)
            yield connection
    except (TimeoutError, BlockingIOError):
        _silent_until[pid] = time.monotonic() + _SILENT_SECONDS
        raise


def ask(pid: int, request: bytes, path: str = "") -> bytes | None:
    reply = bytearray()
    find(pid)  # for our proof, and to tell its thread's work from the job's
    with suppress(OSError), _connected(pid, b"%s %s" % (request, path.encode())) as connection:
        while len(reply) < _MOST_BYTES and (part := connection.recv(1 << 16)):
            reply += part
        return bytes(reply[1:]) if reply.startswith(wire.DONE) else None
    return None


def open_files(pid: int) -> dict[str, str] | None:
    """What each descriptor names. One answer serves a whole sample, which asks for each in turn."""
    if (session := find(pid)) is None:
        return None
    if time.monotonic() - session.listed[0] > _FRESH_SECONDS:
        if (reply := ask(pid, wire.LIST, "fd")) is None:
            return None
        entries = (os.fsdecode(entry).partition(" ") for entry in reply.split(b"\0"))
        session.listed = time.monotonic(), {name: target for name, _, target in entries if name.isdigit()}
    return session.listed[1]


def thread_of(pid: int) -> int:
    """The agent's own, or 0. What that does for any hangdoc must not pass for the job's work."""
    told = session.thread_id if (session := known(pid)) else 0
    with suppress(OSError):  # by its name where we have not asked the agent, as when py-spy works
        return _named(pid, frozenset(os.listdir(f"/proc/{pid}/task"))) or told
    return told


@functools.lru_cache(maxsize=512)
def _named(pid: int, threads: frozenset[str]) -> int:
    for thread in sorted(map(int, threads)):
        with suppress(OSError):
            if Path(f"/proc/{pid}/task/{thread}/comm").read_bytes() == f"{wire.THREAD_NAME}\n".encode():
                return thread
    return 0
