"""What hangs the job can hang us: a dead NFS mount, /proc of a stuck process. So such reads can be abandoned."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_TURN_SECONDS, _TURNS_SECONDS = 0.06, 0.3
_abandoned: list[threading.Thread] = []


def any_still_stuck() -> bool:
    """To try again while an abandoned read has not returned would lose one more thread each time."""
    _abandoned[:] = [thread for thread in _abandoned if thread.is_alive()]
    return bool(_abandoned)


def each(
    work: Callable[[Item], Result], items: Sequence[Item], seconds: float, in_turn: bool = False
) -> list[Result | None]:
    """Works on all items at once. One that is not done in time gives None, and its thread is abandoned.

    `in_turn` gives each a head start on the next. Threads that make many small reads lose half their time to the GIL.
    """
    results: list[Result | None] = [None] * len(items)
    errors: list[Exception] = []

    def run(position: int) -> None:
        try:
            results[position] = work(items[position])
        except Exception as error:
            errors.append(error)

    # Not concurrent.futures: it joins its threads at exit, which is the very wait to avoid.
    threads = [threading.Thread(target=run, args=(position,), daemon=True) for position in range(len(items))]
    turns_end = time.monotonic() + _TURNS_SECONDS * in_turn
    for thread in threads:
        thread.start()
        thread.join(max(0.0, min(_TURN_SECONDS, turns_end - time.monotonic())))
    end = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, end - time.monotonic()))
    _abandoned.extend(thread for thread in threads if thread.is_alive())
    if errors:
        raise errors[0]
    return list(results)


def within(seconds: float, work: Callable[[], Result]) -> Result | None:
    return each(lambda _: work(), [None], seconds)[0]
