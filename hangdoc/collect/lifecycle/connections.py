"""Where a rank waits for the others to join, and which of its connections get no answer."""

from __future__ import annotations

import ipaddress
import re
import socket
from contextlib import suppress
from dataclasses import dataclass

from hangdoc.collect.discovery.markers import is_loopback, number
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.stacks.pyspy import Dump
from hangdoc.collect.system import procfs, tcp
from hangdoc.evidence.lifecycle import Connection, Meeting, Process

_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}|[0-9a-fA-F:]{2,45}")
_TCP_URL = re.compile(r"tcp://\[?([^/@?\]]+)\]?:(\d{1,5})(?:\?.*)?")
# One retransmit is a lost packet, which a healthy network has too.
_LEAST_RETRIES = 2


def meeting(heap: Heap, modules: Modules, dump: Dump) -> Meeting | None:
    """The call's own arguments, and else the variables that it read."""
    if (joining := dump.main_frame("init_process_group")) is None:
        return None
    given = modules.environment("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
    address, port, size = given.get("MASTER_ADDR"), number(given, "MASTER_PORT"), number(given, "WORLD_SIZE")
    with suppress(BadRead, KeyError):
        size = argument if (argument := heap.integer(heap.without_cell(joining.addresses["world_size"]))) > 0 else size
    try:
        method = heap.text(heap.without_cell(joining.addresses["init_method"]))
    except (BadRead, KeyError):
        method = ""  # the job made a store of its own
    if not method.startswith("env://"):
        url = _TCP_URL.fullmatch(method)
        address, port = (url[1], int(url[2])) if url else (None, None)
    return Meeting(address if address and _HOST.fullmatch(address) else None, port, size)


def add_store(found: Meeting, pid: int, tables: tcp.Tables, of_the_job: list[int]) -> None:
    states = {entry.state for entry in tables.of(pid) if entry.remote[1] == found.port}
    found.connection = "made" if tcp.ESTABLISHED in states else "unanswered" if tcp.CONNECTING in states else "none"
    found.is_local = _is_local(found.address, pid) if found.address else None
    here = (entry for entry in tables.around(pid) if entry.state == tcp.LISTENING)
    inodes = {entry.inode for entry in here if entry.local[1] == found.port}
    ours = tcp.holders(inodes, of_the_job)
    found.listening, found.listener_is_of_the_job = bool(inodes), bool(ours)
    found.listener = next((Process(owner, procfs.program(owner)) for owner in ours or tcp.holders(inodes)), None)


def _is_local(address: str, pid: int) -> bool | None:
    if is_loopback(address) or address == socket.gethostname():
        return True
    try:
        own = re.findall(r"(\S+)\n\s+/32 host LOCAL", procfs.read(pid, "net/fib_trie") or "")
        return str(ipaddress.IPv4Address(address)) in own if own else None
    except ValueError:
        return None


@dataclass
class Connections:
    unanswered: list[Connection]
    inward: set[str]  # its own addresses, on connections to ranks of this host
    outward: set[str]  # and on those to other hosts
    peers: set[str]  # the addresses of those


def of_ranks(pids: list[int], tables: tcp.Tables) -> dict[int, Connections]:
    """For each rank that has any."""
    made = {pid: [entry for entry in tables.of(pid) if entry.state == tcp.ESTABLISHED] for pid in pids}
    owners = {(entry.local, entry.remote): pid for pid, entries in made.items() for entry in entries}
    found = {}
    for pid, entries in made.items():
        peers = {entry: owners.get((entry.remote, entry.local)) for entry in entries}
        unanswered = [
            Connection(entry.local[0], entry.remote[0], peer, entry.unacknowledged_bytes, entry.retries)
            for entry, peer in peers.items()
            if entry.unacknowledged_bytes and entry.retries >= _LEAST_RETRIES
        ]
        outward = [entry for entry, peer in peers.items() if not peer and _leaves_the_host(entry)]
        if entries:
            found[pid] = Connections(
                unanswered,
                {entry.local[0] for entry, peer in peers.items() if peer},
                {entry.local[0] for entry in outward},
                {entry.remote[0] for entry in outward},
            )
    return found


def _leaves_the_host(entry: tcp.Socket) -> bool:
    return entry.remote[0] != entry.local[0] and not is_loopback(entry.remote[0])
