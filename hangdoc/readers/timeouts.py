"""The lines in which a backend gives a collective up. ROCm has NCCL's watchdog, and Ascend's HCCL a copy of it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from hangdoc.evidence.operations import operation
from hangdoc.evidence.outside import Timeout
from hangdoc.readers.cleanup import phrase, squeezed

_MAX_LINE = 2000
_RANK = re.compile(r"\[rank(\d{1,7})\]:")
_PREFIX = re.compile(r"(\[(rank|default)\d+\]: ?)*")
_WATCHDOG = phrase(
    r"work[nh]ccl\( (?:seqnum=(\d{1,18}),)? optype=(\w{1,40}), (?:numelin=(\d{1,18}), numelout=(\d{1,18}),)?"
    r"[^()]{0,200}? timeout\(ms\)=(\d{1,12})\)"
)
_GIVEN_UP = phrase(r"(?:\[rank (\d{1,7})\])? (?:(?:watchdog)? caught collective operation timeout:|work)$")
_MS = r"(?P<ms>\d{1,12})"
# These name no call: a watchdog's line that was cut short or edited, nccl2's, XCCL's and gloo's.
_BARE: tuple[tuple[Literal["nccl", "gloo"], re.Pattern[str]], ...] = (
    ("nccl", phrase(r"caught collective operation timeout:?")),
    ("nccl", phrase(rf"nccl2.{{0,80}}?(?<!\]) operation timed out after {_MS} ms")),
    (
        "nccl",
        phrase(
            rf"\[tc\] (?:\[rank=(?P<member>\d{{1,7}})\])? (?:\[name=[^]]{{0,80}}\])? operation timed out after {_MS} ms"
        ),
    ),
    ("nccl", phrase(rf"work timed out after {_MS} milliseconds")),
    ("gloo", phrase(rf"timed out waiting {_MS} ms for (?:recv|send) operation")),
)
# What a failing rank goes on to print. Anything else, a progress bar too, shows that the job outlived the timeout.
_AFTERMATH = re.compile(
    r"\s(?!.*%\|)|$|\[[EF]\d* |frame #|Exception raised from |terminate called |Traceback \("
    r"|During handling |The above exc|[\w.]+(Error|Exception)\b|#\d+ \w+ from "
)


def timeouts_in(text: str) -> Iterator[tuple[int, Timeout]]:
    """In squeezed text, with the offset of each. "[Rank R]" in a message counts within a group, so names no rank."""
    whole = set()
    for found in _WATCHDOG.finditer(text):
        whole.add(found.start())
        lead = _GIVEN_UP.search(text, max(0, found.start() - 60), found.start())
        if (lead and not lead[0].endswith("work")) or text.startswith(("ranfor", "timedout"), found.end()):
            sequence, elements = int(found[1]) if found[1] else None, found[3] and (int(found[3]), int(found[4]))
            member = int(lead[1]) if lead and lead[1] else None
            timeout = Timeout(
                "nccl", int(found[5]) / 1000, None, operation(found[2]), sequence, elements or None, member
            )
            yield (lead or found).start(), timeout
    for backend, pattern in _BARE:
        for found in (each for each in pattern.finditer(text) if each.end() not in whole):
            said = {name: int(number) for name, number in found.groupdict().items() if number}
            yield found.start(), Timeout(backend, said.get("ms", 0) / 1000, group_rank=said.get("member"))


def _timeout_in(line: str) -> Timeout | None:
    line = line[:_MAX_LINE]
    rank = int(found[1]) if (found := _RANK.search(line)) else None
    return next((replace(each, rank=rank) for _, each in timeouts_in(squeezed(line)) if each.seconds), None)


def final_timeouts(log: str) -> list[Timeout]:
    """Those after which the log has nothing but errors, in order."""
    found = []
    for line in reversed(log.splitlines()):
        if timeout := _timeout_in(line):
            found.append(timeout)
        elif not _AFTERMATH.match(_PREFIX.sub("", line[:_MAX_LINE], count=1)):
            break
    return list(dict.fromkeys(reversed(found)))
