"""The agents beneath one `hangdoc run`."""

from __future__ import annotations

import time

from hangdoc.collect.agent import remains
from hangdoc.collect.agent.hub import Hub
from hangdoc.collect.system import agents
from hangdoc.diagnose import frameworks
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.watch.job_watch import JobWatch

# A rank greets us before its script starts. It can be seen sooner, and Python starts slowly from a network file system.
_START_SECONDS = 3.0
_WHY = (
    "It comes in through PYTHONPATH, so python -I, -E or -S, or a script that replaces PYTHONPATH, keeps it out. "
    "Nor can it answer from another network namespace."
)
_LEFT_OUT = (
    "It comes in through PYTHONPATH, and the command's scripts depend on that being unset, so hangdoc left it so. "
    "Set it before `hangdoc run` to have the agent."
)
_COST = "Without it, hangdoc needs ptrace and has no record of earlier steps."


class Agents:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._has_told = False
        hub.serve()

    def absences(self, watches: list[JobWatch]) -> list[str]:
        """Said once."""
        readers = [reader for watch in watches for reader in watch.capture.readers] if not self._has_told else []
        due = [reader for reader in readers if time.time() - reader.started > _START_SECONDS]
        absent = [reader for reader in due if not agents.known(reader.pid)]
        if not absent or len(due) < len(readers):
            return []
        ids = [reader.rank.id for reader in absent if not agents.find(reader.pid) and reader.is_alive()]
        self._has_told = bool(ids)
        why = _WHY if self._hub.brings_the_agent else _LEFT_OUT
        return [f"The agent did not load in {name_ranks(ids)}.", f"{why} {_COST}"] if ids else []

    def remains(self, status: int, latest: JobWatch | None) -> Snapshot | None:
        self._hub.take_greetings()
        on_gpus = bool(latest and latest.case and latest.case.on_gpus)
        return remains.snapshot(status, frameworks.is_user_code, on_gpus)
