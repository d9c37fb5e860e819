"""The servers that this hangdoc knows of: named with --also, or met behind a rank's socket. None is a rank."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.markers import markers
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.system import procfs
from hangdoc.errors import CannotLook

_WHICH_PID = "Give --also the PID of a server that the job waits for, as `ss -lptx` lists them."

Known = tuple[dict[int, int], dict[int, int], dict[int, int]]

# Start times by PID. They hold for every job that this hangdoc looks at.
_named: dict[int, int] = {}
_serving: dict[int, int] = {}
_kept: dict[int, int] = {}  # the topmost process of each one that was met


def name(pids: Iterable[int], job: int | None = None) -> None:
    """For --also. `job` is the PID that the job was given by."""
    for given in pids:
        if given == job:
            raise CannotLook(f"--also {given}: that is the job itself.", _WHICH_PID)
        pid = int(procfs.status(given).get("Tgid", given))  # htop shows the ids of threads
        if (stat := procfs.read_stat(pid)) is None:
            raise CannotLook(f"--also {given}: there is no such process here.", _WHICH_PID)
        if stat.ended:
            raise CannotLook(f"--also {given}: that process has already ended.", "Its own log says why.")
        if pid == os.getpid() or pid == 1:
            raise CannotLook(f"--also {given}: that is {'init' if pid == 1 else 'hangdoc itself'}.", _WHICH_PID)
        if procfs.owner(pid) != os.geteuid() and procfs.is_closed(pid):
            raise CannotLook(
                f"--also {given}: that process is another user's.", "Run hangdoc as that user, or as root."
            )
        _named[pid] = stat.start_ticks


def all_known() -> Known:
    """For another process of ours that looks at the same job."""
    return _living(_named), _living(_serving), _living(_kept)


def learn(more: Known) -> None:
    for ours, theirs in zip((_named, _serving, _kept), more, strict=True):
        ours.update(theirs)


def named() -> list[int]:
    return list(_living(_named))


def require_none_named(of_the_job: Container[int]) -> None:
    if wrong := [pid for pid in named() if pid in of_the_job]:
        raise CannotLook(f"--also {wrong[0]}: that is a rank or the launcher of the job itself.", _WHICH_PID)


def note_serving(pid: int, stat: procfs.Stat) -> None:
    _serving[pid] = stat.start_ticks


def keep(pid: int, stat: procfs.Stat, ranks: Container[int], above: Container[int]) -> None:
    """With the master that started this worker, and its wrapper: their end would be its own.

    Not what started the job, nor what a rank has started with multiprocessing. Those are the job.
    """
    while pid not in above and (parent := procfs.read_stat(stat.parent)):
        is_a_worker = stat.forked or procfs.is_spawned(pid)
        if stat.parent in ranks and is_a_worker:
            return
        is_topmost = stat.parent in ranks or stat.parent in above
        if is_topmost or not (is_a_worker or len(procfs.descendants([stat.parent], stop_at=[pid])) == 1):
            _kept[pid] = stat.start_ticks
            return
        pid, stat = stat.parent, parent


def met() -> dict[int, int]:
    """The topmost process of each that a rank was seen to wait for."""
    return _living(_kept)


def spared(job: list[Process]) -> set[int]:
    """Those named with --also, which no end of a job may touch, and all beneath them that is not the job."""
    own = {process.pid for process in job}
    tops = _living(_named).keys() - own
    return {*tops, *procfs.descendants(tops, stop_at=own)} - own


def _living(known: dict[int, int]) -> dict[int, int]:
    """Forgets the others, so that a long watch does not grow."""
    for pid, ticks in list(known.items()):
        if not procfs.is_alive(pid, ticks):
            known.pop(pid, None)
    return dict(known)


def is_a_server(job: Job) -> bool:
    """A server can look like a job: it may have a launcher, a rank's variables, or workers that have those.

    One of Ray's actors may serve another, and its driver's job is a job all the same. So is the engine of a script or
    an actor, which may be awaited where no rank shows it.
    """
    if job.ray or (job.engine and not job.engine.stands_alone):
        return False
    serving, own = _living(_serving), [*job.own_launchers, *(member.process for member in job.members)]
    is_named = any(_named.get(each.pid) == each.stat.start_ticks for each in own)
    return is_named or any(each.pid in serving for each in (*own, *job.launchers))


def without_servers(jobs: list[Job]) -> list[Job]:
    """Also before a rank has asked it: in a pod, a server inherits the variables that are meant for the launcher."""
    inherited = markers(os.environ) if any(job.own_launchers for job in jobs) else None

    def only_inherits(job: Job) -> bool:
        is_alone = job.is_known_by_variables_alone and len(job.members) == 1
        return is_alone and bool(inherited) and markers(job.members[0].process.environment) == inherited

    return [job for job in jobs if not (is_a_server(job) or only_inherits(job))]
