"""Progress bars, and the lines that a training loop logs at each step."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from hangdoc.evidence.files import FIRST_CALLS, Bar, LogEvent, LogFile
from hangdoc.readers.cleanup import Line

_AMOUNT = r"(\d{1,12}(?:\.\d{1,3})?[kmg]?)"
# tqdm's, and Rich's as Lightning draws it.
_BAR = re.compile(
    rf"(?<![\d.]){_AMOUNT}(?:/{_AMOUNT}|it| examples) (?:\[|(?=[\d:]{{7,10}} •))(?:(\d{{1,4}}):)?(\d\d):(\d\d)"
)
_UNITS = {"k": 1e3, "m": 1e6, "g": 1e9}
_NUMBER = r"-?(?:\d{1,9}\.\d|\de-\d|nan)"
# With a weight's name, it is a setting.
_LOSS = re.compile(rf"loss(?<!aux_loss)(?<!z_loss)['\"]?(?: ?[:=] {{0,4}}| {{1,4}})['\"]?(?:tensor\()?{_NUMBER}")
# One line in these forms is a step: Megatron's and NeMo's, mmengine's, fairseq's, OLMo's and Composer's, verl's.
_STEP_OF_MANY = re.compile(
    r"(?:iteration|iter|step|batch)[ :=]{1,10}(\d{1,9}) ?/ {0,10}\d"
    r"|(?:\(train\)|epoch:? ?\[\d{1,6}\]) {0,4}(?:\[\d{1,6}\])?\[ {0,10}(\d{1,9})/"
    r"|epoch \d{3}: {1,10}(\d{1,9}) / \d|^step:(\d{1,9}) - "
)
_STEP = re.compile(r"(?:step|iter|iteration|batch|epoch(?!.{0,200}(?:step|iter|batch)))['\"]?[ :=\[]{1,10}(\d{1,9})\b")
_OF_A_TOTAL = re.compile(r"(?:iteration|iter|step)[ :=]{1,10}(\d{1,9}) ?/ {0,10}(\d{1,9})")
_DATA = re.compile(
    r"\bmap\b|filter|tokeniz|prepar|process|download|load|generating|extract|convert|cach|resolving|scan|fetch|pack"
    r"|captur|compil|warm(?:ing)?[ -]?up|autotun|building|index|initializ|quantiz|parsing|reading"
)
_EVALUATION = re.compile(r"eval|valid|test|predict|sanity|sampl")


@dataclass(slots=True)
class Report:
    """What a line says of progress."""

    moved: bool  # its writer has got further
    is_step: bool
    bar: int | None = None  # the same for all drawings of one
    seconds: int = 0  # since that began


def read(lines: list[Line], log_file: LogFile) -> dict[int, Report]:
    """Adds to a file that has its ops and events. Gives the reports by the index of their line."""
    timeouts = [each for each in log_file.ops if each.source == "timeout"]
    first, last = (timeouts[0].line, timeouts[-1].line) if timeouts else (1 << 62, 1 << 62)
    began = min((event.first for event in log_file.events if event.kind == "training"), default=0)
    early = [each for each in timeouts if 0 < (each.sequence or 0) <= FIRST_CALLS and not each.group]
    has_not_begun = 0 < len(early) == len(timeouts)
    reports: dict[int, Report] = {}
    steps: list[int] = []
    bars: dict[object, tuple[int, int, int]] = {}  # the index of the first drawing, and the last count and time
    said: dict[object, object] = {}  # by each writer
    of_job: object = None
    for at, line in enumerate(lines):
        text, writer = line.text.lower(), (line.rank, line.label, line.writer)
        state: object
        if (" [" in text or " •" in text) and (found := _BAR.search(text)):
            done, total, hours, minutes, seconds = map(_amount, found.groups("0"))
            seconds += hours * 3600 + minutes * 60
            task = "data" if "examples/s" in text or "b/s" in text else _task(text[: found.start()])
            is_bare = text.partition("%")[0].strip().isdecimal() and "loss" not in text
            if task == "other" and is_bare and (line.number < began or (has_not_begun and not steps)):
                task = "data"
            if line.number <= first:
                log_file.bar = Bar(line.number, done, total, seconds, task)
            bar, before, earlier = bars.get((writer, total), (at, -1, 0))
            if done < before or seconds < earlier or (before == total and seconds > earlier):
                bar = at  # the next epoch's, though a log may hold only its last drawing
            bars[writer, total], state = (bar, done, seconds), (done, total)
            reports[at] = Report(
                done != before or bar == at, done != before and done > 0 and task != "data", bar, seconds
            )
        elif "loss" in text and _LOSS.search(text):
            is_new, said[writer, "loss"], state = text != said.get((writer, "loss")), text, text
            reports[at] = Report(is_new, is_new)
        elif not line.known and (found := _STEP_OF_MANY.search(text, 0, 200) or _STEP.search(text, 0, 200)):
            # Without a total, one such line may be a setting. A loop counts up.
            state, counted = int(found[found.lastindex or 0]), said.get(writer)
            is_sure = found.re is _STEP_OF_MANY and not _DATA.search(text, 0, found.start())
            if not is_sure and len(text) >= 200:
                continue
            said[writer] = state
            if state != counted if is_sure else isinstance(counted, int) and state > counted:
                reports[at] = Report(True, True)
        else:
            continue
        line.known = True
        if at in reports and (found := _OF_A_TOTAL.search(text, 0, 200)):
            log_file.steps_left = int(found[2]) - int(found[1])
        if at in reports and reports[at].is_step and state != of_job:
            steps.append(line.number)
            of_job = state
    if steps:
        log_file.events.append(LogEvent("step", steps[0], steps[-1], len(steps)))
        log_file.steps_after_timeouts = sum(number > last for number in steps)
        log_file.steps_before_timeouts = [number for number in steps if number <= first][-20:]
    return reports


def _amount(text: str) -> int:
    return int(float(text.rstrip("kmg")) * _UNITS.get(text[-1], 1))


def _task(text: str) -> Literal["data", "evaluation", "other"]:
    text = text.replace("dataloader", "")
    return "data" if _DATA.search(text) else "evaluation" if _EVALUATION.search(text) else "other"
