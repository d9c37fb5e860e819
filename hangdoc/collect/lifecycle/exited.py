"""What is left of the ranks that no longer run: a zombie, forked children, a traceback."""

from __future__ import annotations

import json
import os
from contextlib import suppress

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.markers import markers, number
from hangdoc.collect.lifecycle import tracebacks
from hangdoc.collect.memory.errors import Raised
from hangdoc.collect.rank import RankReader
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.system import cgroups, procfs, tcp
from hangdoc.collect.system.files import read_end
from hangdoc.evidence.lifecycle import ExitedRank, Process

_MAX_RANKS = 16
_MAX_LOGS = 6


def find(
    job: Job, dead: set[int], readers: list[RankReader], tables: tcp.Tables, library: SourceLibrary
) -> list[ExitedRank]:
    """`readers` has those that have ended too. A rank that was out of sight is here if its remains are."""
    living = [reader for reader in readers if not reader.ended]
    numbers = {reader.rank.rank for reader in living}
    absent = set(range(job.world_size or 0)) - numbers
    if not living or not absent or None in numbers or job.only_rank_asked_for:
        return []
    heirs = _heirs(living, tables, absent, dead)
    zombies = _zombies(job)
    # By hand or from a shell, nothing says which ranks were started here. But a loopback address rules out other hosts.
    left_zombies = absent if job.is_on_one_host and len(zombies) == len(absent) else set()
    ranks = sorted(dead | heirs.keys() | left_zombies)
    pids = {reader.rank.rank: reader.pid for reader in readers if reader.ended}
    if len(zombies) == len(ranks):  # launchers start ranks in order
        pids = {**dict(zip(ranks, zombies, strict=True)), **pids}
    found = []
    for rank in ranks[:_MAX_RANKS]:
        gone = ExitedRank(
            rank, pids.get(rank), heirs=[Process(pid, procfs.program(pid)) for pid in heirs.get(rank, [])]
        )
        if gone.pid in zombies and not procfs.is_closed(gone.pid):  # else the kernel shows 0, whatever it was
            gone.signal = procfs.signal_name(zombies[gone.pid] & 0x7F)
            gone.exit_code = None if gone.signal else zombies[gone.pid] >> 8
        if gone.signal == "SIGKILL" or gone.pid not in zombies:
            gone.oom_kills = cgroups.oom_kills(living[0].pid)
        if gone.exit_code != 0 and gone.signal != "SIGKILL" and (written := _last_error(gone, job, living, len(ranks))):
            gone.error = tracebacks.keep(written[0], living[0], library, "written", written[1])
        found.append(gone)
    return found


def _zombies(job: Job) -> dict[int, int]:
    """The wait status of each, oldest first. A zombie has no environment, but keeps its name."""
    names = {member.process.stat.name for member in job.members}
    parents = {member.process.stat.parent for member in job.members} & {launcher.pid for launcher in job.launchers}
    family = procfs.descendants(parents - {1}, stop_at={member.process.pid for member in job.members})
    ended = [(pid, stat) for pid, stat in family.items() if stat.ended and stat.parent in parents]
    ended.sort(key=lambda entry: (entry[1].start_ticks, entry[0]))
    return {pid: stat.exit_status for pid, stat in ended if stat.name in names}


def _heirs(living: list[RankReader], tables: tcp.Tables, absent: set[int], dead: set[int]) -> dict[int, list[int]]:
    """Forked processes outside every rank that hold the far end of a rank's connection."""
    pids = [reader.pid for reader in living]
    own = {entry for pid in pids for entry in tables.of(pid)}
    ends = {(entry.remote, entry.local) for entry in own if entry.state == tcp.ESTABLISHED}
    far = {entry.inode for entry in tables.around(pids[0]) if (entry.local, entry.remote) in ends and entry not in own}
    stats = {pid: stat for pid in (procfs.pids() if far else []) if (stat := procfs.read_stat(pid))}
    family = {*pids, *procfs.descendants(pids), *(stats[pid].parent for pid in pids if pid in stats)}
    orphans = [pid for pid, stat in stats.items() if stat.forked and pid not in family and _is_adopted(stat, stats)]
    found: dict[int, list[int]] = {}
    for pid in tcp.holders(far, orphans):
        marked = next((marker.rank for marker in markers(procfs.environment(pid)) if marker.rank in absent), None)
        if marked is not None or len(dead) == 1:
            found.setdefault(min(dead) if marked is None else marked, []).append(pid)
    return found


def _is_adopted(child: procfs.Stat, stats: dict[int, procfs.Stat]) -> bool:
    """A child of a living rank that hangdoc cannot read is no heir."""
    return child.parent not in stats or child.parent == 1 or stats[child.parent].session != child.session


def _last_error(gone: ExitedRank, job: Job, living: list[RankReader], count: int) -> tuple[Raised, str] | None:
    logs: dict[str, str] = {}
    if folder := _torchrun_folder(living[0], gone.rank):
        reached = procfs.reach(living[0].pid, folder)
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            recorded = json.loads(read_end(f"{reached}/error.json"))["message"]["extraInfo"]["py_callstack"]
            if raised := tracebacks.last_in(recorded.splitlines()):
                return raised, f"{folder}/error.json"
        logs[f"{folder}/stderr.log"] = f"{reached}/stderr.log"
    writers = [heir.pid for heir in gone.heirs] + [launcher.pid for launcher in job.launchers]
    for pid in writers + [reader.pid for reader in living]:
        for entry in ("fd/2", "fd/1"):
            if (name := procfs.link(pid, entry) or "").startswith("/") and not name.startswith("/dev/"):
                logs.setdefault(name, procfs.through(pid, entry))
    numbers = {reader.rank.rank for reader in living}
    for name, path in list(logs.items())[:_MAX_LOGS]:
        log = read_end(path)
        if raised := tracebacks.of_rank(log, gone.rank, numbers) or (tracebacks.last_word(log) if count == 1 else None):
            return raised, name
    return None


def _torchrun_folder(sibling: RankReader, rank: int) -> str | None:
    """Each rank has one beside the others', named by its local rank."""
    given = procfs.environment(sibling.pid) or {}
    file, local_rank = given.get("TORCHELASTIC_ERROR_FILE"), number(given, "LOCAL_RANK")
    if not file or local_rank is None or sibling.rank.rank is None:
        return None
    attempt = os.path.dirname(os.path.dirname(sibling.absolute(file)))
    return f"{attempt}/{local_rank + rank - sibling.rank.rank}"
