"""Asks all collectors, and makes one snapshot of their answers."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator
from typing import Protocol, TypeVar

import msgspec

from hangdoc.collect.remote import failures
from hangdoc.diagnose.pipeline.cluster.selection import select
from hangdoc.diagnose.pipeline.diagnosis import ranks_to_unwind
from hangdoc.evidence import fileformat
from hangdoc.evidence.hosts import Gap, Reach, Roster
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.cluster import messages
from hangdoc.supervise.cluster.messages import Beat, Done, Evidence, Failure, Listing, Order, Reply, Request, Wanted

_Answer = TypeVar("_Answer")
_REPLIES = msgspec.json.Decoder(Reply)
_NO_RANKS = "no rank of the job runs there"


class Hosts(Protocol):
    """A way to the collectors."""

    gaps: dict[str, Gap]  # why a host does not answer at present

    @property
    def answering(self) -> list[str]: ...

    def send(self, request: Callable[[list[str] | None], bytes], hosts: Collection[str]) -> None:
        """`request` makes the message for some collectors' tokens, or for all who read it."""

    def listen(self, seconds: float) -> Iterator[tuple[str, bytes | None]]:
        """Messages that have come, or the first within that time. None stands for a damaged one."""


class Coordinator:
    def __init__(self, hosts: Hosts, reach: Reach, wanted: Wanted, seconds: float) -> None:
        self.hosts, self.wanted = hosts, wanted
        self.troubles: dict[str, Gap] = {}  # of hosts that do answer
        self.dead: set[int] = set()  # by the word of hosts that have left
        self.why_no_ranks: dict[str, str] = {}
        self.last_seen: dict[str, list[int]] = {}
        self._reach, self._seconds = reach, seconds
        self._number = 0

    def ask(self, order: Order, kind: type[_Answer], hosts: Collection[str] | None = None) -> dict[str, _Answer]:
        """The deadline counts from the last answer of any host: until then, our own side may be the slow one."""
        self._number += 1
        asked = list(self.hosts.answering if hosts is None else hosts)
        self.hosts.send(lambda to: msgspec.json.encode(Request(self._number, to, self.wanted, order)), asked)
        awaited, answers = set(asked), {}
        heard_at = time.monotonic() + (order.seconds if isinstance(order, messages.Look) else 0.0)
        while awaited and time.monotonic() < heard_at + self._seconds:
            for host, answer in self.listen(0.1):
                if host in awaited:
                    awaited.remove(host)
                    heard_at = max(heard_at, time.monotonic())
                    if isinstance(answer, kind):
                        answers[host] = answer
                        self.troubles.pop(host, None)
                    else:
                        self.troubles[host] = _trouble(host, answer)
            awaited -= self.hosts.gaps.keys()
        self.hosts.gaps |= {host: failures.silent(host, self._seconds) for host in awaited}
        return {host: answers[host] for host in asked if host in answers}

    def listen(self, seconds: float) -> Iterator[tuple[str, object]]:
        """Answers to the present request. One to an earlier request shows that its host is back."""
        for host, data in self.hosts.listen(seconds):
            try:
                reply = _REPLIES.decode(data or b"")
            except (msgspec.MsgspecError, RecursionError, UnicodeError):
                yield host, None
                continue
            self.hosts.gaps.pop(host, None)
            if reply.number == self._number:
                yield host, reply.answer

    def pulse(self) -> dict[str, Beat]:
        beats = self.ask(messages.Pulse(), Beat)
        for host, beat in beats.items():
            if beat.ranks:
                self.last_seen[host] = [int(rank.id) for rank in beat.ranks if rank.id.isdecimal()]
        return beats

    def look(self, may_pause: bool, seconds: float = 0.0) -> Snapshot:
        """It has no ranks if no host gave any."""
        looked = self.ask(messages.Look(seconds), Done)
        rosters = {host: each.roster for host, each in self.ask(messages.Confirm(), Listing, looked).items()}
        parts: dict[str, Snapshot] = {}
        snapshot = self._gather(rosters, parts)
        if may_pause and snapshot.ranks and (ids := ranks_to_unwind(snapshot)):
            parts |= self._fetch({rank.host or "" for rank in snapshot.ranks if rank.id in ids}, ids)
            snapshot = self._gather(rosters, parts)
        return snapshot

    def _gather(self, rosters: dict[str, Roster], parts: dict[str, Snapshot]) -> Snapshot:
        """If a host fails to send its evidence, others take its place."""
        while True:
            chosen = select(rosters)
            needed = [host for host in chosen.kept if host not in parts]
            parts |= self._fetch(needed, [])
            failed = [host for host, ids in chosen.kept.items() if not _holds(parts.get(host), ids)]
            if not failed:
                break
            for host in failed:
                del rosters[host]
                self.troubles.setdefault(host, Gap(host, "failed", "its ranks changed while hangdoc looked"))
        chosen.dead |= self.dead
        snapshot = chosen.assemble((host, parts[host]) for host in chosen.kept)
        empty = (host for host, roster in rosters.items() if not roster.entries)
        gaps = {host: Gap(host, "no-ranks", self.why_no_ranks.get(host) or _NO_RANKS) for host in empty}
        gaps = self.troubles | gaps | self.hosts.gaps
        snapshot.gaps = [msgspec.structs.replace(gap, ranks=self.last_seen.get(host, [])) for host, gap in gaps.items()]
        snapshot.reach, snapshot.stall_seconds = self._reach, self.wanted.stall_seconds
        return snapshot

    def _fetch(self, hosts: Collection[str], unwind: list[str]) -> dict[str, Snapshot]:
        parts = {}
        for host, evidence in (self.ask(messages.Send(unwind), Evidence, hosts) if hosts else {}).items():
            try:
                parts[host] = fileformat.decode(bytes(evidence.snapshot))
            except fileformat.FormatError:
                self.troubles[host] = _trouble(host, None)
        return parts


def _holds(part: Snapshot | None, ids: set[str]) -> bool:
    return part is not None and ids.issubset(rank.id for rank in part.ranks)


def _trouble(host: str, answer: object) -> Gap:
    if isinstance(answer, Failure):
        return Gap(host, "failed", answer.cause[:1].lower() + answer.cause[1:500].rstrip("."), answer.remedy[:2000])
    return Gap(host, "failed", "its answer came damaged")
