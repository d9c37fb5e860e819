"""Host names from the user and from Slurm. Each is checked, since it goes into a command."""

from __future__ import annotations

import math
import re
import shutil
import subprocess
from collections.abc import Iterable

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import HOST_NAME
from hangdoc.readers.excerpt import as_utf8

MOST_HOSTS = 100_000
_MOST_FILE_BYTES = 16 << 20
_SLURM_SECONDS = 30
_JOB_ID = re.compile(r"[0-9]{1,18}([_+][0-9]{1,9})?")
_RANGES = re.compile(r"\[[^][]*\]")
# MPICH's "node:8", and not an IPv6 address.
_WITH_SLOTS = re.compile(r"([^:]+):[0-9]+(:[a-z]+=.*)?")


def expanded(texts: Iterable[str], source: str) -> list[str]:
    """In the order given. `source` starts a message."""
    hosts: dict[str, None] = {}
    for text in texts:
        for pattern in re.findall(r"(?:\[[^][]*\]|[^,\s])+", text):
            if not HOST_NAME.fullmatch(_RANGES.sub("0", pattern)):
                raise _not_a_host(source, pattern)
            if len(hosts) + _size(pattern) > MOST_HOSTS:
                raise CannotLook(f"{source} names more than {MOST_HOSTS:,} hosts.", "Check its ranges.")
            try:
                # Without groups, whose "@name" would run the site's commands.
                hosts |= dict.fromkeys(NodeSet(pattern, resolver=RESOLVER_NOGROUP) if "[" in pattern else [pattern])
            except NodeSetException:
                raise _not_a_host(source, pattern) from None
    if not hosts:
        raise CannotLook(f"{source} names no host.", "Give names such as node01,node02 or node[01-16].")
    return list(hosts)


def _not_a_host(source: str, pattern: str) -> CannotLook:
    return CannotLook(
        f"{source}: {pattern[:80]!r} is not a host name or a range of them.",
        "Give names such as node01,node02 or node[01-16].",
    )


def _size(pattern: str) -> int:
    def count(part: str) -> int:
        ends = re.findall(r"[0-9]{1,18}", part.partition("/")[0])
        return abs(int(ends[-1]) - int(ends[0])) + 1 if ends else 1

    return math.prod(sum(map(count, ranges.split(","))) for ranges in _RANGES.findall(pattern))


def from_file(path: str) -> list[str]:
    """DeepSpeed's and Open MPI's "node slots=8", MPICH's "node:8", or plain names."""
    shown = "Standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise CannotLook(f"Cannot read {shown}: {error.strerror}.", "Check the path after --hostfile.") from None
    if len(data) > _MOST_FILE_BYTES:
        raise CannotLook(f"{shown} is too large for a list of hosts.", "Check the path after --hostfile.")
    names = []
    for line in b"".join(as_utf8(iter([data]))).decode(errors="replace").splitlines():
        words = re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
        plain = (found[1] if (found := _WITH_SLOTS.fullmatch(word)) else word for word in words)
        names += [word for word in plain if "=" not in word]
    return expanded(names, shown)


def _squeue(job: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which("squeue"):
        raise CannotLook("--slurm needs Slurm's squeue and srun, which are not on PATH.", "Run this on a login node.")
    try:
        command = ["squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", "--format=%A %T %N"]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SLURM_SECONDS)
    except subprocess.TimeoutExpired:
        raise CannotLook(f"Slurm did not answer in {_SLURM_SECONDS} s.", "Use --hosts, which goes by ssh.") from None


def of_slurm_job(job: str) -> tuple[int, list[str]]:
    """Its plain number, which for a task of an array is another, and its nodes."""
    if not _JOB_ID.fullmatch(job):
        raise CannotLook(f"--slurm {job[:80]!r} is not a job id.", "`squeue --me` lists yours, such as 4121 or 4121_3.")
    done = _squeue(job)
    rows = [line.split() for line in done.stdout.splitlines() if line.strip()]
    if not rows:
        said = done.stderr.strip().rpartition("\n")[2]
        raise CannotLook(f"Slurm knows no job {job}{f' ({said})' if said else ''}.", "`squeue --me` lists yours.")
    if len(rows) > 1:
        raise CannotLook(f"Slurm job {job} has {len(rows)} parts.", f"Name one, as `squeue -j {job}` lists them.")
    if rows[0][1:2] != ["RUNNING"] or len(rows[0]) < 3 or not _JOB_ID.fullmatch(rows[0][0]):
        raise CannotLook(
            f"Slurm job {job} is not running: it is {''.join(rows[0][1:2]).lower()}.",
            f"If it is over, its log may tell: hangdoc analyze slurm-{job}.out",
        )
    return int(rows[0][0]), expanded(rows[0][2:], f"Slurm job {job}")


def slurm_job_has_ended(job: int) -> bool:
    """False where Slurm does not say."""
    try:
        done = _squeue(str(job))
    except CannotLook:
        return False
    if done.returncode:
        return "Invalid job id" in done.stderr
    return not {"RUNNING", "SUSPENDED", "STOPPED", "RESIZING"}.intersection(done.stdout.split())
