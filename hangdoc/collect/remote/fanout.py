"""Many commands at once, kept open, on ClusterShell's engine. That has its own thread, and speaks through a queue."""

from __future__ import annotations

import os
import queue
import resource
import shutil
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ClusterShell.Event import EventHandler
from ClusterShell.Task import task_self
from ClusterShell.Worker.Exec import ExecClient, ExecWorker

from hangdoc.collect.system import procfs
from hangdoc.errors import CannotLook

_DESCRIPTORS_EACH, _DESCRIPTORS_BESIDES = 3, 64
_TICK_SECONDS = 0.05
_LONGEST_LINE = 1 << 16
_PARTING_SECONDS = 2.0
_OWN_SESSION = ["setsid"] if shutil.which("setsid") else []


@dataclass
class Line:
    key: object
    text: bytes
    is_error: bool


@dataclass
class Ended:
    key: object
    status: int


class _Client(ExecClient):  # type: ignore[misc]
    def _build_cmd(self) -> tuple[list[str], None]:
        """A list, so no shell. In a session of its own, so that it cannot prompt, and Ctrl-C is ours alone."""
        return [*_OWN_SESSION, *self.command], None

    def _handle_read(self, sname: str) -> None:
        super()._handle_read(sname)
        with suppress(KeyError):
            self.streams[sname].rbuf = self.streams[sname].rbuf[-_LONGEST_LINE:]

    def _close(self, abort: bool, timeout: bool) -> None:
        """The engine would wait for ever for a command that has closed its output and stays."""
        if not abort:
            with suppress(Exception):
                self.popen.wait(_PARTING_SECONDS)
        self.kill()
        super()._close(abort, timeout)

    def kill(self) -> None:
        if self.popen and self.popen.returncode is None:  # not reaped, so its number is still its own
            for pid in [] if self.worker.spares_children else procfs.descendants([self.popen.pid]):
                with suppress(OSError):
                    if os.getpgid(pid) == self.popen.pid:
                        os.kill(pid, signal.SIGKILL)
            self.popen.kill()


class _Worker(ExecWorker):  # type: ignore[misc]
    SHELL_CLASS = _Client
    spares_children = False


class _Handler(EventHandler):  # type: ignore[misc]
    def __init__(self, key: object, events: queue.Queue[Line | Ended], forget: Callable[[object], object]) -> None:
        self._key, self._events, self._forget = key, events, forget

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        self._events.put(Line(self._key, msg, sname == "stderr"))

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        self._forget(self._key)
        self._events.put(Ended(self._key, rc))


class _Tick(EventHandler):  # type: ignore[misc]
    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def ev_timer(self, timer: Any) -> None:
        self._act()


class Fanout:
    def __init__(self, most: int) -> None:
        _allow_descriptors(most)
        # Bounded, so that a host which floods its output waits for us.
        self.events: queue.Queue[Line | Ended] = queue.Queue(10_000)
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._workers: dict[object, Any] = {}
        self.fault: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        self._task = task = task_self()
        task.set_info("fanout", 1 << 30)  # all hosts must be looked at in the same moment
        task.set_default("stdout_msgtree", False)
        task.set_default("stderr_msgtree", False)
        task.timer(0, _Tick(self._carry_out), _TICK_SECONDS)
        try:
            task.resume()
        except Exception as error:
            self.fault = error

    def _carry_out(self) -> None:
        while not self._orders.empty():
            self._orders.get()()

    def start(self, key: object, command: list[str], spares_children: bool) -> None:
        def order() -> None:
            handler = _Handler(key, self.events, lambda key: self._workers.pop(key, None))
            self._workers[key] = _Worker("link", handler, command=command, stderr=True)
            self._workers[key].spares_children = spares_children
            self._task.schedule(self._workers[key])

        self._orders.put(order)

    def send(self, key: object, data: bytes) -> None:
        self._orders.put(lambda: key in self._workers and self._workers[key].write(data))

    def hang_up(self, key: object) -> None:
        """A collector ends when its input does."""
        self._orders.put(lambda: key in self._workers and self._workers[key].set_write_eof())

    def abort(self, key: object) -> None:
        self._orders.put(lambda: key in self._workers and self._workers.pop(key).abort())

    def close(self) -> None:
        self._orders.put(lambda: self._task.abort())
        for _ in range(int(_PARTING_SECONDS / _TICK_SECONDS)):
            with suppress(queue.Empty):
                while True:
                    self.events.get_nowait()
            self._thread.join(_TICK_SECONDS)


def _allow_descriptors(commands: int) -> None:
    needed = _DESCRIPTORS_EACH * commands + _DESCRIPTORS_BESIDES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise CannotLook(
            f"{commands} connections need {needed} open files, and the limit here is {hard}.",
            "Use --slurm, which needs few. Or save a snapshot of each part of the hosts, and analyze them together.",
        )
    if soft != resource.RLIM_INFINITY and needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard != resource.RLIM_INFINITY else needed, hard))
