"""What `run` was asked to do, and what its supervisor and observer say to each other."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hangdoc.diagnose.result import Ending
from hangdoc.supervise.hook import Hook
from hangdoc.supervise.output import Output


@dataclass
class Settings:
    command: list[str]
    stall: float | None
    timeout: float | None
    kills: bool
    hook: Hook | None
    output: Output
    with_agent: bool = True
    share: Path | None = None


@dataclass(frozen=True)
class Started:
    """To the observer."""

    pid: int


@dataclass(frozen=True)
class Report:
    """To the observer: the job is about to go, so report on it now."""

    ending: Ending
    asked_at: float
    by_keyboard: bool = False


@dataclass(frozen=True)
class Close:
    """To the observer: the job has gone, so write the files for the last time and end."""

    ending: Ending


@dataclass(frozen=True)
class Spare:
    """From the observer: the job's companions, with their start times."""

    processes: dict[int, int]


# From the observer. "hung" comes before a report that may block, "written" after its files, "reported" after its hook.
Word = Literal["hung", "written", "reported"]
