"""Asks the `run` above a process to look in our place. Its deputy reads the memory, and we get redacted evidence."""

from __future__ import annotations

import socket
import threading
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from hangdoc import __version__
from hangdoc.agent import wire
from hangdoc.collect.discovery import servers
from hangdoc.collect.system import agents, deadline, procfs

Result = TypeVar("Result")

READY = f"hangdoc {__version__}\n".encode()
_HEARD_SECONDS, _START_SECONDS = 3.0, 20.0
# Each of a deputy's reads has a deadline of its own. This one is for a deputy that is stopped.
SECONDS = 120.0


class Request(msgspec.Struct):
    order: str
    arguments: list[Any]
    known_servers: servers.Known


class Reply(msgspec.Struct):
    """The result follows, on a line of its own."""

    known_servers: servers.Known


class Deputy:
    def __init__(self, run: socket.socket) -> None:
        self._asking = threading.Lock()
        self._socket, self._lines = run, run.makefile("rb")
        self.is_gone = True
        with suppress(OSError):
            run.settimeout(_HEARD_SECONDS)  # `run` may be suspended
            run.sendall(wire.DEPUTY)
            is_heard = self._lines.read(1) == wire.DONE
            run.settimeout(_START_SECONDS)
            self.is_gone = not is_heard or self._lines.readline() != READY
            run.settimeout(SECONDS)

    def ask(self, order: str, arguments: list[Any], result: Any = None) -> Any:
        """`result` is the type of the answer. None once the deputy is gone."""
        with self._asking:
            try:
                if not self.is_gone:
                    self._socket.sendall(msgspec.json.encode(Request(order, arguments, servers.all_known())) + b"\n")
                    servers.learn(msgspec.json.decode(self._lines.readline(), type=Reply).known_servers)
                    return msgspec.json.decode(self._lines.readline(), type=result or Any)
            except (OSError, msgspec.MsgspecError):
                self.is_gone = True
            return None


_by_run: dict[int, Deputy] = {}
_starting: dict[int, threading.Lock] = {}


def of(pid: int) -> Deputy | None:
    """None if we can read that process ourselves, or no `run` is above it."""
    with procfs.memory(pid) as memory:
        if memory is not None or (run := agents.run_above(pid)) is None:
            return None
    key = agents.peer_of(run)[0]
    with _starting.setdefault(key, threading.Lock()):
        if key in _by_run and not _by_run[key].is_gone:
            run.close()
        else:
            _by_run[key] = Deputy(run)
        return None if _by_run[key].is_gone else _by_run[key]


def of_each(pids: Sequence[int]) -> list[Deputy | None]:
    return deadline.each(of, pids, _START_SECONDS)


def each(probe: Callable[[int], Result], pids: Sequence[int], seconds: float) -> list[Result | None]:
    """As `deadline.each`, for a probe that reads memory. The deputy must list it."""
    helpers = dict(zip(pids, of_each(pids), strict=True))

    def ask(pid: int) -> Result | None:
        if (deputy := helpers[pid]) is None:
            return probe(pid)
        answer: Result | None = deputy.ask("probe", [name_of(probe), pid], typing.get_type_hints(probe)["return"])
        return answer

    return deadline.each(ask, pids, seconds * max(1, sum(map(bool, helpers.values()))))  # it takes one at a time


def name_of(probe: Callable[[int], object]) -> str:
    return f"{probe.__module__}.{probe.__name__}"
