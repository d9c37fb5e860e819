"""What Slurm says of a job: its nodes, and what a step needs to start on each."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from hangdoc.collect.remote.names import expanded
from hangdoc.errors import CannotLook

_SECONDS = 30
_JOB_ID = re.compile(r"[0-9]{1,18}([_+][0-9]{1,9})?")
_PART = re.compile(r"([0-9]{1,18})\+([0-9]{1,9})")
_NOT_BY_THE_NODE = re.compile(r"^\s*TresPer(?:Job|Task|Socket)=\S*gpu", re.MULTILINE)
_NODES = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:([0-9]{1,6})\(")


@dataclass(frozen=True)
class Share:
    """What a job has of a node. One step can span only nodes that agree in this."""

    part: int | None = None  # of a heterogeneous job
    gpus: int | None = None  # None where the job's own request suits a step on any of its nodes

    def options(self, nodes: int) -> list[str]:
        """A step would inherit the GPUs of the whole job, or those of one task. Without any, NVML may see none."""
        # Slurm 22.05 deals a total out unevenly. It may refuse a count for each node, and then the step is split.
        request = f"--gpus={self.gpus}" if nodes == 1 else f"--gpus-per-node={self.gpus}"
        gpus = [] if self.gpus is None else [request if self.gpus else "--gres=none"]
        return gpus if self.part is None else [f"--het-group={self.part}", *gpus]


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        raise CannotLook(f"--slurm needs Slurm's {command[0]}, which is not on PATH.", "Run this on a login node.")
    # A user's default filters apply even to a job that is asked for by its id.
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        return subprocess.run(
            command, env=unfiltered, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise CannotLook(f"Slurm did not answer in {_SECONDS} s.", "Use --hosts, which goes by ssh.") from None


def _squeue(job: str, columns: str) -> tuple[list[list[str]], str]:
    """The rows, and its last complaint."""
    done = _ask("squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", f"--format={columns}")
    return list(filter(None, map(str.split, done.stdout.splitlines()))), done.stderr.strip().rpartition("\n")[2]


def running_job(job: str) -> tuple[int, dict[str, Share]]:
    """The number that its ranks and srun know it by, and its nodes. That of a heterogeneous job is its leader's."""
    if not _JOB_ID.fullmatch(job):
        raise CannotLook(f"--slurm {job[:80]!r} is not a job id.", "`squeue --me` lists yours, such as 4121 or 4121_3.")
    rows, said = _squeue(job, "%A %i %T %N")
    rows = [row for row in rows if "+" not in job or row[1:2] == [job]]  # squeue ignores the offset
    if not rows:
        raise CannotLook(f"Slurm knows no job {job}{f' ({said})' if said else ''}.", "`squeue --me` lists yours.")
    parts = [_PART.fullmatch("".join(row[1:2])) for row in rows]
    if len(rows) > 1 and not all(parts):
        raise CannotLook(f"Slurm job {job} is an array.", f"Name one task, as `squeue -j {job}` lists them.")
    nodes: dict[str, Share] = {}
    for row, part in zip(rows, parts, strict=True):
        if row[2:3] == ["RUNNING"] and len(row) > 3 and row[0].isdecimal():
            gpus = _gpus(row[0])
            for node in expanded(row[3:], f"Slurm job {job}"):
                nodes.setdefault(node, Share(int(part[2]) if part else None, gpus.get(node)))
    if not nodes:
        raise CannotLook(
            f"Slurm job {job} is not running: it is {''.join(rows[0][2:3]).lower()}.",
            f"If it is over, its log may tell: hangdoc analyze slurm-{job}.out",
        )
    return int(parts[0][1] if parts[0] else rows[0][0]), nodes


def _gpus(number: str) -> dict[str, int]:
    """On each node, unless the job asked for them by the node."""
    records = re.split(r"^(?=JobId=)", _ask("scontrol", "--details", "show", "job", number).stdout, flags=re.MULTILINE)
    record = next((each for each in records if each.startswith(f"JobId={number} ")), "")
    listed = _NODES.findall(record) if _NOT_BY_THE_NODE.search(record) else []
    return {node: sum(map(int, _GPUS.findall(held))) for nodes, held in listed for node in expanded([nodes], "Slurm")}


def has_ended(job: int) -> bool:
    """False where Slurm does not say."""
    try:
        rows, said = _squeue(str(job), "%A %i %T")
    except CannotLook:
        return False
    if not rows:
        return not said or "Invalid job id" in said
    # An array's number is also that of one of its tasks.
    states = (row[-1] for row in rows if row[0] == str(job) or _PART.fullmatch("".join(row[1:2])))
    return {"RUNNING", "SUSPENDED", "STOPPED", "RESIZING"}.isdisjoint(states)
