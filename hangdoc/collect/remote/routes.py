"""The command that starts hangdoc's collector on other hosts. All else travels on its standard input."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field

from hangdoc.collect.remote.slurm import Share
from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import fold_hosts

SUBCOMMAND = "collect"
# One srun reaches any number of nodes, but one bad node fails it. So there are several, and a failed one is split.
MOST_SRUNS = 64
_PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_SLURM_KEEPS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


def own_commands() -> list[list[str]]:
    """This very hangdoc, as a shared file system or a common image has it, and then whichever is on PATH."""
    script = os.path.join(os.path.dirname(sys.executable), "hangdoc")
    return [[script] if os.access(script, os.X_OK) else [sys.executable, "-m", "hangdoc"], ["hangdoc"]]


@dataclass
class Route:
    """Over ssh, unless `via` or `slurm_job` says otherwise."""

    seconds: float  # that a host may take to answer
    via: str | None = None
    slurm_job: int | None = None
    remote_command: str | None = None
    shares: dict[str, Share] = field(default_factory=dict)  # of the Slurm job's nodes

    def __post_init__(self) -> None:
        self._via = _words("--via", self.via)
        given = _words("--remote-command", self.remote_command)
        # --via may or may not hand its arguments to a shell, and a plain word means the same to both.
        own = [each for each in own_commands() if not self._via or all(map(_PLAIN_WORD.fullmatch, each))]
        self.tried = [self.remote_command] if self.remote_command else list(map(shlex.join, own))
        self._commands = [given] if given else own
        program = self._via[0] if self._via else "srun" if self.slurm_job is not None else "ssh"
        if not shutil.which(program) and "{host}" not in program:
            raise CannotLook(f"Cannot find {program}, which is to reach the hosts.", "Check PATH, or use --via.")

    @property
    def is_ssh(self) -> bool:
        return not self._via and self.slurm_job is None

    @property
    def is_srun(self) -> bool:
        return not self._via and self.slurm_job is not None

    def batches(self, hosts: list[str]) -> list[list[str]]:
        """The hosts that each command reaches."""
        size = -(-len(hosts) // MOST_SRUNS) if self.is_srun else 1
        alike: dict[Share | None, list[str]] = {}
        for host in hosts:
            alike.setdefault(self.shares.get(host), []).append(host)
        return [each[start : start + size] for each in alike.values() for start in range(0, len(each), size)]

    def command(self, hosts: list[str], attempt: int) -> list[str]:
        words = [*self._commands[attempt], SUBCOMMAND]
        if self._via:
            return [word.replace("{host}", hosts[0]) for word in self._via] + words
        # The user's own text, which may need a shell: `source env.sh && hangdoc`.
        text = f"{self.tried[attempt]} {SUBCOMMAND}"
        return self._ssh(hosts[0], text) if self.slurm_job is None else self._srun(hosts, text)

    def _ssh(self, host: str, text: str) -> list[str]:
        """No option here bears on host keys."""
        options = ["BatchMode=yes", "ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "RemoteCommand=none"]
        options.append("ServerAliveInterval=30")  # so that a dead connection ends, and a watch can make a new one
        return ["ssh", "-T", *(f"-o{option}" for option in options), "--", host, text]

    def _srun(self, hosts: list[str], text: str) -> list[str]:
        # Inside an allocation, these would give our step the job's own shape.
        inherited = (name for name in os.environ if name.startswith(("SLURM_", "SRUN_")) and name not in _SLURM_KEEPS)
        return [
            *("env", *(f"--unset={name}" for name in inherited), "srun", f"--jobid={self.slurm_job}"),
            *("--overlap", "--whole", "--job-name=hangdoc", "--mpi=none", "--cpu-bind=none", "--chdir=/"),
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--input=all"),
            *(f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"),
            *self.shares.get(hosts[0], Share()).options(len(hosts)),
            f"--nodelist={','.join(fold_hosts(hosts))}",
            *("/bin/bash" if self.remote_command else "/bin/sh", "-c", text),
        ]


def _words(option: str, text: str | None) -> list[str]:
    try:
        words = shlex.split(text or "")
    except ValueError as error:
        raise CannotLook(f"Cannot split {option} into words: {str(error).lower()}.", "Check its quotes.") from None
    if text is not None and not words:
        raise CannotLook(f"{option} is empty.", "Give a command, or leave the option out.")
    return words
