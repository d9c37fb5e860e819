"""One node of `hangdoc run --share`. It answers whichever node leads, and leads if none does."""

from __future__ import annotations

import math
import os
import shlex
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.markers import SLURM_NODE
from hangdoc.collect.remote import folder, framing
from hangdoc.collect.system import deadline
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.cluster import messages
from hangdoc.supervise.cluster.collector import Collector
from hangdoc.supervise.cluster.messages import Reply, Request
from hangdoc.supervise.cluster.share_leader import LEFT, Leader
from hangdoc.supervise.watch.pauses import Tell
from hangdoc.supervise.watch.watcher import Watcher

_Result = TypeVar("_Result")
_FOLDER_SECONDS = 5.0
_TAKE_OVER_SECONDS = 15.0
# Without a request for so long, each node is on its own again.
_ALONE_SECONDS = 90.0


class ShareNode:
    def __init__(self, share: Path, watcher: Watcher, stall: float | None, tell: Tell) -> None:
        self.collector = Collector(watcher)
        self.folder: Path | None = None  # the job's own, in the shared one
        self.name = os.environ.get(SLURM_NODE) or socket.gethostname()
        self._share, self._stall, self._tell = share, stall, tell
        self._token = os.urandom(8).hex()
        self._leader: Leader | None = None
        self._earlier: set[str] = set()  # what was in the folder before we came, and may be an earlier job's
        self._term = self._answered = 0
        self._sign: bytes | None = None
        self._sign_at = 0.0
        self._asked_at = math.inf
        self._is_busy = self._has_complained = False
        watcher.judges = lambda job: not job.is_a_part or time.monotonic() - self._asked_at > _ALONE_SECONDS

    @property
    def leads(self) -> bool:
        return self._leader is not None and self._leader.term == self._term

    def serve(self) -> Snapshot | None:
        """Gives the evidence of all nodes, once they have found the job hung."""
        latest = self.collector.watch or self.collector.watcher.latest
        if latest is None or not latest.job.is_a_part:
            return None
        self._asked_at = min(self._asked_at, time.monotonic())
        request = self._safely(lambda: self._next_request(latest.job))
        if request is None:
            return None
        # The first that we see may be the last word of an earlier job.
        is_news, self._answered, self._asked_at = self._answered > 0, request.number, time.monotonic()
        if is_news:
            self._earlier.discard(self._in_term("").name)
        reply = msgspec.json.encode(Reply(request.number, self.collector.answer(request.order)))
        self._safely(lambda: folder.write(self._in_term(f"{self._token}.reply"), reply))
        if isinstance(request.order, messages.Hung) and is_news:
            return fileformat.decode(bytes(request.order.snapshot))
        return None

    def keep(self, name: str, data: bytes) -> Path | None:
        """A file for the user."""

        def write(path: Path) -> Path:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
            return path

        return self.folder and self._safely(partial(write, self.folder / name))

    def keep_own(self, snapshot: bytes) -> None:
        """At a timeout or a cancellation, when there is no time to ask the others."""
        latest = self.collector.watcher.latest
        first = min(latest.job.ranks, default=0) if latest else 0
        if path := self.keep(f"nodes/from-rank-{first}.json", snapshot):
            self._tell(f"For one report of all nodes: hangdoc analyze {shlex.quote(str(path.parent))}")

    def leave(self) -> None:
        def write() -> None:
            if self.folder and (ranks := self.collector.ended_ranks()):
                folder.write(self.folder / f"{self._token}{LEFT}", msgspec.json.encode(ranks))
            self._resign()

        self._safely(write)

    def _safely(self, work: Callable[[], _Result]) -> _Result | None:
        """A dead mount costs one thread, and is not tried again before that has come back."""

        def attempt() -> _Result | None:
            try:
                return work()
            except OSError as error:
                self._complain(f"{error.strerror}")
                return None
            finally:
                self._is_busy = False

        if self._is_busy:
            return None
        self._is_busy = True
        found = deadline.within(_FOLDER_SECONDS, attempt)
        if self._is_busy:
            self._complain("it does not answer")
        return found

    def _complain(self, why: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._tell(f"Cannot use {self._share}: {why}. While that lasts, this node sees only its own ranks.")

    def _in_term(self, name: str) -> Path:
        assert self.folder
        return folder.term_folder(self.folder, self._term) / name

    def _next_request(self, job: Job) -> Request | None:
        mark = job.mark
        own = self._share / f"job-{mark.slurm_job or 0}-{mark.world_size}-{mark.key}-{framing.PROTOCOL}"
        if own != self.folder:
            self._resign()
            folder.make_private(own)
            self.folder, self._earlier, self._term = own, set(os.listdir(own)), 0
        self._follow_the_leader(own)
        request = messages.request_for(self._token, folder.read(self._in_term(folder.REQUEST)) or b"")
        return request if request and request.number != self._answered else None

    def _follow_the_leader(self, own: Path) -> None:
        latest = folder.latest_term(own)
        if latest == self._term and self._term:
            if (sign := folder.read(self._in_term(folder.SIGN_OF_LIFE))) and sign != self._sign:
                self._sign, self._sign_at = sign, time.monotonic()
            is_silent = time.monotonic() - self._sign_at > _TAKE_OVER_SECONDS
            if not (is_silent or self._in_term(folder.RESIGNED).exists()):
                return
        if latest in (0, self._term) and not (self._leader and self._leader.has_failed):
            with suppress(FileExistsError):
                folder.term_folder(own, latest := latest + 1).mkdir()
                self._resign()
                self._carry_over(own, latest)
                self._leader = Leader(own, latest, self._earlier, self._stall, self._tell)
        if latest != self._term:
            if self._leader and self._leader.term != latest:
                self._resign()
            self._term, self._answered, self._sign_at = latest, 0, time.monotonic()
            folder.write(self._in_term(f"{self._token}.node"), self.name.encode())

    def _carry_over(self, own: Path, term: int) -> None:
        """A node that has gone silent, as the last leader may have, joins no new term. It must still be named."""
        last = folder.term_folder(own, term - 1)
        if 0 < self._term == term - 1 and last.name not in self._earlier:
            for token, name in folder.nodes_in(last):
                if not (own / f"{token}{LEFT}").exists():
                    folder.write(folder.term_folder(own, term) / f"{token}.node", name)

    def _resign(self) -> None:
        if self._leader:
            self._leader.resign()
