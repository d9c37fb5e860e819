"""Scores a reading. hangdoc must state each answer; a peer gets the point where a reader could find it."""

import re
from dataclasses import dataclass

from benchmarks.peers.tools import Reading
from tests.support.scenarios.scenario import Scenario

# The cause is the call itself, so to show the line, or the guilty rank's stack, is to show the cause.
_SEEN_ON_A_STACK = {
    "blocking-io",
    "busy-rank",
    "compile-stall",
    "dataloader-stall",
    "debugger-prompt",
    "p2p-deadlock",
    "rank-conditional-collective",
    "rank-died",
    "rank-stopped",
    "stale-lock",
    "teardown-hang",
    "thread-deadlock",
}
_SHOW_EVERY_STACK = {"py-spy", "probing"}
_CALLS_THAT_DIFFER = {"collective-mismatch", "rank-conditional-collective"}
# Frames that are there only because of how the benchmark starts a job.
_OUR_FRAMES = re.compile(r"runpy|warm_server|multiprocessing/|prepared\.py|hangdoc/agent/")


@dataclass
class Score:
    rank: bool
    cause: bool
    line: bool | None  # None where no line is to blame


def score(tool: str, scenario: Scenario, reading: Reading) -> Score:
    if tool == "hangdoc":
        found = reading.finding or {}
        place = found.get("location") or {"file": "", "line": 0}
        line = (
            place["file"].endswith(f"/{scenario.script}") and place["line"] == scenario.line
            if scenario.marker
            else None
        )
        return Score(found.get("suspect_ranks") == scenario.suspects, found.get("id") == scenario.finding, line)
    others = [rank for rank in range(scenario.ranks) if rank not in scenario.suspects]
    sets_them_apart = any(sorted(side) in (scenario.suspects, others) for side in reading.sides if side)
    line = None
    if scenario.marker:
        # A stack shows the call beneath a guilty `if`, and the line after a `breakpoint()`.
        near = f"({scenario.line}|{scenario.line + 1})"
        line = bool(re.search(rf"\b{re.escape(scenario.script)}\W+(line )?{near}\b", reading.text))
    calls_differ = bool(re.search(r"Detected mismatch|COLLECTIVE_TYPE_MISMATCH", reading.text))
    shown = bool(line) or (tool in _SHOW_EVERY_STACK and sets_them_apart)
    cause = (scenario.finding in _SEEN_ON_A_STACK and shown) or (
        scenario.finding in _CALLS_THAT_DIFFER and calls_differ
    )
    return Score(sets_them_apart, cause, line)


def lines_to_read(text: str) -> int:
    return sum(bool(line.strip()) and not _OUR_FRAMES.search(line) for line in text.splitlines())
