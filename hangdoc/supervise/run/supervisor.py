"""The job's parent."""

from __future__ import annotations

import math
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import NoReturn

from hangdoc.collect import procfs, pyspy
from hangdoc.collect.agent.hub import Hub
from hangdoc.diagnose.diagnosis import without_ranks
from hangdoc.diagnose.result import Ending
from hangdoc.errors import CannotStart
from hangdoc.supervise import hook, kill
from hangdoc.supervise.run import processes
from hangdoc.supervise.run.observer import Observer, say
from hangdoc.supervise.run.protocol import Close, Report, Settings, Spare, Started, Word
from hangdoc.supervise.run.signals import Arrival, Signals
from hangdoc.supervise.streams import STDERR, complain

EXIT_HUNG = 124
# Runners follow SIGTERM with SIGKILL within seconds, and the job may need the rest of them.
_CANCEL_SECONDS = 5.0
# Signals so close together are one cancellation, and get one report.
_ONE_CANCEL_SECONDS = 30.0
# Time enough for a last checkpoint. A job that runs on for longer has taken the signal in its stride.
_SURVIVED_SECONDS = 300.0
# As long as torchrun gives its ranks.
_LEFTOVER_SECONDS = 30.0
_FILES_SECONDS = 15.0


def run(settings: Settings) -> NoReturn:
    pyspy.executable()
    supervisor = _Supervisor(settings)
    status = supervisor.run()
    if status == 128 + signal.SIGINT and supervisor.died_of_ctrl_c:
        # A shell leaves its loop only if the command itself died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    os._exit(status)


def _open_hub() -> Hub | None:
    try:
        return Hub()
    except OSError as error:
        say(f"The job runs without the agent, which needs a Unix socket: {error.strerror}.")
        return None


class _Supervisor:
    def __init__(self, settings: Settings) -> None:
        self.died_of_ctrl_c = False
        self._settings = settings
        processes.hold_standard_descriptors()
        processes.adopt_orphans()
        # Children from before our exec, such as the tee of `> >(tee log)`, are not the job's.
        self._inherited = set(procfs.descendants([os.getpid()]))
        self._signals = Signals()
        self._to_observer, ours = Pipe()
        self._hub = _open_hub() if settings.with_agent else None

        def observe() -> None:
            self._signals.let_in()
            Observer(settings, ours, {self._signals.witness, *self._inherited}, self._hub).run()

        self._observer = processes.start_helper(observe)
        ours.close()
        if self._hub:
            self._hub.close()
        self._helpers = {self._observer, self._signals.witness}  # those that have not been reaped
        self._job: int | None = None
        self._status: int | None = None
        self._heard: list[Word] = []
        self._companions: dict[int, int] = {}
        self._arrivals: list[Arrival] = []
        self._cancel: Arrival | None = None
        self._cancelled_at = self._next_cancel_report_at = 0.0

    def run(self) -> int:
        try:
            job = processes.start_job(self._settings.command, self._signals.restore, self._hub)
        except CannotStart as error:
            complain(error)
            self._close(Ending("job", error.status, error.cause))
            return error.status
        self._job = job.pid
        job.returncode = 0  # we reap it ourselves
        self._signals.let_in()
        self._ask(Started(job.pid))
        try:
            ending = self._supervise()
        except Exception as error:
            say(f"A fault in hangdoc itself ({type(error).__name__}: {error}). The job runs on, unwatched.")
            if self._status is None:
                self._note_status(os.waitpid(job.pid, 0)[1])
            ending = Ending("job", self._status)
        self._close(ending)
        return EXIT_HUNG if ending.status is None else ending.status

    def _supervise(self) -> Ending:
        limit = time.monotonic() + (self._settings.timeout or math.inf)
        while True:
            self._wait(lambda: self._status is not None or "hung" in self._heard or bool(self._arrivals), limit)
            while self._arrivals:
                self._pass_on(self._arrivals.pop(0))
            if "hung" in self._heard:
                self._await_report(min(kill.AFTER_THE_REPORT_SECONDS, max(1.0, limit - time.monotonic())))
                return self._end_the_job(Ending("hang"))
            if self._status is not None:
                return self._after_the_job()
            if time.monotonic() >= limit:
                ending = Ending("timeout", detail=f"It reached --timeout {self._settings.timeout:g}.")
                self._ask(Report(ending, time.monotonic()))
                self._await_report(kill.AFTER_THE_REPORT_SECONDS)
                return self._end_the_job(ending)

    def _pass_on(self, arrival: Arrival) -> None:
        if arrival.cancels:
            self._cancel, self._cancelled_at = arrival, time.monotonic()
        if arrival.cancels and time.monotonic() > self._next_cancel_report_at:
            self._next_cancel_report_at = time.monotonic() + _ONE_CANCEL_SECONDS
            by_keyboard = arrival.number == signal.SIGINT and arrival.reached_the_job
            self._ask(Report(self._cancelled(arrival), time.monotonic(), by_keyboard))
            if not arrival.reached_the_job:
                self._await_report(_CANCEL_SECONDS)
        # Until we reap the job, its PID cannot go to another process.
        if self._job and self._status is None:
            with suppress(OSError):
                if not arrival.reached_the_job or os.getpgid(self._job) != os.getpgrp():
                    os.kill(self._job, arrival.number)

    def _cancelled(self, arrival: Arrival) -> Ending:
        return Ending("signal", self._status, f"hangdoc got {signal.Signals(arrival.number).name}.")

    def _after_the_job(self) -> Ending:
        self._arrivals += self._signals.take()  # a signal to the group may have ended the job first
        while self._arrivals:
            self._pass_on(self._arrivals.pop(0))
        if self._cancel is None or time.monotonic() - self._cancelled_at > _SURVIVED_SECONDS:
            self.died_of_ctrl_c = False
            return Ending("job", self._status)
        if self._cancel.number == signal.SIGTERM:
            # A shell, or the deepspeed command, dies of it and leaves the ranks behind.
            kill.end({}, [os.getpid()], self._spared(), _LEFTOVER_SECONDS)
            if servers := self._servers_left():
                say(f"The job was cancelled. {kill.left_running(servers)}")
        self.died_of_ctrl_c &= self._cancel.number == signal.SIGINT and self._cancel.reached_the_job
        return self._cancelled(self._cancel)

    def _end_the_job(self, ending: Ending) -> Ending:
        outcome = kill.end({}, [os.getpid()], self._spared())
        outcome.servers = self._servers_left()
        say(" ".join(filter(None, [ending.detail, outcome.sentence])))
        return ending

    def _servers_left(self) -> list[int]:
        return sorted(self._spared().intersection(self._companions, procfs.descendants([os.getpid()])))

    def _spared(self) -> set[int]:
        servers = {pid for pid, ticks in self._companions.items() if procfs.is_alive(pid, ticks)}
        return self._helpers | self._inherited | servers - {os.getpid(), self._job}

    def _ask(self, request: Started | Report | Close) -> None:
        self._heard = [word for word in self._heard if word != "reported"]
        with suppress(OSError):
            self._to_observer.send(request)

    def _await_report(self, seconds: float) -> None:
        """A second signal is not kept waiting."""
        self._wait(
            lambda: "reported" in self._heard or self._observer not in self._helpers or self._is_hurried(),
            time.monotonic() + seconds,
        )

    def _is_hurried(self) -> bool:
        return any(arrival.cancels for arrival in self._arrivals)

    def _close(self, ending: Ending) -> None:
        self._job = None
        self._arrivals.clear()
        self._ask(Close(ending))
        output = self._settings.output
        seconds = _FILES_SECONDS + (hook.SECONDS if self._settings.hook else 0)
        self._wait(lambda: self._observer not in self._helpers or self._is_hurried(), time.monotonic() + seconds)
        if "written" not in self._heard and output.reports:
            # It is dead or stuck, and a pipeline counts on the files.
            self._end_helpers()
            diagnosis = without_ranks(ending, self._settings.stall)
            diagnosis.notes.append("hangdoc's observer did not answer, so there are no stacks.")
            self._helpers.add(writer := processes.start_helper(lambda: output.write_files(diagnosis, None)))
            self._wait(lambda: writer not in self._helpers, time.monotonic() + _FILES_SECONDS)
        self._end_helpers()
        STDERR.drain(1)

    def _end_helpers(self) -> None:
        for pid in self._helpers:
            os.kill(pid, signal.SIGKILL)
        self._wait(lambda: not self._helpers, time.monotonic() + 1)

    def _wait(self, is_over: Callable[[], bool], until: float) -> None:
        seconds = 0.0
        while True:
            sources = [self._signals.fileno(), *([] if self._to_observer.closed else [self._to_observer.fileno()])]
            ready = select.poll()
            for source in sources:
                ready.register(source, select.POLLIN)
            ready.poll(1000 * seconds)
            # In this order: emptying the pipe after the reaping could swallow the news of a child's end.
            self._arrivals += self._signals.take()
            self._reap()
            self._listen()
            if is_over() or (seconds := min(until - time.monotonic(), 60.0)) <= 0:
                return

    def _listen(self) -> None:
        try:
            while not self._to_observer.closed and self._to_observer.poll():
                if isinstance(message := self._to_observer.recv(), Spare):
                    self._companions = message.processes
                else:
                    self._heard.append(message)
        except (EOFError, OSError):
            self._to_observer.close()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._helpers.discard(ended[0])
                self._inherited.discard(ended[0])
                if ended[0] == self._job:
                    self._note_status(ended[1])
                elif ended[0] == self._observer and self._job and self._status is None:
                    say("Its observer has died, so no hang will be seen. The job runs on, and --timeout still holds.")

    def _note_status(self, raw: int) -> None:
        code = os.waitstatus_to_exitcode(raw)
        self._status = code if code >= 0 else 128 - code
        self.died_of_ctrl_c = code == -signal.SIGINT
