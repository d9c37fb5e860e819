"""Asks NCCL's RAS service, at a socket that the job's own ranks listen on."""

from __future__ import annotations

import os
import socket
import time

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.system import procfs, tcp
from hangdoc.evidence.outside import Communicator, RasGap
from hangdoc.readers import Unreadable, ras, ras_text

SECONDS = 5.0
APART_SECONDS = 2.0  # between two queries that are compared
_DEFAULT_ADDRESS = "localhost:28028"
_SETTINGS = b"TIMEOUT 2\nSET FORMAT json\n"  # how long RAS waits for a silent rank
_MAX_BYTES = 64 << 20
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def ask(job: Job) -> list[Communicator] | RasGap:
    address = _address(job)
    if isinstance(address, str):
        return address
    local = {procfs.own_pid(member.process.pid): member.id for member in job.members}
    try:
        answer, is_json = _status(address)
        return (ras.read if is_json else ras_text.read_live)(answer, local, job.world_size)
    except OSError:
        return "silent"
    except Unreadable:
        return "garbled"


def _address(job: Job) -> tcp.End | RasGap:
    pids = [member.process.pid for member in job.members]
    visible = [pid for pid in pids if procfs.link(pid, "ns/net")]
    if not visible:
        return "hidden"
    tables = tcp.Tables()
    owned = {entry for pid in visible for entry in tables.of(pid) if entry.state == tcp.LISTENING}
    for pid in visible:
        port = (procfs.environment(pid) or {}).get("NCCL_RAS_ADDR", _DEFAULT_ADDRESS).rpartition(":")[2]
        listeners = [each for each in tables.around(pid) if each.state == tcp.LISTENING and str(each.local[1]) == port]
        if owned.isdisjoint(listeners):
            continue
        # NCCL shares the port among one user's jobs, and the kernel would pick any of them.
        if not owned.issuperset(listeners):
            return "shared"
        if procfs.link(pid, "ns/net") != procfs.link(os.getpid(), "ns/net"):
            return "elsewhere"
        host, number = listeners[0].local
        return _LOOPBACK.get(host, host), number
    return "absent"


def _status(address: tcp.End) -> tuple[bytes, bool]:
    """And whether it is JSON, which came with NCCL 2.28.7."""
    end = time.monotonic() + SECONDS
    with socket.create_connection(address, SECONDS) as server:
        server.sendall(_SETTINGS)
        timeout, as_json, *_ = (*_receive(server, end, lines=2).split(b"\n"), b"")
        if timeout != b"OK" or not as_json.startswith((b"OK", b"ERROR")):
            raise Unreadable
        # The plain text leaves out the names of all but a few ranks.
        server.sendall(b"STATUS\n" if as_json == b"OK" else b"VERBOSE STATUS\n")
        return _receive(server, end), as_json == b"OK"


def _receive(server: socket.socket, end: float, lines: int | None = None) -> bytes:
    """So many lines, or all until the server closes."""
    received = bytearray()
    while lines is None or received.count(b"\n") < lines:
        if (left := end - time.monotonic()) <= 0:
            raise TimeoutError
        server.settimeout(left)
        if not (more := server.recv(1 << 16)):
            break
        received += more
        if len(received) > _MAX_BYTES:
            raise Unreadable
    return bytes(received)
