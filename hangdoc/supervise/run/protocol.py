"""What `run` was asked to do, and what its supervisor and observer say to each other."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hangdoc.diagnose.model.result import Ending
from hangdoc.supervise.ending.policy import Policy

# Time enough for a last checkpoint. A job that runs on for longer has taken a signal in its stride.
CANCELLED_SECONDS = 300.0
# For so long, a reader that has stopped reading may come back for the report on a job that was ended.
READER_SECONDS = 30.0


@dataclass
class Settings(Policy):
    command: list[str]
    timeout: float | None
    with_agent: bool
    share: Path | None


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
class Ended:
    """To the observer: the hung job has been ended, and the command may go on."""


Request = Started | Report | Ended | Close
# From the observer: "written" after a report's files, "reported" after its hook. Before a report on a job that is to
# be ended, since that may block, it sends a `Scope`.
Word = Literal["written", "reported"]
