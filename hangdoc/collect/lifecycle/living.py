"""Fills each living rank's `life`."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.lifecycle import connections, lingerers, stops, tracebacks
from hangdoc.collect.memory.errors import ErrorReader
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.stacks.pyspy import Dump, SpyThread
from hangdoc.collect.system import deadline, procfs, tcp
from hangdoc.collect.system.files import read_end
from hangdoc.evidence.lifecycle import Error, Life

SECONDS = 4.0
_NCCL_SETTINGS = ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME", "NCCL_DEBUG")


def add_lives(job: Job, readers: list[RankReader], tables: tcp.Tables, library: SourceLibrary) -> list[str]:
    """Gives the addresses of the job's other hosts, if its connections leave no doubt."""
    pids = [reader.pid for reader in readers]
    of_the_job = [*pids, *(launcher.pid for launcher in job.launchers)]
    by_pid = deadline.within(SECONDS, lambda: connections.of_ranks(pids, tables)) or {}
    any_unanswered = any(each.unanswered for each in by_pid.values())
    lives = deadline.each(partial(_life, library, tables, of_the_job), readers, SECONDS + 0.2 * len(readers))
    for reader, life in zip(readers, lives, strict=True):
        reader.rank.life = life
        if life and reader.pid in by_pid:
            found = by_pid[reader.pid]
            life.unanswered = found.unanswered
            # Another host's connection to this one may be the one without an answer.
            addresses = (found.inward if any_unanswered else set()) | (found.outward if job.is_a_part else set())
            life.addresses = sorted(addresses)
    peers = {address for each in by_pid.values() for address in each.peers}
    is_complete = job.is_a_part and (len(peers) + 1) * len(job.members) == job.world_size
    return sorted(peers) if is_complete else []


def _life(library: SourceLibrary, tables: tcp.Tables, of_the_job: list[int], reader: RankReader) -> Life:
    life = Life(stop=stops.stop(reader.pid), reads_input=stops.reads_input(reader.pid))
    dump = reader.dump
    if dump is None or dump.main is None:
        return life
    with reader.heap() as heap:
        if not heap.is_open:
            return life
        modules = reader.modules(heap)
        life.error = _error(heap, modules.sys_dict, dump.main, reader, library)
        life.script_ended = _script_ended(heap, modules, dump.main, life.error)
        life.lingerers = lingerers.find(heap, modules, reader, library)
        life.meeting = connections.meeting(heap, modules, dump)
        if reader.rank.uses_cuda:
            life.nccl_settings = [name for name, value in modules.environment(*_NCCL_SETTINGS).items() if value != "0"]
    if life.meeting and life.meeting.port:
        connections.add_store(life.meeting, reader.pid, tables, of_the_job)
    return life


def _script_ended(heap: Heap, modules: Modules, main: SpyThread, error: Error | None) -> bool:
    """An exit handler has no frame beneath it that says so. But threading has by then been shut down."""
    if main.frames and main.frames[-1].function in ("<module>", "_run_module_as_main"):
        return False
    with suppress(BadRead, KeyError):
        return bool(heap.integer(modules.globals_of("threading")["_SHUTTING_DOWN"]))
    return error is not None and error.state == "escaped"  # threading need not have been imported


def _error(
    heap: Heap, sys_dict: int | None, main: SpyThread, reader: RankReader, library: SourceLibrary
) -> Error | None:
    assert reader.dump
    if not (reader.dump.python and reader.dump.interpreter and main.thread_id):
        return None
    errors = ErrorReader(heap, reader.dump.python)
    if raised := errors.being_handled(reader.dump.interpreter, main.thread_id):
        return tracebacks.keep(raised, reader, library, "handled")
    with suppress(BadRead, KeyError):
        if sys_dict and (raised := errors.read(heap.mapping(sys_dict)["last_value"])):
            return tracebacks.keep(raised, reader, library, "escaped")
    return _left_for_the_parent(heap, reader.dump, reader, library)


def _left_for_the_parent(heap: Heap, dump: Dump, reader: RankReader, library: SourceLibrary) -> Error | None:
    """torch.multiprocessing writes a rank's traceback to a file, which the parent reads only once the rank has gone."""
    with suppress(BadRead, KeyError, IndexError):
        if (started := dump.main_frame("_bootstrap")) and heap.integer(started.addresses["exitcode"]):
            file = heap.text(heap.sequence(heap.follow(started.addresses["self"], "_args"))[-1])
            # A pickled string holds its text as it is, so nothing is unpickled.
            text = read_end(procfs.reach(reader.pid, file)) if "pytorch-errorfile" in file else ""
            if raised := tracebacks.last_in(text.splitlines()):
                return tracebacks.keep(raised, reader, library, "escaped")
    return None
