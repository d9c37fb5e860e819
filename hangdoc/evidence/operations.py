"""One name for each collective, however NCCL, the watchdog or the Flight Recorder spells it."""

from __future__ import annotations

# Longer ones first, since the shorter are part of them.
_KNOWN = (
    *("reduce_scatter", "all_reduce", "all_gather", "all_to_all"),
    *("broadcast", "reduce", "gather", "scatter", "send", "recv"),
)


def operation(spelling: str) -> str | None:
    """None for any other word, which may be the job's own text."""
    letters = spelling.lower().replace("_", "")
    if "barrier" in letters:  # NCCL's is "all_reduce_barrier"
        return "barrier"
    return next((name for name in _KNOWN if name.replace("_", "") in letters), None)
