"""What the recorders have left of a job that has ended."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable

from hangdoc.collect.agent import rings
from hangdoc.collect.agent.histories import Histories
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.system import agents
from hangdoc.evidence.snapshot import Frame, Rank, Snapshot


def snapshot(status: int, is_user_code: Callable[[Frame], bool], on_gpus: bool) -> Snapshot | None:
    """Of the command's last job."""
    library = SourceLibrary(is_user_code)
    histories = Histories(library)
    ranks: dict[int, Rank] = {}
    sizes: set[int] = set()
    for session in reversed(agents.all_known()):
        ring = rings.read(session) if session.is_the_commands else None
        if ring is None or (place := ring.place) is None:
            continue
        number, size = place
        if number in ranks:  # of an earlier job, or before a restart
            break
        sizes |= {size} if size else set()
        rank = ranks[number] = Rank(str(number), number, socket.gethostname(), session.pid, "agent", uses_cuda=on_gpus)
        rank.python, rank.history = session.python, histories.read(ring, os.getpid(), session.greeted_at)
    if len(ranks) < 2 or len(sizes) > 1:
        return None
    found = Snapshot([ranks[number] for number in sorted(ranks)], max(sizes, default=None), exit_status=status)
    found.sources = library.kept(histories.add_to(found))
    return found
