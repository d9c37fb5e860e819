"""What a snapshot keeps of each rank's container."""

from __future__ import annotations

from hangdoc.collect.container.identity import identify, is_apart
from hangdoc.collect.rank import RankReader
from hangdoc.collect.system import deadline, procfs
from hangdoc.evidence.container import Container

_SECONDS = 2.0


def add_containers(readers: list[RankReader], for_a_reader_outside: bool = False) -> None:
    """Where hangdoc and its user are in the job's container themselves, there is nothing to tell."""
    hides = for_a_reader_outside and not procfs.has_the_hosts_pids()
    wanting = [reader for reader in readers if for_a_reader_outside or reader.rank.container is None]
    for reader in wanting if hides else ():  # whatever else cannot be read, its PID must not pass for the host's
        reader.rank.container = Container(pid=reader.pid, hides_host_pids=True)
    # For a rank with no state, not even /proc answers.
    wanting = [reader for reader in wanting if reader.rank.samples and reader.rank.samples[-1].state]
    found = deadline.each(lambda reader: _container(reader.pid, for_a_reader_outside, hides), wanting, _SECONDS)
    for reader, container in zip(wanting, found, strict=True):
        reader.rank.container = container or reader.rank.container


def _container(pid: int, for_a_reader_outside: bool, hides: bool) -> Container | None:
    apart = is_apart(pid)
    if not (apart or for_a_reader_outside):
        return None
    found = identify(pid)
    return Container(found.runtime, found.name, procfs.own_pid(pid), hides) if apart or hides or found.runtime else None
