"""What is said of a stalled engine from either side."""

from __future__ import annotations

import math

from hangdoc.diagnose.facts import timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.fixes.local.sleeps import end_the_wait
from hangdoc.diagnose.frameworks import caller, engines, own_frame
from hangdoc.diagnose.model.engines import Duty
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix
from hangdoc.evidence.snapshot import Frame

ID = "engine-stall"
NEEDS_EVERY_WORKER = "Each step or update of an engine needs every worker."
WITHOUT_GRAPHS = Fix(
    "As a test, run without CUDA graphs.",
    "For vLLM that is --enforce-eager, and for SGLang --disable-cuda-graph.",
    "Slower generation, for that run.",
)
SAME_CALLS = Fix(
    "Have every worker make the same calls.",
    "Look for a branch on the rank, and in the engine's log for an error of the idle worker.",
    "None.",
)


def shown_frame(frames: list[Frame]) -> Frame | None:
    """An engine often has no line of the user's."""
    return own_frame(frames) or caller(frames)


def locate(finding: Finding, case: Case, ranks: list[RankState]) -> None:
    draft.locate(finding, case, (shown_frame(rank.frames) for rank in ranks))


def task(frames: list[Frame]) -> str:
    return (
        "a step" if Duty.STEP in engines.duties(frames) else "an update" if engines.moves_weights(frames) else "a call"
    )


def limit(case: Case, frames: list[Frame]) -> list[str]:
    seconds = timeouts.of_the_engine(case)
    if Duty.STEP in engines.duties(frames):
        return [f"The engine gives up on a step after {seconds:g} s."] * (seconds < math.inf)
    return ["The engine's own limit is only for steps, so it does not end this wait."]


def for_a_line(case: Case, frames: list[Frame], sleeps: bool, polls: bool) -> Fix:
    if frames and (sleeps or polls):
        return end_the_wait(case.code, frames[0], polls)
    detail = "`py-spy dump --native --pid PID` shows the native call beneath it."
    return Fix("Find out why it does not get past this line.", detail, "A restart.")
