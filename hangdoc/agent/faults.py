"""The agent keeps its own errors from the job. One that the job's signal handler raises meanwhile is the job's."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

FRAMEWORKS = ("torch", "deepspeed")


def is_the_jobs(error: BaseException) -> bool:
    standard = os.path.dirname(os.__file__) + os.sep
    # A handler may be a framework's: a DataLoader's raises when a worker dies.
    handlers = [getattr(_signal.getsignal(number), "__code__", None) for number in range(1, _signal.NSIG)]
    step = error.__traceback__
    while step:
        if any(step.tb_frame.f_code is handler for handler in handlers):
            return True
        file, package = step.tb_frame.f_code.co_filename, str(step.tb_frame.f_globals.get("__name__"))
        is_standard = file.startswith(("<frozen ", standard)) and "-packages" not in file
        if (
            not is_standard
            and not package.startswith(f"{__package__}.")
            and package.partition(".")[0] not in FRAMEWORKS
        ):
            return True
        step = step.tb_next
    return False
