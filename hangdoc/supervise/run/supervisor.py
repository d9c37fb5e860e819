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

from hangdoc.collect.agent.hub import Hub
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.system import procfs
from hangdoc.diagnose.model.result import Ending
from hangdoc.diagnose.pipeline.diagnosis import without_ranks
from hangdoc.errors import CannotStart, own_fault
from hangdoc.supervise.ending import kill, on_hang
from hangdoc.supervise.output.streams import STDERR, complain
from hangdoc.supervise.run import leftovers, processes, signals
from hangdoc.supervise.run.observer import Observer, say
from hangdoc.supervise.run.protocol import (
    CANCELLED_SECONDS,
    READER_SECONDS,
    Close,
    Ended,
    Report,
    Request,
    Settings,
    Started,
    Word,
)
from hangdoc.supervise.run.scope import Scope
from hangdoc.supervise.run.signals import Arrival, Signals

EXIT_HUNG = 124
# Signals so close together are one cancellation, and get one report.
_ONE_CANCEL_SECONDS = 30.0
_FILES_SECONDS = 15.0


def run(settings: Settings) -> NoReturn:
    pyspy.executable()
    supervisor = _Supervisor(settings)
    status = supervisor.run()
    if status == 128 + signal.SIGINT and supervisor.died_of_ctrl_c:
        # A shell leaves its loop only if the command itself died of the signal.
        signals.take_effect(signal.SIGINT)
    os._exit(status)


def _open_hub(words: list[str]) -> Hub | None:
    try:
        return Hub(processes.without_variables(words), processes.environment_of(words))
    except OSError as error:
        say(f"The job runs without the agent, which needs a Unix socket: {error.strerror}.")
        return None


def _is_ctrl_c(arrival: Arrival) -> bool:
    return arrival.number == signal.SIGINT and arrival.to != "hangdoc"


class _Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        processes.rename(b"hangdoc")  # also after `python -m`, or we would pass on a `pkill python`
        processes.hold_standard_descriptors()
        processes.adopt_orphans()
        # Children from before our exec, such as the tee of `> >(tee log)`, are not the job's.
        self._inherited = set(procfs.descendants([os.getpid()]))
        self._signals = Signals(processes.without_variables(settings.command))
        self._to_observer, ours = Pipe()
        self._hub = _open_hub(settings.command) if settings.with_agent else None

        def observe() -> None:
            self._signals.disregard()
            Observer(settings, ours, {*self._signals.helpers, *self._inherited}, self._hub).run()

        self._observer = processes.start_helper(observe)
        ours.close()
        if self._hub:
            self._hub.leave_to(self._observer)
        self._helpers = {self._observer, *self._signals.helpers}  # those that have not been reaped
        self._job: int | None = None
        self._status: int | None = None
        self._heard: list[Word] = []
        self._died_of: int | None = None
        self._to_end: list[Scope] = []
        self._ended: list[Scope] = []  # and not started again
        self._stops_with_the_job = False
        self._cancel: Arrival | None = None
        self._cancelled_at = self._next_cancel_report_at = 0.0

    @property
    def died_of_ctrl_c(self) -> bool:
        cancel = self._cancel
        return cancel is not None and self._is_cancelled and self._died_of == cancel.number and _is_ctrl_c(cancel)

    @property
    def _is_cancelled(self) -> bool:
        return self._cancel is not None and time.monotonic() - self._cancelled_at <= CANCELLED_SECONDS

    def run(self) -> int:
        self._signals.before_the_job()
        try:
            job = processes.start_job(self._settings.command, self._signals.restore, self._hub)
        except CannotStart as error:
            complain(error)
            self._close(Ending("job", error.status, error.cause))
            return error.status
        self._job = job.pid
        job.returncode = 0  # we reap it ourselves
        self._ask(Started(job.pid))
        try:
            ending = self._supervise()
        except Exception as error:
            say(f"{own_fault(error, str(error))}. The job runs on, unwatched.")
            if self._status is None:
                self._note_status(os.waitpid(job.pid, 0)[1])
            ending = Ending("job", self._status)
        self._close(ending)
        return EXIT_HUNG if ending.status is None else ending.status

    def _supervise(self) -> Ending:
        limit = time.monotonic() + (self._settings.timeout or math.inf)
        while True:
            self._wait(lambda: self._status is not None or bool(self._to_end), limit)
            if self._to_end:
                self._await_report(min(kill.AFTER_THE_REPORT_SECONDS, max(1.0, limit - time.monotonic())))
                if not (scope := self._to_end.pop(0)).job:
                    return self._end_the_command(Ending("hang"))
                self._end_one_job(scope)
            elif self._status is not None:
                return self._after_the_command(limit)
            elif time.monotonic() >= limit:
                ending = Ending("timeout", detail=f"It reached --timeout {self._settings.timeout:g}.")
                self._ask(Report(ending, time.monotonic()))
                self._await_report(kill.AFTER_THE_REPORT_SECONDS)
                return self._end_the_command(ending)

    def _take_signals(self) -> None:
        job = self._job if self._status is None else None  # until we reap it, its PID cannot go to another process
        for arrival in self._signals.take(job):
            if job:
                signals.pass_on(arrival, job)
            if arrival.number in (signal.SIGTSTP, signal.SIGCONT):
                self._stops_with_the_job = arrival.number == signal.SIGTSTP
            if arrival.cancels:
                self._note_cancel(arrival)

    def _note_cancel(self, arrival: Arrival) -> None:
        self._cancel, self._cancelled_at = arrival, time.monotonic()
        if self._job and self._cancelled_at > self._next_cancel_report_at:
            self._next_cancel_report_at = self._cancelled_at + _ONE_CANCEL_SECONDS
            self._ask(Report(self._cancelled(arrival), self._cancelled_at, _is_ctrl_c(arrival)))

    def _cancelled(self, arrival: Arrival) -> Ending:
        return Ending("signal", self._status, f"hangdoc got {signal.Signals(arrival.number).name}.")

    def _stop_with_the_job(self) -> None:
        """After Ctrl-Z, the shell takes the terminal back when we stop. A job that handles the key runs on."""
        if self._stops_with_the_job and self._job and (stat := procfs.read_stat(self._job)) and stat.state == "T":
            self._stops_with_the_job = False
            signals.take_effect(signal.SIGTSTP)

    def _after_the_command(self, limit: float) -> Ending:
        self._take_signals()  # one to the group may have ended the job first
        if self._cancel and self._is_cancelled:
            if os.getpid() == 1 and self._died_of:
                # In our place the command would have been immune. Our end is the container's, and so a SIGKILL to all.
                self._wait(lambda: not self._rest(), limit)
            return self._cancelled(self._cancel)
        if not self._ended:
            return Ending("job", self._status)
        if abandoned := leftovers.abandoned(self._ended, self._sleep):
            say(self._end(abandoned, "Ended what the command left behind").sentence)
        return Ending("hang")

    def _end_the_command(self, ending: Ending) -> Ending:
        outcome = kill.end({}, [os.getpid()], self._spared())
        say(" ".join(filter(None, [ending.detail, outcome.sentence])))
        return ending

    def _end_one_job(self, scope: Scope) -> None:
        if scope.restarts:
            # Ranks that all take SIGTERM for a request to finish would leave their launcher nothing to restart.
            kill.send(*list(scope.job.items())[-1], signal.SIGKILL)
            say(f"{self._end(scope.job, 'Ended the ranks').sentence} Their launcher has a restart left.")
        else:
            self._ended.append(scope)
            say(self._end(scope.job, "Ended the job").sentence)
            if awaited := leftovers.awaited_in_vain(scope, self._rest, self._sleep, lambda: self._status is not None):
                say(self._end(awaited, "Ended what still waited for the job").sentence)
        self._ask(Ended())

    def _end(self, victims: dict[int, int], words: str) -> kill.Outcome:
        outcome = kill.end(victims, spared=self._spared(), sleep=self._sleep)
        outcome.remark = f"{words} ({outcome.processes})."
        return outcome

    def _spared(self) -> set[int]:
        return self._helpers | self._inherited

    def _rest(self) -> set[int]:
        """Of the command."""
        found = procfs.descendants([os.getpid()], stop_at=self._spared())
        return {pid for pid, stat in found.items() if not stat.ended} - self._spared()

    def _ask(self, request: Request) -> None:
        self._forget_the_last_report()
        with suppress(OSError):
            self._to_observer.send(request)

    def _forget_the_last_report(self) -> None:
        self._heard = [word for word in self._heard if word != "reported"]

    def _await_report(self, seconds: float) -> None:
        self._wait(lambda: "reported" in self._heard or self._observer not in self._helpers, time.monotonic() + seconds)

    def _sleep(self, seconds: float) -> None:
        """Signals are passed on meanwhile."""
        self._wait(lambda: False, time.monotonic() + seconds)

    def _close(self, ending: Ending) -> None:
        self._job, began = None, time.monotonic()
        self._ask(Close(ending))
        output = self._settings.output
        limit = began + _FILES_SECONDS + (on_hang.SECONDS if self._settings.hook else 0)

        def is_over() -> bool:
            """A further signal is not kept waiting."""
            return self._observer not in self._helpers or self._cancelled_at > began

        self._wait(is_over, limit)
        if "written" in self._heard and ending.status is None:
            self._wait(is_over, limit + READER_SECONDS)
        if "written" not in self._heard and output.reports:
            # It is dead or stuck, and a pipeline counts on the files.
            self._end_helpers()
            diagnosis = without_ranks(ending, self._settings.stall)
            diagnosis.notes.append("hangdoc's watching process did not answer, so there are no stacks.")
            self._helpers.add(writer := processes.start_helper(lambda: output.write_files(diagnosis, None)))
            self._wait(lambda: writer not in self._helpers, time.monotonic() + _FILES_SECONDS)
        self._end_helpers()
        STDERR.finish(1)

    def _end_helpers(self) -> None:
        for pid in self._helpers:
            os.kill(pid, signal.SIGKILL)
        self._wait(lambda: not self._helpers, time.monotonic() + 1)

    def _wait(self, is_over: Callable[[], bool], until: float) -> None:
        seconds = 0.0
        while True:
            observer = [] if self._to_observer.closed else [self._to_observer.fileno()]
            ready = select.poll()
            for source in (*self._signals.descriptors(self._helpers), *observer):
                ready.register(source, select.POLLIN)
            ready.poll(1000 * min(seconds, self._signals.seconds_to_next))
            # In this order: taking the signals after the reaping could swallow the news of a child's end.
            self._take_signals()
            self._reap()
            self._listen()
            self._stop_with_the_job()
            if is_over() or (seconds := min(until - time.monotonic(), 60.0)) <= 0:
                return

    def _listen(self) -> None:
        try:
            while not self._to_observer.closed and self._to_observer.poll():
                if isinstance(message := self._to_observer.recv(), Scope):
                    self._to_end.append(message)
                    self._forget_the_last_report()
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
                    say("Its watching process has died, so no hang is seen. The job runs on; --timeout still holds.")

    def _note_status(self, raw: int) -> None:
        code = os.waitstatus_to_exitcode(raw)
        self._status = code if code >= 0 else 128 - code
        self._died_of = -code if code < 0 else None
