"""The collectives' timeout: the one in force, and a longer one for ranks that wait for one that works."""

from __future__ import annotations

import math

from hangdoc.diagnose import meaning
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.packaged.settings import tool_of, trainer_fixes, trainer_options, value_of
from hangdoc.diagnose.result import Fix
from hangdoc.diagnose.state import RankState

_IN_PLAIN_TORCH = "torch.distributed.init_process_group(..., timeout=datetime.timedelta(hours=2))"
_SECONDS = 7200
_IN_SWIFT = 18_000_000  # its default


def _of(rank: RankState) -> float:
    """Each group has its own. A wait that no group's status shows, as gloo's recv, gets the longest."""
    known = [(group.timeout_seconds, group) for group in rank.rank.process_groups if group.timeout_seconds]
    longest = max((seconds for seconds, _ in known if rank.state == "collective"), default=math.inf)
    return min((seconds for seconds, group in known if group.has_an_open_call), default=longest)


def in_force(case: Case) -> float:
    """Infinite where none is, or none is known."""
    return min((_of(rank) for rank in case.ranks if case.is_settled(rank)), default=math.inf)


def seconds_left(case: Case) -> float:
    """At most: a wait begins before hangdoc sees it."""
    return min((_of(rank) - rank.still_seconds for rank in case.ranks if case.is_settled(rank)), default=math.inf)


def longer_timeout(case: Case, waiter: RankState) -> Fix:
    if trainer_options(case):
        return _by_a_key(case)
    packages = {meaning.package(frame) for rank in (waiter, *case.awaited[:1]) for frame in rank.frames}
    if waiter.roles & {Role.TRAINER_LOOP, Role.TRAINER_STEP}:
        line = "TrainingArguments(..., ddp_timeout=7200)"
    elif packages & {"lightning", "pytorch_lightning"}:
        line = "Trainer(..., strategy=DDPStrategy(timeout=datetime.timedelta(hours=2)))  # or your own strategy"
    elif "accelerate" in packages:
        line = "Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(hours=2))])"
    else:
        line = _IN_PLAIN_TORCH
    return longer_timeout_by(line)


def _by_a_key(case: Case) -> Fix:
    seconds = value_of(trainer_options(case), "ddp_timeout") or (_IN_SWIFT if tool_of(case) == "swift" else 0)
    if seconds < _SECONDS:
        return trainer_fixes(case, longer_timeout_by(), {"ddp_timeout": _SECONDS})[0]
    title = f"If it has to take this long, let it: by ddp_timeout the others wait for {seconds // 3600:,} hours."
    return Fix(title, "", "They idle meanwhile, and a real hang takes as long to time out.")


def longer_timeout_by(line: str = _IN_PLAIN_TORCH) -> Fix:
    title = "If it has to take this long, make the collectives' timeout longer than it."
    return Fix(title, "", "A real hang takes as long to time out.", example=[line])
