"""Starts a job, and holds it in steady training."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.stragglers.generate import Truth, write
from benchmarks.stragglers.plan import Plan
from tests import testbed
from tests.support.jobs import Running, started
from tests.support.warm import forked


@contextmanager
def training(plan: Plan, folder: Path) -> Iterator[tuple[Running, Truth]]:
    """Each job needs its own folder. hangdoc needs `testbed.prefix(folder)` to see the cards."""
    folder = folder.absolute()
    truth = write(plan, folder)
    env = testbed.environment(folder) if plan.timing == "nccl" else {}
    imports = "deepspeed" if plan.framework.startswith("zero") else "torch"
    with ExitStack() as stack:
        job = stack.enter_context(forked([truth.script], plan.world, folder, imports, env))
        job.wait_for(f" step {int(0.5 / plan.step)} done", plan.world, 120)
        for _ in range(2 if plan.busy else 0):
            stack.enter_context(started([sys.executable, "-c", "while True: pass"], folder))
        yield job, truth


def pace(log: str, rank: int) -> float | None:
    """The mean seconds of a step, by the job's own log."""
    ends = [float(each) for each in re.findall(rf"rank {rank} step \d+ done at (\d+\.\d{{3}})", log)]
    ends = ends[len(ends) // 5 :]
    return round((ends[-1] - ends[0]) / (len(ends) - 1), 4) if len(ends) > 1 else None
