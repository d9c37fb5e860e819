"""Many commands at once, kept open. Nothing here waits for any one of them."""

from __future__ import annotations

import math
import os
import resource
import selectors
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from subprocess import PIPE, Popen
from typing import IO, Generic, TypeVar

from hangdoc.errors import CannotLook

Key = TypeVar("Key")

_DESCRIPTORS_EACH, _DESCRIPTORS_BESIDES = 3, 64
_REAP_SECONDS = 0.01
_LONGEST_LINE = 1 << 16
PARTING_SECONDS = 2.0


@dataclass
class Line(Generic[Key]):
    key: Key
    text: bytes
    is_error: bool


@dataclass
class Ended(Generic[Key]):
    key: Key
    status: int  # as a shell gives it


class _Command(Generic[Key]):
    def __init__(self, key: Key, words: list[str], spares_children: bool) -> None:
        def start(words: list[str]) -> Popen[bytes]:
            """In a session of its own, so that it cannot prompt, and Ctrl-C is ours alone."""
            return Popen(words, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)

        try:
            self.process = start(words)
        except OSError:  # a shell runs a script without a #! line, and else fails as any other command would
            self.process = start(["/bin/sh", "-c", 'exec "$@"', "sh", *words])
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.key, self.input, self._spares_children = key, self.process.stdin, spares_children
        os.set_blocking(self.input.fileno(), False)
        self.unsent = b""
        self.unread = {self.process.stdout: b"", self.process.stderr: b""}  # the start of a line, by open output

    def kill(self) -> None:
        if self.process.returncode is None:  # not reaped, so its number is still its own
            with suppress(OSError):
                (os.kill if self._spares_children else os.killpg)(self.process.pid, signal.SIGKILL)


class Fanout(Generic[Key]):
    def __init__(self, most: int) -> None:
        _allow_descriptors(most)
        self._selector = selectors.DefaultSelector()
        self._commands: dict[Key, _Command[Key]] = {}
        self._parting: dict[_Command[Key], float] = {}  # those without output, and when each is killed
        self._events: deque[Line[Key] | Ended[Key]] = deque()

    def start(self, key: Key, words: list[str], spares_children: bool) -> None:
        self._commands[key] = command = _Command(key, words, spares_children)
        for pipe in command.unread:
            self._selector.register(pipe, selectors.EVENT_READ, (command, pipe))

    def send(self, key: Key, data: bytes) -> None:
        """It goes out while events are awaited."""
        if (command := self._commands.get(key)) and not command.input.closed:
            if not command.unsent:
                self._selector.register(command.input, selectors.EVENT_WRITE, (command, command.input))
            command.unsent += data

    def hang_up(self, key: Key) -> None:
        """A collector ends when its input does."""
        if command := self._commands.get(key):
            self._close(command.input)

    def abort(self, key: Key) -> None:
        if command := self._commands.pop(key, None):
            command.kill()
            for pipe in (command.input, *command.unread):
                self._close(pipe)
            self._parting[command] = math.inf

    def close(self) -> None:
        for key in list(self._commands):
            self.abort(key)
        until = time.monotonic() + PARTING_SECONDS
        while self._parting and time.monotonic() < until:
            self._exchange(_REAP_SECONDS)
        self._selector.close()

    def next_event(self, seconds: float) -> Line[Key] | Ended[Key] | None:
        """Nothing is read while events are left, so a host that floods its output waits for us."""
        until = time.monotonic() + seconds
        while not self._events:
            left = max(0.0, until - time.monotonic())
            self._exchange(min(left, _REAP_SECONDS) if self._parting else left)
            if not left:
                break
        return self._events.popleft() if self._events else None

    def _exchange(self, seconds: float) -> None:
        for ready, _ in self._selector.select(seconds):
            command, pipe = ready.data
            if pipe is command.input:
                self._write(command)
            else:
                self._read(command, pipe)
        for command, kill_at in list(self._parting.items()):
            if (status := command.process.poll()) is not None:
                if self._commands.pop(command.key, None):
                    self._events.append(Ended(command.key, status if status >= 0 else 128 - status))
                self._close(command.input)
                del self._parting[command]
            elif time.monotonic() > kill_at:
                command.kill()

    def _write(self, command: _Command[Key]) -> None:
        try:
            command.unsent = command.unsent[command.input.write(command.unsent) or 0 :]
        except BrokenPipeError:
            self._close(command.input)
        if not command.unsent:
            self._selector.unregister(command.input)

    def _read(self, command: _Command[Key], pipe: IO[bytes]) -> None:
        data = pipe.read(_LONGEST_LINE)
        *lines, rest = (command.unread[pipe] + data).split(b"\n")
        if data:
            command.unread[pipe] = rest[-_LONGEST_LINE:]
        else:
            lines += filter(None, [rest])
            self._close(pipe)
            del command.unread[pipe]
        self._events += (Line(command.key, line.rstrip(b"\r"), pipe is command.process.stderr) for line in lines)
        if not command.unread:
            self._parting[command] = time.monotonic() + PARTING_SECONDS

    def _close(self, pipe: IO[bytes]) -> None:
        if not pipe.closed:
            with suppress(KeyError):
                self._selector.unregister(pipe)
            pipe.close()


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
