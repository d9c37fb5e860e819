"""What the agent and hangdoc agree on."""

from __future__ import annotations

import struct

VERSION = 1
# Of the `hangdoc run` that started the job: its socket's name and inode, its PID, and that of the process that reads.
RUN_VARIABLE = "HANGDOC_RUN"
# What the kernel calls the agent's thread.
THREAD_NAME = "hangdoc-agent"
# The requests. Each is one message, with a path beneath /proc/self where it needs one.
HELLO, READ, LINK, LIST = b"hello", b"read", b"link", b"list"
DEPUTY = b"deputy"  # to `run` alone
DONE, FAILED = b"+", b"-"
CREDENTIALS = struct.Struct("3i")  # of SO_PEERCRED: PID, user, group
# Those that place a rank in its job. Of the environment, they alone are shown to one who may not read the memory.
SHOWN_VARIABLES = frozenset(
    """RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE LOCAL_SIZE NODE_RANK MASTER_ADDR MASTER_PORT ENVIRONMENT
    TORCHELASTIC_RUN_ID TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RESTART_COUNT
    OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE PMIX_NAMESPACE
    PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS
    SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_JOB_ID SLURM_STEP_ID SLURM_GTIDS SLURM_NTASKS
    SLURM_SRUN_COMM_PORT SLURMD_NODENAME""".split()  # noqa: SIM905
)
# FSDP, activation checkpointing and torch.compile put the user's module here. The source knows nothing of them.
WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")

# The recorder's memory: a ring of records, a ring of batches, and then lines of names, which only grow.
RECORD = struct.Struct("<qHHIIIqq")  # count, kind, group or model, name or module, site, line, number, size or step
EVENT = struct.Struct("<HHIII")  # of those, the five after the count
RECORDS = 1 << 15
BATCH_BYTES, BATCHES = 1024, 64
BATCHES_AT = RECORD.size * RECORDS
NAMES_AT = BATCHES_AT + BATCH_BYTES * BATCHES
RING_BYTES = NAMES_AT + (2 << 20)
PASS, FORWARD, BACKWARD, CALL = 1, 2, 3, 4


def name_of(pid: int | str) -> str:
    """The same from inside and outside a container, and not that of a later process with the same PID."""
    with open(f"/proc/{pid}/status", "rb") as file:
        numbers = [line.split()[-1] for line in file if line.startswith((b"Pid:", b"NSpid:"))]
    with open(f"/proc/{pid}/stat", "rb") as file:
        started = file.read().rpartition(b")")[2].split()[19]
    return f"hangdoc-agent-{int(numbers[-1])}-{int(started)}"


def address_of_run(pid: int) -> str:
    return f"{name_of(pid)}-run"
