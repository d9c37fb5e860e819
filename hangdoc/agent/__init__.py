"""Lets hangdoc read this process where ptrace is denied. It runs in the job's Python, from 3.9 on.

It uses the standard library alone and imports its own modules relatively, so the folder works under any name.
It lends its memory and dumps no stack: faulthandler takes no lock and can crash a running job, and a `repr` runs code.
"""

import sys

# On `sys`, since the job may have two copies of this package: hangdoc's own, and one that `run` has loaded.
_MARK = "_hangdoc_agent"


def install() -> None:
    """Starts the agent in this process. It prints nothing, raises nothing, and does nothing the second time."""
    _start(is_chosen=True, listens=True)


def _start(is_chosen: bool, listens: bool = False) -> None:
    """`is_chosen`: by the job itself, and not just brought in by `hangdoc run`."""
    try:
        if not hasattr(sys, _MARK) and sys.platform == "linux":
            from .process import Agent

            setattr(sys, _MARK, Agent())
        if is_chosen:
            getattr(sys, _MARK).open_to_its_user()
        if listens:
            getattr(sys, _MARK).listen()
    except Exception:  # the job comes first, and `hangdoc run` says when a rank has no agent
        pass
