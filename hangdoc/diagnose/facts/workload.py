"""What kind of job the files are of."""

from __future__ import annotations

import re

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.frameworks import pasted
from hangdoc.evidence.snapshot import Frame

NAMES = {"zero3": "ZeRO-3", "zero2": "ZeRO-1 or 2", "fsdp": "FSDP", "ddp": "DDP"}


@once_per_case
def _frames(case: Case) -> set[Frame]:
    of_calls = (op.frames for rank in case.ranks for op in rank.record.ops)
    return set[Frame]().union(*case.snapshot.stacks.values(), *of_calls, case.logs.read.profile)


@once_per_case
def parallelism(case: Case) -> str | None:
    """Frames show what ran. A setting may be of another run, so it counts only where they show nothing."""
    for pattern, name in pasted.PARALLELISM:
        if any(pattern.match(frame.short_file) for frame in _frames(case)):
            return name
    settings = case.logs.settings
    stages = set(settings.zero_stages)
    if case.logs.events("trace-left", "order-differs") or stages == {3}:
        return "zero3"
    return "fsdp" if settings.fsdp else "zero2" if stages and stages <= {1, 2} else None


def model_shows(case: Case, pattern: re.Pattern[str]) -> bool:
    own = filter(frameworks.is_user_code, _frames(case))
    return any(pattern.search(f"{frame.file.rpartition('/')[2]} {frame.function}") for frame in own)


def is_distributed(case: Case) -> bool:
    logs = case.logs
    several = max(case.snapshot.world_size or 0, logs.settings.processes or 0, logs.settings.hosts or 0) > 1
    return several or len(case.ranks) > 1 or bool(logs.events("launched", "nccl-init", "joining", "joined"))


def stops_in_start_up(case: Case) -> bool:
    """The log of a job of several ranks, before its first step."""
    logs = case.logs
    began = logs.events("launched", "joining", "joined", "starting", "nccl-init", "training", "built") or logs.last_bars
    return bool(began) and not logs.events("step", "finished", "exiting", "requests") and is_distributed(case)
