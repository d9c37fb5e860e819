"""What the logs that `analyze` was given say of the job as a whole. A live job has none of these."""

from __future__ import annotations

import math
from functools import cached_property

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.model.roles import Role
from hangdoc.evidence.files import (
    FIRST_CALLS,
    RUNS_ON_STEPS,
    SET_UP_CALLS,
    Bar,
    Files,
    LogEvent,
    LogEventKind,
    LogFile,
    LoggedOp,
    Raised,
    Timing,
)

FROM_OUTSIDE: tuple[LogEventKind, ...] = ("time-limit", "cancelled", "interrupted")
CHECKS: tuple[LogEventKind, ...] = ("order-differs", "fsdp-order-differs", "models-differ", "unused", "sizes-differ")
AT_THE_STORE: tuple[LogEventKind, ...] = ("store-timeout", "clients-missing", "exit-barrier")
_AFTERMATH: tuple[LogEventKind, ...] = ("failed", "killed", "raised", "peer-lost", "store-lost")
_GIVEN_UP: tuple[LogEventKind, ...] = ("barrier-timeout", "dump-signal", "gave-up", "engine-timeout")
_PASSING: tuple[LogEventKind, ...] = ("peer-lost", "store-lost", "store-timeout", "clients-missing", "absent")
_BRIEF_SECONDS, _LONG_SECONDS, _PAUSES = 60, 600, 2


def last_line(file: LogFile, *kinds: LogEventKind) -> int:
    return max((event.last for event in file.events if event.kind in kinds), default=0)


def first_line(file: LogFile, *kinds: LogEventKind) -> int:
    return min((event.first for event in file.events if event.kind in kinds), default=0)


def steps_after(file: LogFile, line: int) -> int:
    """Before any timeout."""
    return sum(step > line for step in file.steps_before_timeouts)


def _first_timeout(file: LogFile) -> float:
    return min((each.line for each in file.ops if each.source != "launch"), default=math.inf)


def _ended_at(file: LogFile) -> float:
    """What follows this line is of the job's being ended."""
    return first_line(file, *FROM_OUTSIDE) or math.inf


def _counts(file: LogFile, event: LogEvent) -> bool:
    """Not what comes of the job's end, or a warning that it finished in spite of."""
    finished = max((each.last for each in file.events if each.kind == "finished" and not each.what), default=0)
    if finished and not first_line(file, "failed") and (event.kind in _PASSING or event.kind in _GIVEN_UP):
        return event.kind in _GIVEN_UP and event.last > finished
    return event.kind not in _AFTERMATH or event.first < _ended_at(file)


def _is_of_a_collective(error: Raised) -> bool:
    """In words that no table has."""
    return not error.what and frameworks.resting_role(error.frames) is Role.COLLECTIVE


class Logs:
    def __init__(self, read: Files | None) -> None:
        self.read = read or Files()
        self.files, self.settings = self.read.logs, self.read.settings

    def events(self, *kinds: LogEventKind) -> list[LogEvent]:
        found = ((file, event) for file in self.files for event in file.events if event.kind in kinds)
        return [event for file, event in found if _counts(file, event)]

    def ids_in(self, *kinds: LogEventKind) -> list[str]:
        return [str(rank) for rank in sorted({rank for event in self.events(*kinds) for rank in event.ranks})]

    def says(self, *kinds: LogEventKind) -> str:
        """The first that has words, as a clause."""
        return next((each.what for each in sorted(self.events(*kinds), key=lambda each: each.first) if each.what), "")

    def ends_in(self, kind: LogEventKind, *later: LogEventKind) -> bool:
        """Whether some log has that event with no step after it, and none of the `later` ones."""
        return any(
            last_line(each, kind) >= last_line(each, "step") + (kind != "trace-left")
            # A trainer draws its bar once more after it has said so.
            or (kind == "finished" and not each.steps_after_timeouts and steps_after(each, last_line(each, kind)) <= 1)
            for each in self.files
            if last_line(each, kind) > last_line(each, *later)
        )

    @cached_property
    def ops(self) -> list[LoggedOp]:
        return [each for file in self.files for each in file.ops]

    @cached_property
    def group_sizes(self) -> dict[tuple[str | None, int | None], int]:
        """By the operation and its elements, where its two sizes show that."""
        return {(each.operation, each.elements): each.group_size for each in self.ops if each.group_size}

    @cached_property
    def timeouts(self) -> list[LoggedOp]:
        return [each for each in self.ops if each.source == "timeout"]

    @cached_property
    def timeout(self) -> LoggedOp:
        """The first that says most."""
        return min(self.timeouts, key=lambda each: not each.operation, default=LoggedOp(None, "timeout"))

    @cached_property
    def timed_out(self) -> bool:
        """A rank gave up waiting for others."""
        return bool(self.timeouts or self.has_a_desync_report or self.events(*_GIVEN_UP))

    @cached_property
    def has_fingerprints(self) -> bool:
        return any(each.source == "fingerprint" for each in self.ops)

    @cached_property
    def has_a_desync_report(self) -> bool:
        return any(each.issued is None or each.operation for file in self.files for each in file.statuses)

    @cached_property
    def has_a_network_error(self) -> bool:
        """That the job did not outlive. One after a timeout comes of the ranks' leaving."""
        found = (
            (file, event) for file in self.files for event in file.events if event.kind in ("network", "interface")
        )
        return not self.ends_in("finished") and any(
            event.first < _first_timeout(file) and steps_after(file, event.last) <= RUNS_ON_STEPS // 2 * self.timed_out
            for file, event in found
        )

    @cached_property
    def outlived_its_timeouts(self) -> bool:
        """It may have: nothing shows whether the steps beneath them came later."""
        with_one = [each for each in self.files if _first_timeout(each) < math.inf]
        return bool(with_one) and all(each.steps_after_timeouts > RUNS_ON_STEPS for each in with_one)

    @cached_property
    def is_at_the_start(self) -> bool:
        """A step makes a collective at least, so the number of the one that timed out outweighs a progress bar."""
        first = max(self.timeouts, key=lambda each: each.sequence or 0, default=self.timeout)
        if first.sequence is None or first.group:
            return not self.events("step") and (first.sequence or 0) <= SET_UP_CALLS
        return first.sequence <= (FIRST_CALLS if self.events("step") else SET_UP_CALLS)

    @cached_property
    def has_finished(self) -> bool:
        """Training, and before any trouble. A launcher also says so of one rank, or of one host's."""
        ended = [each for each in self.files if last_line(each, "training") < last_line(each, "finished")]
        ended = [each for each in ended if first_line(each, "finished") < _first_timeout(each)]
        is_whole = any(event.kind == "finished" and not event.what for each in ended for event in each.events)
        is_last = self.ends_in("finished") or self.ends_in("exiting")
        return bool(ended) and is_last and (is_whole or not self.is_in_mid_run)

    @cached_property
    def left_early(self) -> list[str]:
        """The ranks that were exiting before any timeout. One that fails warns of its open groups too."""
        early = self._before_any_timeout("exiting")
        ranks = {
            str(rank) for each in early for event in each.events if event.kind == "exiting" for rank in event.ranks
        }
        return [] if self.deaths else [id for id in self.ids_in("exiting") if id in ranks - self._gave_up]

    @cached_property
    def is_past_the_script(self) -> bool:
        early = bool(self._before_any_timeout("exiting"))
        is_due = self.has_finished or not self.is_in_mid_run or bool(self.events("heartbeat"))
        return early and is_due and self.ends_in("exiting") and not self.deaths

    @cached_property
    def is_in_mid_run(self) -> bool:
        left = [bar.total - bar.done for bar in self.last_bars if bar.task == "other"]
        return max([*left, *(each.steps_left for each in self.files)], default=0) > 1

    @cached_property
    def was_saving(self) -> bool:
        """Just before the first timeout, or the log's end."""
        return self.precedes_any_timeout("saving")

    def steps_since(self, what: Raised | LogEventKind) -> int:
        if isinstance(what, Raised):
            return max(steps_after(each, what.line) for each in self.files if what in each.errors)
        return min(
            (steps_after(each, last_line(each, what)) for each in self.files if last_line(each, what)), default=0
        )

    @cached_property
    def last_bars(self) -> list[Bar]:
        return [each.bar for each in self.files if each.bar and not steps_after(each, each.bar.line)]

    @cached_property
    def at_the_loops_end(self) -> bool:
        """Ranks with unequal shares of the data part there."""
        bars = (each.bar for each in self.files if each.bar and each.bar.task != "data")
        is_near = any(bar.done > 1 and 0 <= bar.total - bar.done <= 1 for bar in bars)
        return is_near and not (self.is_at_the_start or self.has_finished)

    @cached_property
    def _gave_up(self) -> set[str]:
        return {each.id for each in self.ops if each.id and each.source != "launch"}

    @cached_property
    def _errors(self) -> list[Raised]:
        """Not those that the job went on from for long: they were caught."""
        ended_well = self.has_finished and not (self.timed_out or self.events("failed"))
        return [
            error
            for file in self.files
            for error in file.errors
            if error.line < min(_first_timeout(file), _ended_at(file))
            and (error.helper or steps_after(file, error.line) <= RUNS_ON_STEPS)
            and (not ended_well or 0 < last_line(file, "finished") < error.line)
        ]

    @cached_property
    def deaths(self) -> list[Raised]:
        """A rank that timed out was alive until then. What it raised afterwards is of its clean-up."""
        own = (error for error in self._errors if not self._helper_of(error) and error.id not in self._gave_up)
        return [error for error in own if not (self.events("gave-up") and _is_of_a_collective(error))]

    def raised_by(self, helper: str) -> list[Raised]:
        """A thread or a child, as far as can be told."""
        may_be = (each for each in self._errors if each.helper or each.may_be_a_childs)
        return [each for each in may_be if (each.helper or "child") == helper]

    def _helper_of(self, error: Raised) -> str | None:
        """An error that names no rank is a child's where the ranks are torchrun's, or have all been heard since."""
        is_a_childs = error.may_be_a_childs and not error.id and (self.events("launched") or self._has_an_idle_rank)
        return error.helper or ("child" if is_a_childs else None)

    @cached_property
    def _has_an_idle_rank(self) -> bool:
        return any(each.issued and each.issued == each.completed for file in self.files for each in file.statuses)

    @cached_property
    def killed(self) -> list[str]:
        """A launcher also kills those that ignore its request to end, after another's timeout."""
        first = self.ids_in("killed") if self.precedes_any_timeout("killed") else []
        return [id for id in first if id not in self._gave_up]

    @cached_property
    def failed_first(self) -> list[str]:
        """By a launcher's report, with no wait or lost peer before it in that log."""
        quiet = (each for each in self.files if not first_line(each, "peer-lost", "store-lost", *_GIVEN_UP))
        found = ((file, event) for file in quiet for event in file.events if event.kind == "failed" and event.what)
        ranks = {rank for file, event in found if event.last < _first_timeout(file) for rank in event.ranks}
        return [id for id in map(str, sorted(ranks)) if id not in self._gave_up]

    def precedes_any_timeout(self, kind: LogEventKind) -> bool:
        """And the job did not go on from it."""
        return any(steps_after(each, last_line(each, kind)) <= RUNS_ON_STEPS for each in self._before_any_timeout(kind))

    def _before_any_timeout(self, kind: LogEventKind) -> list[LogFile]:
        return [each for each in self.files if 0 < first_line(each, kind) < _first_timeout(each)]

    @cached_property
    def engine_waits(self) -> bool:
        """It says so too while its workers log that they load or compile."""
        return self.ends_in("engine-wait", "finished") and not self.went_on

    @property
    def went_on(self) -> bool:
        return any(each.timing.went_on for each in self.files)

    @cached_property
    def has_paused(self) -> bool:
        """For longer than between two steps."""
        return (self.timing.silence or 0) > max(_BRIEF_SECONDS, _PAUSES * (self.timing.longest_pause or 0))

    @cached_property
    def was_cut_off_at_work(self) -> bool:
        """People end a job that looks stuck to them at its start, however briefly."""
        is_cut_off = self.events("time-limit") or (self.events(*FROM_OUTSIDE) and self.timing.longest_pause is not None)
        return bool(is_cut_off) and self.timing.silence is not None and not self.has_paused

    @cached_property
    def timing(self) -> Timing:
        """Of the log that was silent for the shortest time: while any of them grew, the job was at work."""
        known = (each.timing for each in self.files if each.timing.silence is not None)
        return min(known, key=lambda each: each.silence or 0, default=Timing())

    @cached_property
    def leads(self) -> dict[str, float]:
        """Where the job stopped. Any rank of a healthy one may be a little behind when its log is copied."""
        leads = {id: seconds for each in self.files for id, seconds in each.timing.leads.items()}
        return leads if self.timed_out or self.has_paused or max(leads.values(), default=0) > _LONG_SECONDS else {}
