"""The variables by which each launcher tells a process its rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    rank: str
    world_size: str
    local_rank: str
    local_size: tuple[str, ...]
    job: tuple[str, ...]  # equal on all ranks of a job, whichever launcher process started them


_STORE = ("MASTER_ADDR", "MASTER_PORT")

# Innermost first: torchrun under srun carries both sets, and torchrun's is the one that counts.
FAMILIES = (
    Family("RANK", "WORLD_SIZE", "LOCAL_RANK", ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), (*_STORE, "TORCHELASTIC_RUN_ID")),
    Family(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
        ("PMIX_NAMESPACE",),
    ),
    Family("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", ("MPI_LOCALNRANKS",), ()),
    Family("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", (), ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)

SRUN_PORT = "SLURM_SRUN_COMM_PORT"
MAX_RESTARTS, RESTARTS = "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT"
SLURM_NODE = "SLURMD_NODENAME"
NODE_RANK = "NODE_RANK"
_OTHERS = (SRUN_PORT, SLURM_NODE, MAX_RESTARTS, RESTARTS, NODE_RANK, "SLURM_GTIDS", "SLURM_NTASKS", "ENVIRONMENT")
VARIABLES = frozenset(_OTHERS).union(
    *((family.rank, family.world_size, family.local_rank, *family.local_size, *family.job) for family in FAMILIES)
)


@dataclass(frozen=True)
class Marker:
    family: Family
    rank: int
    world_size: int
    local_ranks: frozenset[int] | None  # those that this rank's launcher started, where it says
    job: tuple[str, ...]


def number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 8 else None


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1", "0.0.0.0") or address.startswith("127.")


def markers(environment: Mapping[str, str] | None) -> list[Marker]:
    found = []
    environment = environment or {}
    for family in FAMILIES:
        rank, world_size = number(environment, family.rank), number(environment, family.world_size)
        # A batch script is task 0 of all the job's tasks, although it is no rank.
        if world_size is None and family.rank == "SLURM_PROCID" and environment.get("ENVIRONMENT") != "BATCH":
            world_size = number(environment, "SLURM_NTASKS")
        if rank is not None and world_size is not None and rank < world_size:
            job = tuple(environment.get(name, "") for name in family.job)
            found.append(Marker(family, rank, world_size, _local_ranks(environment, family, rank, world_size), job))
    return found


def _local_ranks(environment: Mapping[str, str], family: Family, rank: int, world_size: int) -> frozenset[int] | None:
    if family.rank == "SLURM_PROCID":
        listed = environment.get("SLURM_GTIDS", "").split(",")
        return frozenset(map(int, listed)) if all(text.isascii() and text.isdecimal() for text in listed) else None
    size = next((found for name in family.local_size if (found := number(environment, name))), None)
    local_rank = number(environment, family.local_rank)
    if size == world_size:
        return frozenset(range(world_size))
    # MPI may deal ranks out round-robin, so only torch's launchers are known to give a host a run of them.
    if family.rank == "RANK" and size is not None and local_rank is not None:
        return frozenset(range(max(0, rank - local_rank), min(world_size, rank - local_rank + size)))
    return None
