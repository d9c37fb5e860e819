"""Commands for the user. A PID means something on one host only."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.evidence.container import Container
from hangdoc.evidence.hosts import HOST_NAME, fold_hosts
from hangdoc.evidence.snapshot import Rank, Snapshot

_MOST_HOSTS = 3


def on_host(snapshot: Snapshot, host: str | None, command: str) -> str:
    """Where hangdoc knows no way to the host, it is a comment: pasted here, it would hit another process."""
    if container := _seen_from_inside(snapshot, host if snapshot.reach else None):
        return _in_container(snapshot, host, container, command)
    reach = snapshot.reach
    if reach is None:
        return command
    if reach.by == "ssh" and HOST_NAME.fullmatch(host or ""):
        return f"ssh {host} {shlex.quote(command) if '$' in command else command}"
    if reach.slurm_job is not None and HOST_NAME.fullmatch(host or ""):
        whole = f"sh -c {shlex.quote(command)}" if "$" in command else command
        return f"srun --jobid={reach.slurm_job} --overlap --gres=none -N1 -n1 -w {host} {whole}"
    return f"# on {host or 'its host'}: {command}"


def among_its_files(snapshot: Snapshot, rank: Rank, lines: list[str]) -> list[str]:
    """For commands that name a path. On the host, a container's path is another file."""
    return [_in_container(snapshot, rank.host, rank.container, line) if rank.container else line for line in lines]


def _in_container(snapshot: Snapshot, host: str | None, container: Container, command: str) -> str:
    has_an_id = container.runtime in ("docker", "podman") and re.fullmatch("[0-9a-f]{12}", container.name or "")
    if has_an_id and not snapshot.reach:
        # Many an image has `kill` only in its shell.
        return f"{container.runtime} exec -u 0 {container.name} sh -c {shlex.quote(command)}"
    return f"# in the job's container{f' on {host}' if snapshot.reach and host else ''}: {command}"


def is_from_inside(snapshot: Snapshot) -> bool:
    """Its PIDs are a container's, and its reader is outside."""
    return _seen_from_inside(snapshot, None) is not None


def _seen_from_inside(snapshot: Snapshot, host: str | None) -> Container | None:
    containers = (rank.container for rank in snapshot.ranks if host in (None, rank.host))
    return next((container for container in containers if container and container.hides_host_pids), None)


def signalling(snapshot: Snapshot, command: str, processes: Iterable[tuple[str | None, int | None]]) -> list[str]:
    """`command` with the PIDs, a line for each host."""
    by_host = by_key((host if snapshot.reach else None, str(pid)) for host, pid in processes if pid)
    lines = [on_host(snapshot, host, f"{command} {' '.join(pids)}") for host, pids in by_host.items()]
    return lines[:_MOST_HOSTS] + ["# and likewise on the other hosts: --json lists the PIDs"] * (
        len(lines) > _MOST_HOSTS
    )


def target(snapshot: Snapshot, whole_job: bool = False) -> str | None:
    """What follows `hangdoc dump` or `watch` to look at this job again."""
    if is_from_inside(snapshot):
        return f"PID_ON_THE_HOST{' --all-ranks' * whole_job}"
    if reach := snapshot.reach:
        return reach.options or f"--hosts {_quoted(rank.host or '' for rank in snapshot.ranks)}"
    pid = snapshot.ranks[0].pid
    return (pid and f"{pid}{' --all-ranks' * whole_job}") or None


def looking_at(snapshot: Snapshot, arguments: str) -> str:
    """For arguments with one of the snapshot's PIDs."""
    return (
        f"in the container, give the one file {arguments}" if is_from_inside(snapshot) else f"hangdoc dump {arguments}"
    )


def to_see_the_rest(snapshot: Snapshot) -> str:
    if is_from_inside(snapshot):
        return "take a snapshot in each container, and give them all to hangdoc analyze"
    if snapshot.job and snapshot.job.slurm_job is not None:
        return f"hangdoc dump --slurm {snapshot.job.slurm_job}"
    return (
        f"hangdoc dump {snapshot.ranks[0].pid} --hosts {_quoted(snapshot.peers) if snapshot.peers else 'HOST,HOST,...'}"
    )


def _quoted(hosts: Iterable[str]) -> str:
    return shlex.quote(",".join(fold_hosts(hosts)))
