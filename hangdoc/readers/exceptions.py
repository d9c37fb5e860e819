"""What a traceback ended in: an error of the process's own, a wait that was given up, or nothing that matters."""

from __future__ import annotations

import re

from hangdoc.evidence.snapshot import Frame
from hangdoc.readers import messages
from hangdoc.readers.traces import MAX_FRAMES, Trace

_INTERRUPTS = ("KeyboardInterrupt", "SignalException", "SystemExit", "CancelledError")
_OF_WAITING = re.compile(r"Dist\w+Error|Rendezvous\w+|Empty|GetTimeoutError")
# These only hold or announce the exceptions that are printed next.
_WRAPPERS = ("ExceptionGroup", "BaseExceptionGroup", "RemoteTraceback", "_RemoteTraceback")


def is_interrupt(trace: Trace) -> bool:
    return trace.error in _INTERRUPTS


def is_own(trace: Trace) -> bool:
    if trace.error is None or is_interrupt(trace):
        return False
    # A download that times out in a DataLoader's worker waited for no rank.
    if messages.meaning(trace.message) or trace.has("_worker_loop"):
        return True
    gave_no_reason = trace.error == "TimeoutError" and not trace.message
    return not (gave_no_reason or _OF_WAITING.fullmatch(trace.error) or messages.is_of_waiting(trace.message))


def gave_up(trace: Trace) -> bool:
    return trace.error is not None and not is_interrupt(trace) and not is_own(trace)


def roots(traces: list[Trace]) -> list[Trace]:
    """Of each chain of one writer's tracebacks, its first error and its first wait. The rest are effects."""
    chains: list[list[Trace]] = []
    for trace in traces:
        last = chains[-1][-1] if chains and chains[-1][-1].error else None
        if last and trace.origin == "relayed" and trace.pid:  # by Ray, from an actor to whoever waited for it
            trace.error, chains[-1] = trace.error or last.error, [trace]
        elif last and trace.origin == "relayed":  # by PyTorch, from a worker or a thread of this process
            last.frames, last.sources = (trace.frames + last.frames)[:MAX_FRAMES], last.sources | trace.sources
            last.message = trace.message or last.message
        elif last and trace.origin == "chained":
            chains[-1].append(trace)
        else:
            chains.append([trace])
    return [root for chain in chains for root in _roots(chain)]


def _roots(chain: list[Trace]) -> list[Trace]:
    first, last = chain[0], chain[-1]
    is_caught = first.origin == "caught" or (first.origin == "warned" and not last.is_whole)
    telling = [each for each in chain[:-1] if not _is_a_step(each, last)] + [last]
    waited = next((each for each in telling if not is_own(each)), None)
    found = [telling[0]] * (telling[0] is not waited) + ([waited] if waited else [])
    for each in found:
        each.frames = _with_callers(each.frames, last.frames) if each is not last else each.frames
        each.sources = last.sources | each.sources
        each.start, each.origin, each.name = first.start, first.origin, first.name
        each.pid, each.rank = first.pid, first.rank
    return [each for each in found if not is_caught or is_interrupt(each)]


def _is_a_step(trace: Trace, last: Trace) -> bool:
    """Of ordinary control flow, such as a DataLoader's poll before it finds a worker dead."""
    return trace.error in (*_WRAPPERS, "StopIteration") or (trace.error == "Empty" and "worker" in last.message)


def _with_callers(frames: list[Frame], later: list[Frame]) -> list[Frame]:
    """A handled exception's traceback begins at its `try`. The one that ended the process has the frames above."""
    for at, each in enumerate(later if frames else ()):
        if (each.function, each.file) == (frames[-1].function, frames[-1].file):
            return (frames + later[at + 1 :])[:MAX_FRAMES]
    return frames
