"""How long a job was silent, by its timestamps. A long silence means a hang, so in doubt it is shorter or unknown."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

from hangdoc.evidence.files import LogEventKind, LogFile
from hangdoc.readers.cleanup import Line, shape
from hangdoc.readers.progress import Report
from hangdoc.readers.stamps import DAY, SKEW, Stamp, received, stamp_of

_Kind = Literal["work", "wait", "rest", "trouble", "nothing"]  # an engine rests when it has no request
_STARTS: set[LogEventKind] = {"launched", "training", "step"}
_WAITS: set[LogEventKind] = {"lock-wait", "prompt", "engine-wait"}
_ENDS: set[LogEventKind] = {
    "time-limit", "cancelled", "interrupted", "heartbeat", "barrier-timeout", "dump-signal", "store-timeout",
    "clients-missing", "setup-timeout", "exit-barrier", "loader-timeout", "engine-timeout", "gave-up",
}  # fmt: skip
# In lower case. A process writes these whether or not the job gets on.
_IDLE = re.compile(
    r"waiting (?:for|on|in|until)\b|still (?:waiting|alive)|retrying|heart-?beat|keep-?alive|no available shared memory"
    r"|gpu[ _-]?util|\[(?:\w{1,20}[ _-])?(?:monitor|watchdog)\]|\(autoscaler"
)
_POLL = re.compile(r"get /(?:health|metrics|ping|v1/models)")
_ENGINE_LOAD = re.compile(
    r"prompt throughput: (\d{1,9}\.\d) tokens/s, Avg generation throughput: (\d{1,9}\.\d) tokens/s, "
    r"Running: (\d{1,9}) reqs, (?:Swapped: \d{1,9} reqs, )?(?:Waiting|Pending): (\d{1,9}) reqs"
)
_TROUBLE = re.compile(
    r"error\b|exception\b|traceback|fatal|\[[ef]\d{0,8} |nccl warn|nccl info (?!\w{1,20}: opcount)|nvrm:|kernel:"
    r"|\bsig(?:term|kill|int|abrt)\b|py-?spy|cancelled at"
    r"|(?:death|closing) signal|interrupt|distributed[./](?:elastic|run)|processgroup[nh]ccl|most recent call"
    r"|^(?:srun|slurmstepd|frame #|thread \w|process \d|python v\d|terminate called|terminated|killed|aborted|\^c)"
    r'|^ *file "'
)
_ELISION = re.compile(r"[\[(<]?(?:\.{3,6}|…|snip|truncated)[\])>]?")
_MAX_SILENCE = 20 * DAY  # a longer one comes from a date that was misread
_HALF_HOUR, _MAX_ZONES = 1800, 26 * 3600
_PAUSE_IF_UNKNOWN = 300
_MAX_SILENT_START = 2 * 3600  # between a line and the start of a bar beneath it
_NEAR = 200  # lines
_REGULAR, _AT_ONCE = 4, 5  # lines
_CLEAR_LEAD = 3  # seconds
_NUMBER = re.compile(r"\d{1,12}(?:\.\d{1,9})?")
_OF_A_REQUEST = re.compile(r"(?i)request|http/")


@dataclass
class _Pace:
    """The steps of one writer."""

    step: Stamp | None = None
    pauses: list[float] = field(default_factory=list)
    work: Stamp | None = None  # its last, if that has a time


@dataclass
class _Log:
    log_file: LogFile
    work: Stamp | None = None  # the latest that its last work can have been
    is_loose: bool = False  # that is only the stamp of some later line
    is_open: bool = False  # work followed that, at a time unknown
    earliest: Stamp | None = None  # of that work, by a bar that cannot have begun sooner
    is_close: bool = False  # the bar began on the line after its anchor
    waiting: Stamp | None = None  # since when, in a log that shows no work
    state: _Kind = "nothing"  # by its last line that tells
    ends_in_a_step: bool = False
    waited: float | None = None  # by a timeout's own measure, after that step
    ends: list[Stamp] = field(default_factory=list)  # by each clock, the surest first
    last: Stamp | None = None  # of any line, if the file is the job's own
    has_steps: bool = False
    pauses: list[float] = field(default_factory=list)
    ranks: dict[int, _Pace] = field(default_factory=dict)
    dated: dict[int, Stamp] = field(default_factory=dict)  # the lines of the machine's faults
    heard: dict[int, list[Stamp]] = field(default_factory=dict)  # each rank's lines of any kind but trouble


class Clock:
    """The files are judged together: Slurm's last word is in one, and the steps may be in another."""

    def __init__(self) -> None:
        self._logs: list[_Log] = []

    def read(self, lines: list[Line], reports: dict[int, Report], log_file: LogFile, rank: int | None) -> None:
        """`reports` are by the index of the line, and `rank` is that of the whole file."""
        log, stamps = _Log(log_file), _stamps(lines, log_file)
        ended = _end_of(lines, stamps, log_file)
        kinds = _kinds(lines, reports, log_file)
        _mark_monitors(lines, stamps, reports, kinds)
        log_file.timing.went_on = _went_on(lines, stamps, kinds, max(_lines_of(log_file, _WAITS), default=0))
        _find_work(log, lines[:ended], stamps, reports, kinds)
        _find_pace(log, lines, stamps, reports, kinds, rank)
        for line, stamp, kind in zip(lines[:ended], stamps, kinds, strict=False):
            if (writer := line.rank_or(rank, line.label)) is not None and stamp and kind in ("work", "wait"):
                log.heard.setdefault(writer, []).append(stamp)
        if ended < len(lines):
            after = (stamps[at] for at in range(ended, min(ended + _NEAR, len(lines))) if at not in reports)
            firsts: dict[str, Stamp] = {}
            for stamp in filter(None, after):
                firsts.setdefault(stamp.clock, stamp)
            log.ends = list(firsts.values())
            limits = [each.seconds for each in log_file.ops if each.line == lines[ended].number and each.seconds]
            log.waited = limits[0] if limits and log.ends_in_a_step else None
        if log.work or log.waiting:
            log.last = _latest([log.work, *stamps])
        of_the_machine = _lines_of(log_file, {"network"}) | {each.line for each in log_file.faults}
        log.dated = {
            line.number: at for line, at in zip(lines, stamps, strict=True) if at and line.number in of_the_machine
        }
        self._logs.append(log)

    def settle(self) -> None:
        """Fills in each file's timing."""
        stepping = [log for log in self._logs if log.has_steps]
        of_job = max((log.pauses for log in stepping), key=len, default=[])
        last_step, last_work = (_latest(log.work for log in logs) for logs in (stepping, self._logs))
        has_open_steps, has_open_work = (any(log.is_open for log in logs) for logs in (stepping, self._logs))
        # A file that merely stops, as standard output does, says nothing beside one that tells of the end.
        is_told = any(log.ends or log.waited for log in self._logs)
        last = None if is_told else _latest(log.last for log in self._logs)
        for log in self._logs:
            _drop_old_faults(log, last_step)
            timing = log.log_file.timing
            log.ends = [last] if last and log.last else log.ends
            pauses = log.pauses or (of_job if log.ends else [])
            timing.longest_pause = round(max(pauses), 1) if pauses else None
            # Standard error can be silent for as long as the job writes to standard output.
            works_elsewhere = has_open_steps or (has_open_work and not (stepping or log.is_open or log.state == "wait"))
            if log.state != "rest" and (log.has_steps or not works_elsewhere):
                timing.silence, timing.may_be_a_zone = _silence(log, last_step, last_work, _usual(pauses))
        self._find_leads()
        if not any(log.log_file.timing.leads for log in self._logs):
            self._find_the_first_to_stop()

    def _find_leads(self) -> None:
        """Not in a log of Ray's that leaves out the lines that ranks repeat."""
        paces = {
            rank: (log, pace, pace.work)
            for log in self._logs
            if not log.log_file.is_folded
            for rank, pace in log.ranks.items()
            if len(pace.pauses) >= 2 and pace.work
        }
        last = _latest(pace.step for _, pace, _ in paces.values())
        for rank, (log, pace, work) in sorted(paces.items()):
            lead = work.until(last) if last and last.clock == work.clock else 0
            if max(2.5 * _usual(pace.pauses), 5) < lead < DAY / 2:
                log.log_file.timing.leads[str(rank)] = round(lead, 1)

    def _find_the_first_to_stop(self) -> None:
        """Within one step: most ranks wrote their last line together, and a few that wrote as much had stopped."""
        logs = (log for log in self._logs if not log.log_file.is_folded)
        heard = {rank: (log, stamps) for log in logs for rank, stamps in log.heard.items() if len(stamps) >= _REGULAR}
        last = _latest(stamps[-1] for _, stamps in heard.values())
        leads = {rank: stamps[-1].until(last) for rank, (_, stamps) in heard.items() if last}
        together = sorted(leads.values())[len(leads) // 2] if leads else 0
        for rank, lead in leads.items() if len(leads) > 2 else ():
            if max(_CLEAR_LEAD, 4 * together) < lead < DAY / 2:
                heard[rank][0].log_file.timing.leads[str(rank)] = round(lead, 1)


def _drop_old_faults(log: _Log, last_step: Stamp | None) -> None:
    """The kernel's log goes back to the boot, in a time zone of its own."""
    old = {number for number, at in log.dated.items() if last_step and at.of_year and at.until(last_step) > _MAX_ZONES}
    log.log_file.faults = [each for each in log.log_file.faults if each.line not in old]
    log.log_file.events = [each for each in log.log_file.events if each.kind != "network" or each.last not in old]


def _mark_monitors(
    lines: list[Line], stamps: list[Stamp | None], reports: dict[int, Report], kinds: list[_Kind]
) -> None:
    """After the last step, a line that comes by the clock and counts nothing up is no work."""
    alike: dict[str, list[tuple[int, Stamp]]] = {}
    for at in range(max(reports, default=len(lines)) + 1, len(lines)):
        if kinds[at] == "work" and (stamp := stamps[at]):
            alike.setdefault(shape(lines[at].text), []).append((at, stamp))
    for rows in (each for each in alike.values() if len(each) >= _REGULAR):
        gaps = [one.until(other) for (_, one), (_, other) in pairwise(rows)]
        columns = zip(*(map(float, _NUMBER.findall(lines[at].text)) for at, _ in rows), strict=False)
        if max(gaps) < 1.05 * min(gaps) and not any(
            each[0] < each[-1] and list(each) == sorted(each) for each in columns
        ):
            for at, _ in rows:
                kinds[at] = "wait"


def _went_on(lines: list[Line], stamps: list[Stamp | None], kinds: list[_Kind], waited: int) -> bool:
    """A server takes and drops requests however its engine fares."""
    later = (line for line, stamp, kind in zip(lines, stamps, kinds, strict=True) if stamp and kind in ("work", "rest"))
    return waited > 0 and any(line.number > waited and not _OF_A_REQUEST.search(line.text) for line in later)


def _stamps(lines: list[Line], log_file: LogFile) -> list[Stamp | None]:
    """The platform's, unless the job lasted longer than they do: then an older log was printed there."""
    own = list(map(stamp_of, lines))
    if not any(line.received for line in lines):
        return own
    given = list(map(received, lines))
    lasted = max([_span(own), *(each.seconds or 0 for each in log_file.ops)])
    return own if _span(given) < lasted / 2 else [one or other for one, other in zip(given, own, strict=True)]


def _span(stamps: list[Stamp | None]) -> float:
    first, last = next(filter(None, stamps), None), _latest(stamps)
    return first.until(last) if first and last else 0


def _lines_of(log_file: LogFile, kinds: set[LogEventKind]) -> set[int]:
    return {number for event in log_file.events if event.kind in kinds for number in (event.first, event.last)}


def _end_of(lines: list[Line], stamps: list[Stamp | None], log_file: LogFile) -> int:
    """The index of the line that ended the job's last run, or their number."""
    began = max(_lines_of(log_file, _STARTS), default=0)
    ends = _lines_of(log_file, _ENDS) | {each.line for each in log_file.ops if each.source == "timeout"}
    ends |= {line.number for line, stamp in zip(lines, stamps, strict=True) if stamp and stamp.clock == "slurm"}
    number = min((each for each in ends if each >= began), default=None)
    # It may be glued to a progress bar.
    row = [at for at, line in enumerate(lines) if line.number == number]
    return next((at for at in row if _TROUBLE.search(lines[at].text.lower())), row[-1] if row else len(lines))


def _kinds(lines: list[Line], reports: dict[int, Report], log_file: LogFile) -> list[_Kind]:
    """An event keeps only its first and last line. The others of a wait are known by their shape."""
    said = _lines_of(log_file, _WAITS)
    by_shape: dict[str, _Kind] = {shape(line.text): "wait" for line in lines if line.number in said}
    kinds: list[_Kind] = []
    above: dict[object, _Kind] = {}
    for at, line in enumerate(lines):
        writer = line.rank, line.label, line.writer
        if at in reports:
            kind: _Kind = "work" if reports[at].moved else "nothing"
        elif "ERROR" in line.raw or (line.text[:1].isspace() and above.get(writer) == "trouble"):
            kind = "trouble"
        elif " reqs" in line.text and (load := _ENGINE_LOAD.search(line.text)):
            kind = "rest" if load[3] == load[4] == "0" else "work" if float(load[1]) or float(load[2]) else "wait"
        elif (key := shape(line.text)) in by_shape:
            kind = by_shape[key]
        else:
            kind = by_shape[key] = _kind(line.text.lower())
        kinds.append(kind)
        if line.text:
            above[writer] = kind
    return kinds


def _kind(text: str) -> _Kind:
    if _IDLE.search(text):
        return "wait"
    if _TROUBLE.search(text):
        return "trouble"
    if text[:1] in "|+│╭╰" or _POLL.search(text):  # a table, as of nvidia-smi
        return "nothing"
    return "work" if _ELISION.fullmatch(text) or any(map(str.isalnum, text)) else "nothing"


def _find_work(
    log: _Log, lines: list[Line], stamps: list[Stamp | None], reports: dict[int, Report], kinds: list[_Kind]
) -> None:
    announced = max(_lines_of(log.log_file, {"training"}), default=-_NEAR)
    # When each bar began: at the latest, by a stamp that follows a drawing of it; at the earliest, by one before it.
    latest: dict[object, Stamp] = {}
    earliest: dict[object, tuple[Stamp, bool]] = {}
    drawn: dict[object, int] = {}
    before: Stamp | None = None
    is_next, stamped = False, 0
    for at, line in enumerate(lines):
        stamp, report = stamps[at], reports.get(at)
        if report and report.bar is not None:
            if before and report.bar not in earliest:
                earliest[report.bar] = before.plus(-report.seconds), is_next and report.seconds <= 1
                if report.seconds <= 1 and 0 < line.number - announced < _NEAR:
                    latest[report.bar] = before
            drawn[report.bar] = report.seconds
        elif _ELISION.fullmatch(line.text):
            latest.clear()
        if stamp:
            for bar, seconds in drawn.items():
                began = stamp.plus(-seconds)
                if bar not in latest or latest[bar].clock != began.clock or began.until(latest[bar]) > 0:
                    latest[bar] = began
            drawn.clear()
            if log.is_open:
                log.work, log.is_open, log.is_loose = _latest([log.work, stamp]), False, True
        if kinds[at] in ("work", "wait", "rest"):
            log.state = kinds[at]
        if kinds[at] == "wait" and not log.work:
            log.waiting = log.waiting or stamp
        if kinds[at] == "rest":
            log.work, log.waiting, log.is_open = None, None, False
        if kinds[at] == "work":
            follows_a_bar = report and report.bar is None and at - 1 in reports and reports[at - 1].bar is not None
            log.ends_in_a_step = bool(report and report.is_step)
            # A platform stamps a bar only when its line ends, which may be with the timeout.
            if time := latest[report.bar].plus(report.seconds) if report and report.bar in latest else stamp:
                log.work, log.is_open, log.is_loose = _latest([log.work, time]), False, False
            elif not follows_a_bar:
                log.is_open, log.earliest, log.is_close = True, None, False
                if report and report.bar in earliest:
                    began, log.is_close = earliest[report.bar]
                    log.earliest = began.plus(report.seconds)
            is_next = False
        if stamp:
            before, is_next, stamped = stamp, True, line.number
    # What a trainer prints as it ends follows its last stamp at once.
    ended = min(_lines_of(log.log_file, {"finished"}), default=0)
    if log.work and 0 <= ended - stamped <= _AT_ONCE and log.state == "work" and not log.earliest:
        log.is_open = False


def _find_pace(
    log: _Log,
    lines: list[Line],
    stamps: list[Stamp | None],
    reports: dict[int, Report],
    kinds: list[_Kind],
    of_file: int | None,
) -> None:
    breaks = _lines_of(log.log_file, _ENDS | {"launched"})
    job, drawn = _Pace(), dict[object, int]()
    for at, line in enumerate(lines):
        stamp, report = stamps[at], reports.get(at)
        rank = line.rank_or(of_file, line.label)
        if report and report.is_step:
            log.has_steps = True
            if report.bar is not None:
                job.pauses += [report.seconds - drawn[report.bar]] if report.bar in drawn else []
                drawn[report.bar] = report.seconds
                continue
            for pace in [job] if rank is None else [job, log.ranks.setdefault(rank, _Pace())]:
                if stamp and pace.step and stamp.clock == pace.step.clock and (pause := pace.step.until(stamp)) >= 0:
                    pace.pauses.append(pause)
                pace.step, pace.work = stamp or pace.step, stamp
        elif _ELISION.fullmatch(line.text) or line.number in breaks:
            job.step = None
            drawn.clear()
            if line.number not in breaks:
                log.ranks.clear()
        elif rank in log.ranks and kinds[at] == "work":
            log.ranks[rank].work = stamp
    log.pauses = job.pauses


def _silence(log: _Log, last_step: Stamp | None, last_work: Stamp | None, pause: float) -> tuple[float | None, bool]:
    """And whether it may be a difference of time zones. The stamps are the latest in any file."""
    own = log.earliest if log.is_open else log.work or (None if last_step else log.waiting)
    work = _latest([own, last_step])
    if not work or not log.ends or (log.is_open and not own):
        return log.waited, False
    end = next((each for each in log.ends if each.clock == work.clock), log.ends[0])
    if last_work and -SKEW < last_work.until(end) < work.until(end):
        work = last_work
    seconds = work.until(end)
    # Work without a time is bounded on one side only. That can prove a short silence or a long one, not both.
    if seconds > SKEW + pause:
        is_in_doubt = log.is_open and not (log.is_close and seconds > _MAX_SILENT_START)
    else:
        is_in_doubt = log.is_loose and not log.is_open and work is own
    if is_in_doubt or not -SKEW < seconds < _MAX_SILENCE:
        return log.waited, False
    may_be_a_zone = _HALF_HOUR / 2 < seconds < _MAX_ZONES and (seconds + 10) % _HALF_HOUR < 1.25 * pause + 20
    return round(max(seconds, 0.0), 1), may_be_a_zone and work.clock != end.clock


def _latest(stamps: Iterable[Stamp | None]) -> Stamp | None:
    found = None
    for stamp in stamps:
        if stamp and (not found or found.until(stamp) >= 0):
            found = stamp
    return found


def _usual(pauses: list[float]) -> float:
    """At 19 of 20 moments, the job was in a pause no longer than this."""
    ordered, most = sorted(pauses), 0.95 * sum(pauses)
    sums = zip(ordered, accumulate(ordered), strict=True)
    return next((pause for pause, so_far in sums if so_far >= most), _PAUSE_IF_UNKNOWN)
