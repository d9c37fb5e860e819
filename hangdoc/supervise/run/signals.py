"""The signals that come to `hangdoc run`, and whether the job has had each of them too."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect import procfs
from hangdoc.supervise.run.processes import rename, start_helper

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH", "SIGXCPU", "SIGURG")
_PASSED_ON = {getattr(signal, name) for name in _NAMES}
_CANCELS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


@dataclass(frozen=True)
class Arrival:
    number: int
    reached_the_job: bool
    cancels: bool


class Signals:
    """The job shares our process group, so that Ctrl-C, Ctrl-Z and a kill of the group reach it as they would.

    A signal that came that way must not be passed on: a second Ctrl-C means "now" to many trainers. The kernel does not
    say how a signal was addressed. So a witness in the group blocks them all, and has pending only those sent to all.
    """

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        self._ignored = {
            number for number in {*_PASSED_ON, signal.SIGCHLD} if signal.getsignal(number) == signal.SIG_IGN
        }
        for number in {*_PASSED_ON, signal.SIGCHLD}:
            signal.signal(number, lambda *_: None)  # not SIG_IGN, which the observer's children would inherit
        self._arrivals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        requests, self._to_clear = os.pipe()
        self.witness = start_helper(lambda: _clear_on_request(requests))

    def fileno(self) -> int:
        return self._arrivals

    def let_in(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*_PASSED_ON, signal.SIGCHLD})

    def restore(self) -> None:
        """In the job, before exec: as they were before hangdoc, which matters under nohup."""
        for number in {*_PASSED_ON, signal.SIGCHLD}:
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def take(self) -> list[Arrival]:
        numbers = b""
        with suppress(BlockingIOError):
            numbers = os.read(self._arrivals, 4096)
        if not (came := [number for number in dict.fromkeys(numbers) if number in _PASSED_ON]):
            return []
        pending = int(procfs.status(self.witness).get("ShdPnd", "0"), 16)
        to_all = [number for number in came if pending >> (number - 1) & 1]
        os.write(self._to_clear, bytes(to_all))
        return [Arrival(number, number in to_all, number in _CANCELS - self._ignored) for number in came]


def _clear_on_request(requests: int) -> None:
    rename(b"signal-witness")  # or `pkill hangdoc` would pass for a signal to the group
    os.close(2)
    while number := os.read(requests, 1):
        signal.sigtimedwait([number[0]], 0)
