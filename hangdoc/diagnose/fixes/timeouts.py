"""A longer timeout, for ranks that wait for one that works."""

from __future__ import annotations

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes.config.settings import tool_of, trainer_fixes, trainer_options, value_of
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Fix
from hangdoc.diagnose.model.roles import Role

_IN_PLAIN_TORCH = "torch.distributed.init_process_group(..., timeout=datetime.timedelta(hours=2))"
_SECONDS = 7200
_IN_SWIFT = 18_000_000  # its default


def longer_timeout(case: Case, waiter: RankState) -> Fix:
    if trainer_options(case):
        return _by_a_key(case)
    packages = {frameworks.package(frame) for rank in (waiter, *case.awaited[:1]) for frame in rank.frames}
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
