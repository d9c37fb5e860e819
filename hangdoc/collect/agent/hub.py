"""The socket at which the agents beneath `hangdoc run` greet it, and a `dump` beside it gets those greetings."""

from __future__ import annotations

import os
import select
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from hangdoc import agent
from hangdoc.agent import wire
from hangdoc.collect.agent import sessions

# Descriptors in an unread greeting count against the job's own limit, so few may wait.
_BACKLOG = 128
_TIDY_SECONDS = 2.0


class Hub:
    def __init__(self) -> None:
        self._name = sessions.address_of_run(os.getpid())
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self._name}")
        self._socket.listen(_BACKLOG)
        self._taking = threading.Lock()

    def add_to(self, environment: dict[bytes, bytes]) -> None:
        boot = os.fsencode(Path(agent.__file__).with_name("boot"))
        others = [entry for entry in environment.get(b"PYTHONPATH", b"").split(b":") if entry != boot]
        environment[b"PYTHONPATH"] = b":".join([boot, *others] if others != [b""] else [boot])
        environment[wire.RUN_VARIABLE.encode()] = f"{self._name} {os.getpid()}".encode()

    def close(self) -> None:
        self._socket.close()

    def serve(self) -> None:
        sessions.ask_no_run()
        self._socket.setblocking(False)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        arrivals, tidied_at = select.poll(), 0.0
        arrivals.register(self._socket, select.POLLIN)
        while arrivals.poll():
            if time.monotonic() - tidied_at > _TIDY_SECONDS:
                tidied_at = time.monotonic()
                sessions.forget_the_ended()
            if not self.take_greetings():
                sessions.forget_the_ended()  # out of descriptors, perhaps
                time.sleep(0.1)

    def take_greetings(self) -> bool:
        """All that wait. False after an error."""
        with self._taking:
            while True:
                try:
                    connection, _ = self._socket.accept()
                except OSError as error:
                    return isinstance(error, BlockingIOError)
                with connection, suppress(OSError):
                    pid, user = sessions.peer_of(connection)
                    if user == os.geteuid():
                        connection.settimeout(1)
                        _take(connection, pid)


def _take(connection: socket.socket, pid: int) -> None:
    if connection.recv(1, socket.MSG_PEEK) == wire.DONE:
        sessions.receive_greeting(connection, pid, unasked=True)
        return
    wanted = connection.recv(64).removeprefix(wire.HELLO).strip()
    if wanted.isdigit() and (session := sessions.known(int(wanted))) and session.is_current:
        socket.send_fds(connection, [session.greeting], list(session.descriptors.values()))
