"""From whatever PID the user has, or none, to one job."""

from __future__ import annotations

import os
from contextlib import suppress

import psutil

from hangdoc.collect import access, procfs
from hangdoc.collect.discovery import environment, retitled, spawn
from hangdoc.collect.discovery.job import Job, Member
from hangdoc.collect.discovery.markers import SRUN_PORT
from hangdoc.collect.discovery.table import Process, Table, scan
from hangdoc.errors import CannotLook, NoRanksYet

_LIST_JOBS = "Run `hangdoc dump` with no PID to find your job."


def find_job(pid: int | None, all_ranks: bool) -> Job:
    table = scan()
    if pid is None:
        return _only_job(table)
    target = _process(table, pid)
    relatives = [*table.ancestors(target), target, *target.descendants()]
    jobs = _jobs(table, relatives)
    for job in jobs:
        if member := _member_at(table, job, target):
            return (
                job if all_ranks or len(job.members) == 1 else Job([member], job.world_size, only_rank_asked_for=True)
            )
    found = (
        _beneath(jobs, relatives[relatives.index(target) :]) or _fed_by(table, target) or _started_by_srun(jobs, target)
    )
    if len(found) > 1:
        raise _several(found, f"There are {len(found)} jobs beneath process {pid}.")
    return found[0] if found else _single_process(target)


def _process(table: Table, pid: int) -> Process:
    target = table.by_pid.get(pid)
    if target is None and (group := procfs.status(pid).get("Tgid")):  # the id of a thread, as htop shows them
        target = table.by_pid.get(int(group))
    if target is None:
        raise CannotLook(
            f"There is no process {pid} here.",
            f"{_LIST_JOBS} If it runs in a container or on another host, run hangdoc there.",
        )
    if target.stat.ended:
        raise CannotLook(f"Process {pid} has already ended.", "The job's own log says why.")
    return target


def _jobs(table: Table, possible_parents: list[Process]) -> list[Job]:
    retitled.restore_environments(possible_parents)
    jobs = environment.find(table)
    # Ranks of a real job fork workers, and need no probing. A lone "rank" per host may be a script that spawns.
    settled = {
        process.pid
        for job in jobs
        if len(job.members) > 1
        for member in job.members
        for process in (member.process, *member.process.descendants())
    }
    launchers = {launcher.pid for job in jobs for launcher in job.launchers}
    for parent in possible_parents:
        if parent.pid in settled or parent.pid in launchers:
            continue
        if job := environment.unmarked_job(parent) if parent.is_launcher else spawn.find(parent):
            jobs = [other for other in jobs if other.members[0].process is not parent] + [job]
            settled.update(process.pid for process in parent.descendants())
    return jobs


def _only_job(table: Table) -> Job:
    ours = [process for process in table.by_pid.values() if process.environment is not None]
    jobs = _jobs(table, ours)
    # Every process in an interactive Slurm step is rank 0 of 1.
    jobs = [job for job in jobs if job.world_size != 1] or jobs
    if len(jobs) > 1:
        raise _several(jobs, f"There are {len(jobs)} jobs on this machine.")
    if jobs:
        return jobs[0]
    launchers = [process for process in table.by_pid.values() if process.is_launcher and process.is_python]
    if starting := [launcher for launcher in launchers if launcher.environment is not None]:
        raise _no_ranks_yet(starting[0])
    if launchers:
        raise _refused(launchers[0])
    raise CannotLook(
        "Found no distributed job on this machine.",
        "Run hangdoc on a host where its ranks run, and inside their container. "
        "For any other Python process, give its PID: hangdoc dump PID",
    )


def _several(jobs: list[Job], cause: str) -> CannotLook:
    rows = [
        f"  hangdoc dump {job.handle} --all-ranks    # {job.program}, "
        f"{len(job.members)} rank{'s' if len(job.members) > 1 else ''} here"
        for job in jobs
    ]
    return CannotLook(cause, "\n".join(["Choose one:", *rows]))


def _member_at(table: Table, job: Job, target: Process) -> Member | None:
    """The rank that `target` is, or is a worker of, or is the wrapper script of."""
    upwards = {target.pid, *(ancestor.pid for ancestor in table.ancestors(target))}
    launchers = {launcher.pid for launcher in job.launchers}
    downwards = {process.pid for process in target.descendants()} if target.stat.parent in launchers else set()
    return next((member for member in job.members if member.process.pid in upwards | downwards), None)


def _beneath(jobs: list[Job], processes: list[Process]) -> list[Job]:
    pids = {process.pid for process in processes}
    return [job for job in jobs if any(member.process.pid in pids for member in job.members)]


def _fed_by(table: Table, reader: Process) -> list[Job]:
    """After `job | tee log &` the shell gives tee's PID. Only the pipes' names are read, never the pipes."""
    upstream = _writers_upstream(table, reader)
    family = [process for writer in upstream for process in (writer, *writer.descendants())]
    jobs = _jobs(table, family) if family else []
    return _beneath(jobs, family) or [job for writer in upstream for job in _started_by_srun(jobs, writer)]


def _writers_upstream(table: Table, reader: Process) -> list[Process]:
    writers: dict[str, list[Process]] = {}
    for process in table.by_pid.values():
        for output in {procfs.link(process.pid, "fd/1"), procfs.link(process.pid, "fd/2")}:
            if output and output.startswith("pipe:"):
                writers.setdefault(output, []).append(process)
    chain = [reader]
    for process in chain:
        chain += writers.pop(procfs.link(process.pid, "fd/0") or "", [])
    return chain[1:]


def _started_by_srun(jobs: list[Job], target: Process) -> list[Job]:
    """srun's tasks descend from slurmstepd. They are told a port on which their srun listens."""
    ports = set()
    for process in (target, *target.descendants()):
        if process.program == "srun":
            with suppress(psutil.Error):
                listening = [entry for entry in psutil.net_connections("tcp") if entry.pid == process.pid]
                ports |= {str(entry.laddr.port) for entry in listening if entry.status == "LISTEN" and entry.laddr}
    return [job for job in jobs if (job.members[0].process.environment or {}).get(SRUN_PORT) in ports]


def _single_process(target: Process) -> Job:
    """No rank was found. A Python process that no launcher started is still worth a look."""
    if target.environment is None and access.owner(target.pid) != os.geteuid():
        raise _refused(target)
    family = [target, *target.descendants()]
    if launcher := next((process for process in family if process.is_launcher), None):
        raise _no_ranks_yet(launcher)
    if target.is_python or procfs.has_library(target.pid, "libpython"):
        return Job([Member(None, target)], None)
    raise CannotLook(
        f"Process {target.pid} ({target.stat.name}) is not Python, and no rank of a job runs beneath it.",
        f"Give the PID of the job's launcher or of a rank. {_LIST_JOBS}",
    )


def _refused(process: Process) -> CannotLook:
    cause, remedy = access.refusal(process.pid)
    return CannotLook(f"Cannot read process {process.pid} ({process.program}): {cause}.", remedy)


def _no_ranks_yet(launcher: Process) -> CannotLook:
    if not launcher.is_python:
        return NoRanksYet(
            f"No rank of {launcher.program} (process {launcher.pid}) runs on this machine.",
            "If the job is still starting, try again. If its ranks are on other hosts, run hangdoc on one of them.",
        )
    return NoRanksYet(
        f"{launcher.program} (process {launcher.pid}) has not started its ranks.",
        f"Try again in a moment, or wait for them: hangdoc watch {launcher.pid}\n"
        "If this lasts, it is waiting for other hosts to join: check the number of nodes and the master address.",
    )
