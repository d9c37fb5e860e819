"""What a frame can mean."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from hangdoc.diagnose.model.engines import Duties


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


CALLS = (Role.COLLECTIVE, Role.POINT_TO_POINT)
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


# The operations of Role.TEARDOWN.
OF_THE_GROUP, OF_THE_INTERPRETER = "destroy_process_group", "interpreter shutdown"


@dataclass(frozen=True)
class Meaning:
    role: Role
    operation: str | None = None


# The file, from the top of its package; the function; the meaning. The first match counts.
Table = tuple[tuple[str, str, Meaning], ...]


@dataclass(frozen=True)
class Framework:
    """What is known of one framework's frames. Paths are from the top of their package."""

    table: Table
    packages: tuple[str, ...] = ()  # those whose frames are a framework's, and not just a library's
    schedules: str | None = None  # the files that run a pipeline's stages
    builds: tuple[
        tuple[str, str, str], ...
    ] = ()  # frames that exist only while something is compiled, and what that is
    duties: Duties = ()
    checkout: re.Pattern[str] | None = None  # gives a file's path from the top of its package, where py-spy cannot


@dataclass(frozen=True)
class Hooks:
    """How a Trainer calls the user's code, and how that code can steer it."""

    runs_in: re.Pattern[str]  # the file of its loop
    called: re.Pattern[str]  # the methods that it calls while it trains
    passes: Callable[[str, bool], tuple[str, ...]]  # its names for a hook's arguments, in a callback or in the model
    flags: dict[str, str]  # with what each tells it to do
    on_any_rank: str  # code for whether the `flag` of its `holder` is set on any rank
    needs: str = ""  # the import for that


def communicates_in(files: str) -> Table:
    """For a module with the functions of torch.distributed, by the same names."""
    collectives = {
        "all_gather": r"_?all_?gather.*",
        "reduce_scatter": r"_?reduce_scatter.*",
        "all_reduce": r"(inference_)?all_reduce.*",
        "all_to_all": r"all_to_all.*",
        "broadcast": r"broadcast.*",
        "barrier": r"(monitored_)?barrier",
        "reduce": r"reduce",
        "gather": r"gather(_object)?",
        "scatter": r"scatter(_object_list)?",
    }
    return (
        *((files, function, Meaning(Role.COLLECTIVE, name)) for name, function in collectives.items()),
        *((files, rf"i?{way}(_object_list)?", Meaning(Role.POINT_TO_POINT, way)) for way in ("send", "recv")),
        (files, r"batch_isend_irecv", Meaning(Role.POINT_TO_POINT)),
        (files, r"init_process_group|_new_process_group_helper|_store_based_barrier", Meaning(Role.RENDEZVOUS)),
        (
            files,
            r"destroy_process_group|_(shutdown|abort)_(backend|process_group)",
            Meaning(Role.TEARDOWN, OF_THE_GROUP),
        ),
    )
