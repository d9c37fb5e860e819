"""The time at which a line was written, in the forms that loggers and platforms give it."""

from __future__ import annotations

import re
from datetime import date
from functools import lru_cache
from time import gmtime
from typing import Literal, NamedTuple

from hangdoc.readers.cleanup import Line

DAY = 86_400
SKEW = 120  # between hosts' clocks, and between the writing of a line and its arrival
_YEAR = 365 * DAY
_OUT_OF_ORDER = 600  # a time of day this little before another is not of the next day
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_STAMP = re.compile(
    rf"""(?<![\w:.])(?:
      (?: (?P<iso>[IWEF]?(?P<year>20\d\d)[-/.]?(?P<month>\d\d)[-/.]?(?P<day>\d\d))
        | (?:[IWEF]|(?=\d\d[-/]))(?P<month2>\d\d?)[-/]?(?P<day2>\d\d)(?:/(?P<year2>(?:20)?\d\d))?
        | (?:[A-Z][a-z][a-z][ ])?(?P<name>{"|".join(_MONTHS)})[ ]{{1,2}}(?P<day3>\d\d?)
      )[T ,:_-] )?
      (?P<hour>[01]\d|2[0-3]):(?P<minute>[0-5]\d):(?P<second>[0-5]\d(?:[.,]\d{{1,9}})?)(?!\d)
      (?:[ ](?P<half>[AP])M\b | (?P<utc>Z|[ ]UTC) | [ ]?(?P<offset>[+-](?:0\d|1[0-4]):?[034][05])\b)?
    | (?<![\w:.])(?P<epoch>1[5-9]\d{{8}}(?:\.\d{{1,9}})?)(?=[\]\s])""",
    re.VERBOSE,
)
# What a logger puts before its time. After anything else, a time is part of the message: an ETA, a file's name.
_LEAD = re.compile(
    r"(?:[\s|:>/.\d-]|\[[^\[\]]{0,80}\]|\([^()]{0,80}\)|INFO|DEBUG|WARNING|WARN|ERROR|CRITICAL|datetime:)*"
    r"(?:[\[(<](?:NeMo [A-Z] |[A-Z]{1,8}[ |])?)?"
)
_OF_SLURM = re.compile(r"(?:CANCELLED|FAILED) AT (?=20)")
_CUE = re.compile(r":\d\d:\d\d|1[5-9]\d{8}")  # far quicker to look for
_MAX_LEAD, _MAX_DATE = 120, 16


class Stamp(NamedTuple):
    """In seconds, from as far back as it tells."""

    clock: Literal["job", "utc", "host", "slurm"]  # all but UTC are in a time zone that is not told
    of_day: float
    of_year: float | None = None  # as if no year had a leap day, which can only shorten a span
    of_era: float | None = None

    def until(self, later: Stamp) -> float:
        """The shortest span that fits both. It is negative if `later` is the earlier."""
        if self.of_era is not None and later.of_era is not None:
            return later.of_era - self.of_era
        if self.of_year is not None and later.of_year is not None:
            return (later.of_year - self.of_year + _YEAR / 2) % _YEAR - _YEAR / 2
        return (later.of_day - self.of_day + _OUT_OF_ORDER) % DAY - _OUT_OF_ORDER

    def plus(self, seconds: float) -> Stamp:
        of_year, of_era = (None if each is None else each + seconds for each in (self.of_year, self.of_era))
        return Stamp(self.clock, self.of_day + seconds, of_year, of_era)


def stamp_of(line: Line) -> Stamp | None:
    """The first on the line, since a platform's clock is the same for all writers."""
    raw = line.raw
    start = len(raw.rstrip()) - len(line.text)
    cue = _CUE.search(raw, 0, start + _MAX_LEAD)
    found = cue and _STAMP.search(raw, max(0, cue.start() - _MAX_DATE), start + _MAX_LEAD)
    if found and (found.start() <= start or _LEAD.fullmatch(raw, start, found.start())):
        return _parsed(found)
    if (
        (said := " AT " in raw and _OF_SLURM.search(raw))
        and (found := _STAMP.match(raw, said.end()))
        and (stamp := _parsed(found))
    ):
        return stamp._replace(clock="slurm")
    return None


def received(line: Line) -> Stamp | None:
    found = _STAMP.match(line.received + " ")
    return _parsed(found) if found else None


def _parsed(found: re.Match[str]) -> Stamp | None:
    if found["epoch"]:
        return _on("utc", *gmtime(since := float(found["epoch"]))[:3], since % DAY)
    hour = int(found["hour"]) % 12 + 12 * (found["half"] == "P") if found["half"] else int(found["hour"])
    seconds = hour * 3600 + int(found["minute"]) * 60 + float(found["second"].replace(",", "."))
    if offset := found["offset"]:
        seconds -= int(offset[0] + "1") * (int(offset[1:3]) * 3600 + int(offset[-2:]) * 60)
    clock: Literal["job", "utc"] = "utc" if offset or found["utc"] else "job"
    if found["iso"]:
        return _on(clock, int(found["year"]), int(found["month"]), int(found["day"]), seconds)
    if found["name"]:
        month = _MONTHS.index(found["name"]) + 1
        return _on("utc" if clock == "utc" else "host", None, month, int(found["day3"]), seconds)
    if found["month2"]:
        month, of_month = int(found["month2"]), int(found["day2"])
        year = 2000 + int(found["year2"][-2:]) if found["year2"] else None
        return _on(clock, year, *((month, of_month) if month <= 12 else (of_month, month)), seconds)
    return Stamp(clock, seconds)


def _on(clock: Literal["job", "utc", "host"], year: int | None, month: int, day: int, seconds: float) -> Stamp | None:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    of_era = None if year is None else (_first_of(year, month) + day) * DAY + seconds
    return Stamp(clock, seconds, (_first_of(1, month) + day) * DAY + seconds, of_era)


@lru_cache(maxsize=64)
def _first_of(year: int, month: int) -> int:
    return date(year, month, 1).toordinal()
