"""Finds the servers behind the sockets that a job's ranks wait on, and the processes that belong to each."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from hangdoc.collect.discovery import servers
from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.table import lineage
from hangdoc.collect.local_waits import receivers, socket_peers, syscalls
from hangdoc.collect.system import agents, procfs, sockets
from hangdoc.evidence.host import Peer
from hangdoc.evidence.snapshot import Frame

_MAX_SERVERS = 8
_MAX_PROCESSES = 64
_MAX_THREADS = 256
# The kernel's tables can skip a socket while others come and go, and a server can hand one to its worker.
_REMEMBERS_SECONDS = 60.0
# Every Ray process talks to these all the time.
_DAEMONS = ("raylet", "gcs_server")


@dataclass
class Server:
    pid: int
    family: dict[int, procfs.Stat]  # itself first
    above_the_job: bool
    named: bool = False
    waiters: list[int] = field(default_factory=list)  # the threads whose wait leads here
    receives: bool = False


class Finder:
    """Shared by a job's ranks. It remembers who has which socket, since a search reads every process's descriptors."""

    def __init__(self, job: Job, turns_to_an_engine: Callable[[Frame], bool]) -> None:
        self.turns_to_an_engine = turns_to_an_engine
        ranks = [member.process for member in job.members]
        if job.only_rank_asked_for and (parent := ranks[0].parent) and parent.is_launcher:
            ranks += [parent, *parent.children]
        self._of_the_job = {each.pid for each in (*ranks, *job.own_launchers)} | {os.getpid()}
        if not job.is_a_driver:  # whose actors may be servers
            servers.require_none_named(self._of_the_job)
        self._job = job
        self._above = {above.pid for rank in ranks for above in rank.ancestors()}
        self._user = procfs.owner(ranks[0].pid) if ranks else None
        self._store = (ranks[0].environment or {}).get("MASTER_PORT") if ranks else None
        self._far_ends: dict[int, socket_peers.FarEnd | None] = {}  # these two by inode
        self._holders: dict[int, int | None] = {}
        self._known: dict[int, None] = {}
        self._met: set[tuple[int, bool]] = set()
        self._forgets_at = 0.0
        self._searching = threading.Lock()

    def peers_of(self, call: syscalls.Syscall) -> list[Peer]:
        """The servers at the other ends of the sockets that this call waits on."""
        return self._peers(call.pid, syscalls.awaited_sockets(call))

    def receivers_of(self, pid: int) -> list[int]:
        """Of a rank's weights or prompts. A group's sockets stay open, so all that the rank has are followed."""
        connected = dict.fromkeys(peer.pid for peer in self._peers(pid, list(sockets.inodes(pid))))
        apart = self._of_the_job | self._above
        return receivers.among([each for each in connected if each not in apart], apart)

    def _peers(self, pid: int, inodes: list[int]) -> list[Peer]:
        if not inodes:
            return []
        with self._searching:
            if time.monotonic() > self._forgets_at:
                self._far_ends, self._holders, self._met = {}, {}, set()
                self._forgets_at = time.monotonic() + _REMEMBERS_SECONDS
            tables = socket_peers.FarEnds(pid)
            return [peer for inode in inodes if (peer := self._peer(inode, tables)) and peer.pid != pid]

    def _peer(self, inode: int, tables: socket_peers.FarEnds) -> Peer | None:
        end = self._far_ends[inode] if inode in self._far_ends else tables.of(inode)
        if end is None or end.accepted:
            self._far_ends[inode] = end
        if end is None or end.address.endswith(f":{self._store}"):
            return None
        if end.inode not in self._holders:
            try:
                self._holders[end.inode] = socket_peers.holder(end.inode, [*self._known, *self._of_the_job], self._user)
            except socket_peers.SearchCutShort:
                return None
        pid = self._holders[end.inode]
        if pid is None or pid in self._of_the_job or (stat := procfs.read_stat(pid)) is None or stat.name in _DAEMONS:
            return None
        self._known = dict.fromkeys([pid, *self._known][:_MAX_SERVERS])
        return Peer(pid, end.address, end.inode if end.accepted else None, end.serves)

    def servers(self, awaited: dict[int, list[Peer]], receiving: Collection[int] = ()) -> list[Server]:
        """Those that these threads wait for, those that they in turn have asked, and those named by hand."""
        waiters: dict[int, list[int]] = {}
        for thread, found in awaited.items():
            for pid in {self._whole(peer.pid) for peer in found}:
                waiters.setdefault(pid, []).append(thread)
        clients = {*receiving, *waiters} - {
            self._whole(peer.pid) for found in awaited.values() for peer in found if peer.serves
        }
        by_hand = servers.named()
        pids = list(dict.fromkeys([*by_hand, *receiving, *waiters]))
        chosen: list[Server] = []
        for pid in pids:
            if len(chosen) < _MAX_SERVERS and pid not in self._of_the_job and (family := self._family(pid)):
                chosen.append(
                    Server(pid, family, pid in self._above, pid in by_hand, waiters.get(pid, []), pid in receiving)
                )
                self._remember(pid, family[pid], serves=pid not in clients)
                for further in map(self._whole, self._asked_by(pid)):
                    if further not in pids and further not in family:
                        pids.append(further)
                        waiters[further] = waiters.get(pid, [])
                        by_hand += [further] * (pid in by_hand)
        return chosen

    def _whole(self, pid: int) -> int:
        """One of an engine's API servers is beside its core, and not above it."""
        is_titled = (stat := procfs.read_stat(pid)) is not None and "::" in stat.name
        return receivers.top(pid, self._of_the_job | self._above) if is_titled else pid

    def _remember(self, pid: int, stat: procfs.Stat, serves: bool) -> None:
        # Of two jobs that serve each other, one stays watched.
        is_a_server = self._job.engine or servers.is_a_server(self._job)
        if (pid, serves) not in self._met and pid not in self._above and not is_a_server:
            self._met.add((pid, serves))
            servers.keep(pid, stat, self._of_the_job, self._above | {each.pid for each in lineage(os.getpid())})
            if serves:
                servers.note_serving(pid, stat)

    def _family(self, pid: int) -> dict[int, procfs.Stat]:
        """Without the children of a process that started the job: the ranks, and anything else, are among them."""
        if (own := procfs.read_stat(pid)) is None or own.ended:
            return {}
        beneath = {} if pid in self._above else procfs.descendants([pid], stop_at=self._of_the_job)
        children = [(child, stat) for child, stat in beneath.items() if child not in self._of_the_job]
        children.sort(key=lambda pair: pair[1].state != "R" if len(beneath) >= _MAX_PROCESSES else 0)
        return dict([(pid, own), *children][:_MAX_PROCESSES])

    def _asked_by(self, pid: int) -> list[int]:
        """A server also waits on its clients, whose work is none of its own. Its agent waits on a hangdoc."""
        agent = agents.thread_of(pid)
        threads = [id for id in procfs.thread_stats(pid) if id != agent]
        blocked = filter(None, (syscalls.current(pid, id) for id in threads[:_MAX_THREADS]))
        return [peer.pid for call in blocked for peer in self.peers_of(call) if peer.serves]
