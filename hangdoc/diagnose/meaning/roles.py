"""What a frame can mean."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    WRAPPER = auto()  # says nothing itself: the next frame out does
    COLLECTIVE = auto()
    POINT_TO_POINT = auto()
    RENDEZVOUS = auto()
    DEVICE_WAIT = auto()
    PROMPT = auto()
    DATA_LOADING = auto()
    HOST_WORK = auto()  # long work that a framework does on the host; its operation says which
    THREAD_WAIT = auto()
    POOL_WAIT = auto()
    POOL_TASK = auto()
    CHILD_WAIT = auto()
    WORKER_POLL = auto()  # a library asks again and again for its pool's results; only the workers can get on
    SOCKET_WAIT = auto()
    EVENT_LOOP = auto()
    FILE_WAIT = auto()  # on a descriptor
    FILE_LOCK = auto()  # polls for a lock file
    LOADER_WORKER = auto()  # the loop of a DataLoader's worker; frames beyond it are its parent's, copied by fork
    TEARDOWN = auto()  # its operation says of what
    MODULE_CALL = auto()
    AUTOGRAD = auto()
    ENGINE_BACKWARD = auto()
    GRADIENT_EPILOGUE = auto()
    OPTIMIZER_STEP = auto()
    ZERO3_FETCH = auto()
    ZERO3_REDUCE = auto()
    ZERO3_NEW_PASS = auto()
    FSDP_GATHER = auto()
    FSDP_REDUCE = auto()
    GENERATE = auto()
    FRAMEWORK_STEP = auto()  # one round of a training loop that is not the user's
    TRAINER_STEP = auto()  # its `inputs`, unless deleted, are the model's keyword arguments
    TRAINER_LOOP = auto()
    RAY_WAIT = auto()  # for a task or an actor; the frames within it may poll


# Their frames and variables change with each timeout or retry, although the wait goes on.
HOST_WAITS = {
    Role.THREAD_WAIT,
    Role.POOL_WAIT,
    Role.CHILD_WAIT,
    Role.SOCKET_WAIT,
    Role.EVENT_LOOP,
    Role.FILE_WAIT,
    Role.FILE_LOCK,
}
WAITS_FOR_THREADS = {Role.THREAD_WAIT, Role.POOL_WAIT, Role.EVENT_LOOP}
WAITS_FOR_CHILDREN = {Role.CHILD_WAIT, Role.POOL_WAIT, Role.DATA_LOADING}
OF_A_SHARDED_MODEL = {Role.FSDP_GATHER, Role.FSDP_REDUCE, Role.ZERO3_FETCH, Role.ZERO3_REDUCE, Role.ZERO3_NEW_PASS}
_HOST_WORK = {Role.DATA_LOADING, Role.LOADER_WORKER, Role.HOST_WORK, Role.POOL_TASK, Role.TEARDOWN}
TRAINING = set(Role) - HOST_WAITS - _HOST_WORK - {Role.WRAPPER, Role.RAY_WAIT, Role.WORKER_POLL}


@dataclass(frozen=True)
class Meaning:
    role: Role
    operation: str | None = None


# The file, from the top of its package; the function; the meaning. The first match counts.
Table = tuple[tuple[str, str, Meaning], ...]
