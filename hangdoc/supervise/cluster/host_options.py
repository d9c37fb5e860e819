"""From --hosts, --hostfile, --slurm and --via to the hosts and the route to them."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass

from hangdoc.collect.remote import names, slurm
from hangdoc.collect.remote.routes import Route
from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import Reach, name_hosts

_LEAST_SECONDS = 5.0


@dataclass
class HostOptions:
    hosts: list[str]
    hostfile: str | None
    slurm: str | None
    via: str | None
    remote_command: str | None
    seconds: float

    def __post_init__(self) -> None:
        if not _LEAST_SECONDS <= self.seconds < math.inf:
            raise CannotLook(
                f"--host-timeout {self.seconds:g} is no time for a look.", f"Give {_LEAST_SECONDS:g} or more."
            )

    def resolve(self) -> tuple[list[str], Route, Reach]:
        slurm_job, nodes = (None, {}) if self.slurm is None else slurm.running_job(self.slurm)
        listed = names.expanded(self.hosts, "--hosts") if self.hosts else []
        listed += [] if self.hostfile is None else names.from_file(self.hostfile)
        hosts = list(dict.fromkeys(listed or nodes))
        if nodes and not self.via and (strangers := set(hosts) - set(nodes)):
            raise CannotLook(f"Slurm job {self.slurm} does not run on {name_hosts(strangers)}.", "Leave --hosts out.")
        if self.via is not None and ("{host}" in self.via) != bool(hosts) and len(hosts) != 1:
            raise CannotLook(
                "--via has no {host} to tell the hosts apart."
                if hosts
                else "--via has a {host}, and no host is named.",
                "For example: --hosts 'worker-[0-3]' --via 'kubectl exec -i {host} --'",
            )
        route = Route(self.seconds, self.via, slurm_job, self.remote_command, nodes)
        reach = Reach("via" if self.via else "ssh" if slurm_job is None else "slurm", self._again(), slurm_job)
        return hosts or ["remote"], route, reach

    def _again(self) -> str:
        """Without the user's commands, which may hold a secret."""
        given = [*(("--hosts", each) for each in self.hosts), ("--hostfile", self.hostfile), ("--slurm", self.slurm)]
        given += [("--via", self.via and "COMMAND"), ("--remote-command", self.remote_command and "COMMAND")]
        return " ".join(f"{option} {shlex.quote(value)}" for option, value in given if value)
