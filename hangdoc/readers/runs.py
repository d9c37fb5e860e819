"""Where a log's last run begins. A restart appends to the log, and a job outlives many a warning."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby

from hangdoc.evidence.files import RUNS_ON_STEPS, LogEventKind, LogFile
from hangdoc.readers import messages
from hangdoc.readers.cleanup import Line, Squeezed
from hangdoc.readers.stamps import SKEW, stamp_of
from hangdoc.readers.timeouts import timeouts_in

_ENDS: set[LogEventKind | None] = {"finished", "exiting", "time-limit", "cancelled"}
_TROUBLES: set[LogEventKind | None] = {
    "failed", "killed", "interrupted", "peer-lost", "store-lost", "store-timeout", "clients-missing", "setup-timeout",
    "gave-up", "barrier-timeout", "dump-signal", "heartbeat", "loader-timeout", "engine-timeout", "absent", "prompt",
    "order-differs", "fsdp-order-differs", "models-differ", "unused", "sizes-differ", *_ENDS,
}  # fmt: skip
_STARTS: set[LogEventKind | None] = {"launched", "joining"}


@dataclass
class _Stretch:
    """Of lines that all tell of trouble or an end, or all of a start or a step."""

    is_trouble: bool
    marks: list[tuple[str, Line]] = field(default_factory=list)

    def has(self, *kinds: str | None) -> bool:
        return any(kind in kinds for kind, _ in self.marks)

    @property
    def timed_out(self) -> set[int | None]:
        return {line.rank for kind, line in self.marks if kind == "timeout"}


def earlier_lines(text: Squeezed, steps: list[Line], log_file: LogFile) -> int:
    """How many lines come before the last run. `log_file` is of the whole text."""
    began = [each.last for each in log_file.events if each.kind in _STARTS or each.kind == "step"]
    troubles = [each.first for each in log_file.events if each.kind in _TROUBLES]
    if min([*troubles, *(each.line for each in log_file.ops)], default=1 << 62) >= max(began, default=0):
        return 0
    stretches = _stretches(text, steps)
    for at in reversed(range(1, len(stretches))):
        before, work, after = stretches[at - 1], stretches[at], stretches[at + 1 :]
        if work.is_trouble:
            continue
        if _came_later(before, work, after[0] if after else _Stretch(True)):
            return text.lines_up_to(work.marks[0][1].number - 1)
        if before.timed_out and (_order(before, work) is False or before.has("gave up")):
            log_file.steps_after_timeouts = 0  # they were buffered, or are of another file
    return 0


def _stretches(text: Squeezed, steps: list[Line]) -> list[_Stretch]:
    marks = [(True, "timeout", text.claim(offset, offset + 1)) for offset, _ in timeouts_in(text.text)]
    marks += [(False, "step", line) for line in steps]
    for _, row, line, found in messages.matches(text):
        if row.kind in _TROUBLES:
            marks.append((True, "gave up" if "childfailederror" in found[0] else str(row.kind), line))
        elif row.kind in _STARTS and not found[0].startswith("timetoload"):
            marks.append((False, "start", line))
    marks.sort(key=lambda mark: mark[2].number)
    together = groupby(marks, key=lambda mark: mark[0])
    return [_Stretch(is_trouble, [mark[1:] for mark in own]) for is_trouble, own in together]


def _order(before: _Stretch, work: _Stretch) -> bool | None:
    """Whether the work is later by the clock."""
    ended = next(filter(None, (stamp_of(line) for _, line in before.marks)), None)
    began = next(filter(None, (stamp_of(line) for _, line in work.marks)), None)
    last = next(filter(None, (stamp_of(line) for _, line in reversed(work.marks))), None)
    if not (ended and began and last and ended.clock == began.clock == last.clock):
        return None
    return ended.until(began) > -1 or ended.until(last) > SKEW


def _came_later(before: _Stretch, work: _Stretch, after: _Stretch) -> bool:
    """And is not just another host's log, or output that was buffered, pasted beneath."""
    is_later, has_steps = _order(before, work), sum(kind == "step" for kind, _ in work.marks) > RUNS_ON_STEPS
    if is_later is False:
        return False
    if work.has("start") and (is_later or all(kind in _ENDS for kind, _ in before.marks)):
        return before.has("finished", "exiting", "time-limit", "cancelled", "failed", "killed", "gave up") or has_steps
    # An evaluation may follow the end of training, and other ranks may go on when one has left.
    if not has_steps or not (work.has("start") or any(kind not in _ENDS for kind, _ in before.marks)):
        return False
    if is_later or not before.has("timeout", "gave up"):
        return True
    if before.timed_out and after.timed_out:
        return None not in before.timed_out and not before.timed_out.isdisjoint(after.timed_out)
    return work.has("start") or (before.has("failed") and not before.has("gave up"))
