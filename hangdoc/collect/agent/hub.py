"""The socket at which the agents beneath `hangdoc run` greet it, and at which a `dump` beside it asks for a deputy."""

from __future__ import annotations

import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import hangdoc
from hangdoc.agent import wire
from hangdoc.collect.agent import python_path
from hangdoc.collect.system import agents, rights

# Descriptors in an unread greeting count against the job's own limit, so few may wait.
_BACKLOG = 128
_TIDY_SECONDS = 2.0
_MOST_DEPUTIES = 8


class Hub:
    def __init__(self, command: Sequence[str] = (), environment: Mapping[bytes, bytes] = os.environb) -> None:
        self._pid = self._reader = os.getpid()
        self._python_path = python_path.with_the_agent(environment.get(b"PYTHONPATH", b""), command)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{(name := wire.address_of_run(self._pid))}")
        self._socket.listen(_BACKLOG)
        self._address = f"{name} {os.fstat(self._socket.fileno()).st_ino}"
        self._taking = threading.Lock()
        self._deputies: dict[int, subprocess.Popen[bytes]] = {}

    @property
    def brings_the_agent(self) -> bool:
        return self._python_path is not None

    def add_to(self, environment: dict[bytes, bytes]) -> None:
        if self._python_path:
            environment[b"PYTHONPATH"] = self._python_path
        environment[wire.RUN_VARIABLE.encode()] = f"{self._address} {self._pid} {self._reader}".encode()

    def leave_to(self, reader: int) -> None:
        """The forked process that serves it."""
        self._reader = reader
        self._socket.close()

    def serve(self) -> None:
        agents.ask_no_run()
        rights.let_nobody_in()
        self._socket.setblocking(False)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        arrivals, tidied_at = select.poll(), 0.0
        arrivals.register(self._socket, select.POLLIN)
        while arrivals.poll():
            if time.monotonic() - tidied_at > _TIDY_SECONDS:
                tidied_at = time.monotonic()
                agents.forget_the_ended()
            if not self.take_greetings():
                agents.forget_the_ended()  # out of descriptors, perhaps
                time.sleep(0.1)

    def take_greetings(self) -> bool:
        """All that wait. False after an error."""
        with self._taking:
            while True:
                try:
                    connection, _ = self._socket.accept()
                except OSError as error:
                    return isinstance(error, BlockingIOError)
                with connection, suppress(OSError, RuntimeError):
                    pid, user = agents.peer_of(connection)
                    if user == os.geteuid():
                        connection.settimeout(1)
                        self._take(connection, pid)

    def _take(self, connection: socket.socket, pid: int) -> None:
        if connection.recv(1, socket.MSG_PEEK) == wire.DONE:
            agents.receive_greeting(connection, pid, unasked=True)
            return
        request, proofs, _, _ = socket.recv_fds(connection, 64, 1)
        try:
            wanted = request.removeprefix(wire.HELLO).strip()
            session = agents.known(int(wanted)) if wanted.isdigit() else None
            if session and session.is_current and (pid in self._deputies or _may_read(proofs, session)):
                socket.send_fds(connection, [session.greeting], list(session.descriptors.values()))
        finally:
            for proof in proofs:
                os.close(proof)
        if request == wire.DEPUTY and len(self._deputies) < _MOST_DEPUTIES:
            self._start_deputy(connection)

    def _start_deputy(self, connection: socket.socket) -> None:
        """A process of its own, so that no visitor can hold up the watch. It ends with the connection."""
        connection.sendall(wire.DONE)
        connection.setblocking(True)
        deputy = subprocess.Popen(
            [sys.executable, "-m", "hangdoc", "deputy", str(self._pid)],
            stdin=connection.fileno(),
            stdout=connection.fileno(),
            stderr=None if os.environ.get("HANGDOC_DEBUG") else subprocess.DEVNULL,
            cwd="/",  # not the job's folder, whose modules would come first
            env={**os.environ, "PYTHONPATH": os.pathsep.join([*sys.path[1:], str(Path(hangdoc.__file__).parents[1])])},
            start_new_session=True,
        )
        self._deputies[deputy.pid] = deputy
        threading.Thread(target=self._outlive, args=(deputy,), daemon=True).start()

    def _outlive(self, deputy: subprocess.Popen[bytes]) -> None:
        deputy.wait()
        del self._deputies[deputy.pid]


def _may_read(proofs: list[int], session: agents.Session) -> bool:
    """The kernel has let the visitor open that same memory. A descriptor of the mere path raises here."""
    memory = session.descriptors.get("memory")
    return memory is not None and any(
        os.path.sameopenfile(proof, memory) and os.pread(proof, 1, session.thread_state) for proof in proofs
    )
