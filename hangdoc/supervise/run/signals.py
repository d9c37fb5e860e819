"""The signals that come to `hangdoc run`, and whether the job has had each of them too."""

from __future__ import annotations

import ctypes
import math
import os
import signal
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from hangdoc.collect.system import procfs
from hangdoc.supervise.run.processes import rename, start_helper

# The last two come from the terminal to the whole group, which they must stop.
_TAKEN = {*map(int, signal.valid_signals())} - {signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU}
# A handler would return to the faulty instruction for ever. Blocked, they are fatal only if the fault is real.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS}
_CANCELS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
# A sender that goes from process to process, as Slurm does, may come to us this long before it comes to a witness,
_EARLIER_SECONDS = 0.3
# or this long after.
_LATER_SECONDS = 1.0
_STARVED_SECONDS = 3.0
_ONE_SECONDS = 0.05
_RECORD = struct.Struct("=I8xI112x")  # struct signalfd_siginfo: the signal and its sender

# Whom it was sent to: hangdoc alone, a group that the job has left, or the job as well.
Address = Literal["hangdoc", "group", "job"]


@dataclass(frozen=True)
class Arrival:
    number: int
    to: Address
    cancels: bool


class _Witness:
    """A process that only tells which signals it gets."""

    def __init__(self, command: list[str], leaves_the_group: bool) -> None:
        self._pipe, theirs = os.pipe()
        self._had: list[tuple[int, float]] = []
        self.pid = start_helper(lambda: _testify(command, theirs))
        os.close(theirs)
        os.set_blocking(self._pipe, False)
        if leaves_the_group:
            os.setpgid(self.pid, self.pid)

    @property
    def is_awake(self) -> bool:
        """It has a signal to tell of, and waits for a core."""
        return (stat := procfs.read_stat(self.pid)) is not None and stat.state in "RD"

    def listen(self) -> None:
        with suppress(BlockingIOError):
            self._had += [(number, time.monotonic()) for number in os.read(self._pipe, 4096)]

    def forget(self, before: float) -> None:
        self._had = [each for each in self._had if each[1] >= before]

    def confirms(self, number: int) -> bool:
        """Once for each that it had."""
        found = next((each for each in self._had if each[0] == number), None)
        if found:
            self._had.remove(found)
        return found is not None

    def fileno(self) -> int:
        return self._pipe


def _testify(command: list[str], pipe: int) -> None:
    # `pkill -f train.py` then finds it together with the job, and `pkill hangdoc` does not.
    rename(b"signal-witness", [os.fsencode(word) for word in command])
    os.close(2)
    while True:
        os.write(pipe, bytes([signal.sigwait(_TAKEN)]))


class Signals:
    """The job shares our process group, so that Ctrl-C, Ctrl-Z and a kill of the group reach it as they would.

    A signal that came that way must not be passed on: a second one means "now" to many trainers. The kernel does not
    say how a signal was addressed, so witnesses do.
    """

    def __init__(self, command: list[str]) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TAKEN)
        self._ignored = {number for number in _TAKEN if signal.getsignal(number) == signal.SIG_IGN}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or there would be no status to wait for
        self._inside = _Witness(command, leaves_the_group=False)
        # In our place the job would lead the group, and could not leave it. Here it can, and then misses the group's.
        self._outside = _Witness(command, leaves_the_group=True) if os.getpgrp() == os.getpid() else None
        self._witnesses = [self._inside, *filter(None, [self._outside])]
        self._descriptor = _signalfd()
        self._held: list[tuple[int, float]] = []
        self._early: list[int] = []

    @property
    def helpers(self) -> set[int]:
        return {witness.pid for witness in self._witnesses}

    def descriptors(self, living: set[int]) -> list[int]:
        return [self._descriptor, *(witness.fileno() for witness in self._witnesses if witness.pid in living)]

    @property
    def seconds_to_next(self) -> float:
        return 0.02 if self._held or self._early else math.inf

    def disregard(self) -> None:
        """In the observer. With handlers, since its children would inherit a mask or SIG_IGN."""
        for number in _TAKEN - _FAULTS - self._ignored - {signal.SIGTSTP}:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _TAKEN - _FAULTS)

    def before_the_job(self) -> None:
        """What has come so far cannot have reached it, whatever a witness says."""
        self._early = self._read()

    def restore(self) -> None:
        """In the job, before exec: as they were before hangdoc, which matters under nohup."""
        for number in (signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def take(self, job: int | None) -> list[Arrival]:
        """In order, as soon as it is known how each was addressed. With no `job` to pass them to, at once."""
        now = time.monotonic()
        # The job may have died of a signal before a witness got a core to tell of it.
        while not job and time.monotonic() < now + _STARVED_SECONDS and any(each.is_awake for each in self._witnesses):
            time.sleep(0.005)
        is_starved = bool(self._held) and any(witness.is_awake for witness in self._witnesses)
        for witness in self._witnesses:
            witness.listen()
        self._held += [(number, now) for number in self._read()]
        found = [self._arrival(number, "hangdoc") for number in self._early]
        self._early = []
        while self._held:
            number, came_at = self._held[0]
            is_due = now - came_at >= (_STARVED_SECONDS if is_starved else _EARLIER_SECONDS)
            if (to := self._address(number, is_due or not job, self._has_left(job))) is None:
                break
            del self._held[0]
            if to != "hangdoc" and number < signal.SIGRTMIN:
                # `timeout` signals its child and then its group, which the kernel would have made one signal.
                self._held = [each for each in self._held if each[0] != number or each[1] > came_at + _ONE_SECONDS]
            found.append(self._arrival(number, to))
        for witness in self._witnesses:
            witness.forget(min([now, *(came_at for _, came_at in self._held)]) - _LATER_SECONDS)
        return found

    def _has_left(self, job: int | None) -> bool:
        with suppress(OSError):
            return job is not None and self._outside is not None and os.getpgid(job) != os.getpgrp()
        return False

    def _address(self, number: int, is_due: bool, has_left: bool) -> Address | None:
        if has_left and not is_due:
            return None
        if not self._inside.confirms(number):
            return "hangdoc" if is_due else None
        return "group" if has_left and self._outside and not self._outside.confirms(number) else "job"

    def _arrival(self, number: int, to: Address) -> Arrival:
        return Arrival(number, to, number in _CANCELS - self._ignored)

    def _read(self) -> list[int]:
        data = b""
        with suppress(BlockingIOError):
            data = os.read(self._descriptor, 256 * _RECORD.size)
        # A write of ours to a closed pipe raises one too.
        came = (number for number, sender in _RECORD.iter_unpack(data) if sender != os.getpid())
        return [number for number in came if number != signal.SIGCHLD]


def pass_on(arrival: Arrival, job: int) -> None:
    """To those who would have had it without hangdoc, and have not."""
    with suppress(OSError):
        if arrival.to == "hangdoc":
            os.kill(job, arrival.number)
        elif arrival.to == "group":
            os.killpg(os.getpgid(job), arrival.number)


def take_effect(number: int) -> None:
    """Stops or ends this process, as the signal has the job."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _signalfd() -> int:
    libc, mask = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(128)
    for number in _TAKEN:
        libc.sigaddset(mask, number)
    if (descriptor := int(libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), "signalfd failed")
    return descriptor
