"""What a frame can mean to an inference engine, or to the trainer beside it."""

from __future__ import annotations

from enum import Enum, auto


class Duty(Enum):
    LOOP = auto()  # takes the next request
    STEP = auto()  # the engine's own limit is for these
    CALL = auto()  # any other, such as a weight update
    POLLS = auto()  # a queue between the engine's processes; the frames within it keep changing
    AWAITS_WORKERS = auto()
    RECEIVES = auto()  # it waits there for a request of torch's, which shows no frame
    IN_PROCESS = auto()  # the engine runs in the trainer's own rank
    SYNCS = auto()  # a trainer's weight sync, which also gathers the weights among its ranks
    SENDS = auto()
    ASKS = auto()  # for a generation, or for the reply to an update


# Part of the file's path; the function; the duty. The first match counts, wherever the file is installed.
Duties = tuple[tuple[str, str, Duty], ...]


class Stance(Enum):
    """Of an engine's process, or of another member of a trainer's hand-made group."""

    OWN = auto()  # in code that waits for no other process of the engine
    IDLE = auto()
    AWAITS_PEERS = auto()
    AWAITS_WEIGHTS = auto()
    AWAITS_WORKERS = auto()
