"""The node of `hangdoc run --share` that judges for all. It does so in a thread, beside answering for its own ranks."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from hangdoc.collect.remote import folder
from hangdoc.errors import CannotLook, own_fault
from hangdoc.evidence import fileformat
from hangdoc.evidence.hosts import Gap, Reach
from hangdoc.supervise.cluster import messages
from hangdoc.supervise.cluster.cluster_watcher import ClusterWatcher
from hangdoc.supervise.cluster.coordinator import Coordinator
from hangdoc.supervise.watch.pauses import Tell

# The suffix of the file in which a node lists its ranks, once they have ended.
LEFT = ".left"
_ANSWER_SECONDS = 20.0


class Leader:
    def __init__(self, job_folder: Path, term: int, earlier: set[str], stall: float | None, tell: Tell) -> None:
        """`earlier` are names in the folder that an earlier job may have left."""
        self.term, self.has_failed = term, False
        self._job_folder, self._seen, self._tell = job_folder, set(earlier), tell
        self._folder = folder.term_folder(job_folder, term)
        self._nodes = folder.Term(self._folder)
        self._coordinator = Coordinator(
            self._nodes, Reach("folder"), messages.Wanted(stall_seconds=stall), _ANSWER_SECONDS
        )
        self._has_resigned = False
        threading.Thread(target=self._run, daemon=True).start()

    def resign(self) -> None:
        if not self._has_resigned:
            self._has_resigned = True
            with suppress(OSError):
                folder.write(self._folder / folder.RESIGNED, b"")

    def _say(self, message: str) -> None:
        if not self._has_resigned:
            self._tell(message)

    def _run(self) -> None:
        try:
            self._lead()
        except OSError:  # each node tells of that itself, and the folder may come back
            pass
        except Exception as error:
            self.has_failed = True
            why = error.cause if isinstance(error, CannotLook) else f"{own_fault(error)}."
            self._say(f"{why} This node stops judging for the others.")
        self.resign()

    def _lead(self) -> None:
        coordinator, began = self._coordinator, time.monotonic()
        watcher = ClusterWatcher(coordinator, self._say)
        while not self._has_resigned:
            self._note_who_left()
            watcher.pulse()
            # The other nodes need a moment to find a new leader, and must not pass for absent meanwhile.
            may_judge = self._has_all(watcher) or time.monotonic() - began > _ANSWER_SECONDS
            if may_judge and (snapshot := watcher.judge()) and not self._has_resigned:
                coordinator.ask(messages.Hung(msgspec.Raw(fileformat.encode(snapshot).rstrip())), messages.Done)
            for _ in coordinator.listen(watcher.seconds_between_pulses):
                pass

    def _has_all(self, watcher: ClusterWatcher) -> bool:
        ids = {rank.id for beat in watcher.beats.values() for rank in beat.ranks}
        ids.update(map(str, self._coordinator.dead))
        return any(beat.mark and beat.mark.world_size == len(ids) for beat in watcher.beats.values())

    def _note_who_left(self) -> None:
        self._nodes.note_who_joined()  # or one that has left already would pass for silent
        hosts = {f"{token}{LEFT}": host for host, token in self._nodes.tokens.items()}
        for name in set(os.listdir(self._job_folder)) - self._seen:
            with suppress(msgspec.MsgspecError):
                if name.endswith(LEFT) and (data := folder.read(self._job_folder / name)):
                    self._coordinator.dead.update(msgspec.json.decode(data, type=list[int]))
                    self._seen.add(name)
                    if host := hosts.get(name):
                        self._nodes.gaps[host] = Gap(host, "no-ranks", "its part of the job has ended")
