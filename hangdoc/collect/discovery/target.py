"""From whatever PID the user has, or none, to one job."""

from __future__ import annotations

import os
import re

from hangdoc.collect.discovery import access, engines, environment, lightning, ray, retitled, servers, spawn, strays
from hangdoc.collect.discovery.job import Job, Member
from hangdoc.collect.discovery.markers import SRUN_PORT, markers
from hangdoc.collect.discovery.table import Process, Table, scan
from hangdoc.collect.system import procfs, tcp
from hangdoc.errors import CannotLook, NoRanksYet

_LIST_JOBS = "Run `hangdoc dump` with no PID to find your job."
_SCRIPT_RUNNERS = {"sh", "bash", "dash", "zsh", "ksh", "fish", "make", "uv", "pixi", "timeout", "time", "hangdoc"}
# With one process to start, these start it themselves, and give it no rank.
_FRONT_ENDS = re.compile(r"swift(\.cli\.main)?|accelerate(-launch|\.commands\.\w+)?")


def find_job(pid: int | None, all_ranks: bool) -> Job:
    found = _worth_a_look(_candidates(scan(), pid, all_ranks))
    found = found[:1] if _are_replicas(found) and all(map(_is_idle_or_a_driver, found)) else found
    if len(found) > 1:
        raise _several(found, pid)
    active = ray.without_idle_members(found[0]) if found[0].is_a_driver else found[0]
    return active if active.members else found[0]


def find_jobs_to_watch(pid: int | None) -> list[Job]:
    """One job, or the worker groups of one Ray driver and that driver."""
    jobs = _candidates(scan(), pid, all_ranks=True)
    first, *others = found = _worth_a_look(jobs)
    if first.engine and (driver := next((job for job in jobs if job.is_a_driver), None)):
        first = driver  # whose search finds its engines again
    elif _are_replicas(found):
        return [job for job in jobs if _are_replicas([first, job])]
    elif not all(first.shares_a_driver(job) or job.engine for job in others):
        raise _several(found, pid)
    return [job for job in jobs if job is first or job.shares_a_driver(first)]


def _are_replicas(jobs: list[Job]) -> bool:
    fronts = {job.engine.front if job.engine else None for job in jobs}
    return len(fronts) == 1 and None not in fronts


def _candidates(table: Table, pid: int | None, all_ranks: bool) -> list[Job]:
    """At least one."""
    if pid is None:
        if jobs := _jobs_of_the_user(table):
            return jobs
        raise why_no_job(table)
    target = _process(table, pid)
    relatives = [*target.ancestors(), target, *target.descendants()]
    if (jobs := engines.around(target)) and not any(_member_at(job, target) for job in jobs):
        return jobs
    jobs = jobs or _jobs(table, relatives)
    if not all_ranks:  # a script that has an engine may be stuck in code of its own
        jobs = [job for job in jobs if not _idles_beneath_a_script(job, target)]
    for job in jobs:
        if job.is_a_driver or not (member := _member_at(job, target)):
            continue
        if all_ranks or len(job.members) == 1 or target in job.launchers:  # Lightning's first rank is both
            siblings = [other for other in jobs if other.shares_a_driver(job)]
            return siblings if siblings and all(map(_is_idle_or_a_driver, siblings)) else [job]
        return [Job([member], job.world_size, only_rank_asked_for=True, ray=job.ray, engine=job.engine)]
    family = relatives[relatives.index(target) :]
    if not all_ranks and any(job.ray and target in job.ray.processes and target is not job.ray.driver for job in jobs):
        jobs = [job for job in jobs if job.ray is None]  # a worker that is no rank stands for itself
    found = _beneath(jobs, family) or _fed_by(table, target) or _started_by_srun(jobs, target)
    return found or _entered_beside(table, target) or [_single_process(target)]


def _idles_beneath_a_script(job: Job, script: Process) -> bool:
    return job.engine is not None and job.engine.is_idle and job.engine.front is script and not job.engine.serves


def _is_idle_or_a_driver(job: Job) -> bool:
    return job.is_a_driver or any(part.is_idle for part in (job.ray, job.engine) if part)


def _worth_a_look(jobs: list[Job]) -> list[Job]:
    """Idle worker groups are normal. Their driver counts only if nothing else is at work."""
    active = [job for job in jobs if not _is_idle_or_a_driver(job)]
    active = [job for job in active if not job.engine] or active  # a trainer's wait is followed into its engine
    drivers = [job for job in jobs if job.is_a_driver and not any(_works_for(each, job) for each in active)]
    # Tools such as SkyPilot run any command in a Ray task. Their driver has no group, and is of no interest.
    leaders = [job for job in drivers if job.ray and job.ray.view.other_groups]
    found = active + leaders or drivers or jobs
    return (servers.without_servers(found) or found) if len(found) > 1 else found


def _works_for(job: Job, driver: Job) -> bool:
    return driver.shares_a_driver(job) or job.members[0].process in engines.beneath_its_actors(driver)


def find_process(pid: int) -> Process:
    return _process(scan(), pid)


def jobs_among(table: Table, family: list[Process]) -> list[Job]:
    """Those with a rank among these processes, or that an srun among them started on this host."""
    jobs = _jobs(table, family)
    handed_on = [job for process in family if process.program == "srun" for job in _started_by_srun(jobs, process)]
    beneath = _beneath(jobs, family)
    return beneath + [job for job in handed_on if job not in beneath]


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
    jobs = lightning.with_lightnings_jobs(environment.find(table), table)
    jobs = ray.with_rays_jobs(strays.reunited(jobs), table, possible_parents)
    jobs = engines.with_engines(jobs, possible_parents)
    # Ranks of a real job fork workers, and need no probing. A lone "rank" per host may be a script that spawns.
    settled = {
        process.pid
        for job in jobs
        if len(job.members) > 1 and not job.is_a_driver
        for member in job.members
        for process in (member.process, *member.process.descendants())
    }
    launchers = {launcher.pid for job in jobs for launcher in job.launchers}
    for parent in possible_parents:
        if parent.pid in settled or parent.pid in launchers:
            continue
        if job := environment.unmarked_job(parent) if parent.is_launcher else spawn.find(parent):
            jobs = [other for other in jobs if not _gives_way(other, job, parent)] + [job]
            settled.update(process.pid for process in parent.descendants())
    return jobs


def _gives_way(other: Job, job: Job, parent: Process) -> bool:
    """A spawned rank sets RANK for itself, and the programs that it then runs look like ranks of another job."""
    if other.is_a_driver or other.engine:
        return False
    if other.members[0].process is parent:
        return True
    helpers = {process.pid for member in job.members for process in member.process.descendants()}
    has_launcher = any(launcher.is_launcher for launcher in other.launchers)
    return not has_launcher and all(member.process.pid in helpers for member in other.members)


def all_jobs(table: Table) -> list[Job]:
    """Those that have ranks. An engine counts only where nothing trains."""
    jobs = [job for job in _jobs_of_the_user(table) if not job.is_a_driver]
    return [job for job in jobs if not job.engine] or jobs


def _jobs_of_the_user(table: Table) -> list[Job]:
    ours = [process for process in table.by_pid.values() if process.environment is not None]
    jobs = _jobs(table, ours)
    # Every process in an interactive Slurm step is rank 0 of 1.
    real = [job for job in jobs if job.world_size != 1 or job.ray or job.engine]
    return real if any(not job.engine for job in real) else jobs


def why_no_job(table: Table) -> CannotLook:
    launchers = [process for process in table.by_pid.values() if process.is_launcher and process.is_python]
    if starting := [launcher for launcher in launchers if launcher.environment is not None]:
        return _no_ranks_yet(starting[0])
    if launchers:
        return _refused(launchers[0])
    return CannotLook(
        "Found no distributed job on this machine.",
        "Run hangdoc where its ranks run, inside their container, or reach them with --slurm JOBID or --hosts. "
        "For any other Python process, give its PID: hangdoc dump PID",
    )


def _several(jobs: list[Job], pid: int | None) -> CannotLook:
    cause = f"There are {len(jobs)} jobs {'on this machine' if pid is None else f'beneath process {pid}'}."
    rows = [f"  hangdoc dump {job.handle} --all-ranks    # {job.program}, {_described(job)}" for job in jobs]
    return CannotLook(cause, "\n".join(["Choose one:", *rows]))


def _described(job: Job) -> str:
    ranks = f"{len(job.members)} rank{'s' if len(job.members) > 1 else ''} here"
    if job.ray is None:
        return ranks
    of_whom = f" of driver {job.ray.driver.pid}" if job.ray.driver else ""
    return "a Ray driver" if job.is_a_driver else f"a Ray worker group{of_whom}, {ranks}"


def _member_at(job: Job, target: Process) -> Member | None:
    """The rank that `target` is, or is a worker of, or is the wrapper script of."""
    launchers = {launcher.pid for launcher in job.launchers}
    downwards = target.descendants() if target.stat.parent in launchers and not job.engine else ()
    by_pid = {member.process.pid: member for member in job.members}
    return next((by_pid[each.pid] for each in (target, *downwards, *target.ancestors()) if each.pid in by_pid), None)


def _beneath(jobs: list[Job], processes: list[Process]) -> list[Job]:
    """Ray's jobs go with their driver, wherever their workers are. Another driver may be using the same raylet."""
    family = set(processes)
    has_a_driver = any(job.ray and job.ray.driver in family for job in jobs)
    family.update(*(engines.beneath_its_actors(job) for job in jobs if job.ray and job.ray.driver in family))

    def is_beneath(job: Job) -> bool:
        if job.ray is None:
            return any(member.process in family for member in job.members)
        return job.ray.driver in family if has_a_driver else not family.isdisjoint(job.ray.processes)

    return list(filter(is_beneath, jobs))


def _fed_by(table: Table, reader: Process) -> list[Job]:
    """After `job | tee log &` the shell gives tee's PID. Only the pipes' names are read, never the pipes."""
    upstream = _writers_upstream(table, reader)
    family = [process for writer in upstream for process in (writer, *writer.descendants())]
    jobs = _jobs(table, family) if family else []
    return _beneath(jobs, family) or [job for writer in upstream for job in _started_by_srun(jobs, writer)]


def _entered_beside(table: Table, first: Process) -> list[Job]:
    """A container's PID is that of its first process. What `docker exec` starts does not descend from that."""
    if procfs.own_pid(first.pid) != 1 or (namespace := procfs.link(first.pid, "ns/pid")) is None:
        return []
    family = [process for process in table.by_pid.values() if procfs.link(process.pid, "ns/pid") == namespace]
    return _beneath(_jobs(table, family), family)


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
    sruns, tables = (each for each in (target, *target.descendants()) if each.program == "srun"), tcp.Tables()
    ports = {str(entry.local[1]) for srun in sruns for entry in tables.of(srun.pid) if entry.state == tcp.LISTENING}
    return [job for job in jobs if (job.members[0].process.environment or {}).get(SRUN_PORT) in ports]


def _single_process(target: Process) -> Job:
    """No rank was found. A Python process that no launcher started is still worth a look."""
    if target.environment is None and procfs.owner(target.pid) != os.geteuid():
        raise _refused(target)
    target = _behind_front_end(target)
    family = [target, *target.descendants()]
    if launcher := next((process for process in family if process.is_launcher), None):
        raise _no_ranks_yet(launcher)
    if target.is_python or procfs.has_library(target.pid, "libpython"):
        return Job([Member(None, target)], None)
    cause = f"Process {target.pid} ({target.stat.name}) is not Python, and no rank of a job runs beneath it."
    remedy = f"Give the PID of the job's launcher or of a rank. {_LIST_JOBS}"
    runs_a_script = os.path.basename(procfs.link(target.pid, "exe") or "") in _SCRIPT_RUNNERS
    if runs_a_script or target.program in _SCRIPT_RUNNERS:
        raise NoRanksYet(cause, remedy, target.pid)
    raise CannotLook(cause, remedy)


def _behind_front_end(target: Process) -> Process:
    for process in (target, *target.descendants()):
        if process.is_python and _FRONT_ENDS.fullmatch(process.program):
            scripts = [each for each in process.children if each.is_python and not each.stat.forked]
            # `python -c` is a helper, as for multiprocessing.
            scripts = [each for each in scripts if each.program != "python" and not each.is_launcher]
            if len(scripts) == 1 and not markers(scripts[0].environment):
                return scripts[0]
    return target


def _refused(process: Process) -> CannotLook:
    cause, remedy = access.refusal(process.pid)
    return CannotLook(f"Cannot read process {process.pid} ({process.program}): {cause}.", remedy)


def _no_ranks_yet(launcher: Process) -> CannotLook:
    if not launcher.is_python:
        return NoRanksYet(
            f"No rank of {launcher.program} (process {launcher.pid}) runs on this machine.",
            "If the job is still starting, try again. If its ranks are on other hosts, add --slurm JOBID or --hosts.",
            launcher.pid,
        )
    return NoRanksYet(
        f"{launcher.program} (process {launcher.pid}) has not started its ranks.",
        f"Try again in a moment, or wait for them: hangdoc watch {launcher.pid}\n"
        "If this lasts, it is waiting for other hosts to join: check the number of nodes and the master address.",
        launcher.pid,
    )
