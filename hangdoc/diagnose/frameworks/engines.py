"""What a stack shows of an inference engine's process, or of a trainer that has turned to one."""

from __future__ import annotations

from functools import lru_cache

from hangdoc.diagnose.frameworks import (
    duty,
    innermost,
    is_user_code,
    library_frames,
    meaning,
    origin,
    package,
    resting_role,
    role,
)
from hangdoc.diagnose.frameworks.names import CALLS_A_GROUP, LOADS_WEIGHTS, MOVES_WEIGHTS
from hangdoc.diagnose.model.engines import Duty, Stance
from hangdoc.diagnose.model.roles import CALLS, HOST_WAITS, Role
from hangdoc.evidence import ray
from hangdoc.evidence.snapshot import Frame

_WAITS = (*CALLS, Role.RENDEZVOUS, Role.DEVICE_WAIT)
_OF_A_TRAINER = (Duty.SYNCS, Duty.SENDS, Duty.ASKS)
_ENGINES = ("vllm", "sglang")
# What a transfer or a request is made of.
_CARRIERS = ("zmq", "ray", "requests", "urllib3", "httpx", "httpcore", "aiohttp", "uvloop", "cupy")


def duties(frames: list[Frame]) -> set[Duty | None]:
    return set(map(duty, frames))


def idle_loop(frames: list[Frame]) -> int | None:
    """The index of its frame, while an engine's process only looks for the next request."""
    for index, frame in enumerate(frames):
        if duty(frame) is Duty.LOOP:
            return index
        if duty(frame) in (Duty.STEP, Duty.CALL) or (is_user_code(frame) and not _is_shortened(frame)):
            break
    return None


def _is_shortened(frame: Frame) -> bool:
    """In a paste, nothing tells SGLang's own files from the user's."""
    return not frame.file.startswith("/")


def moves_weights(frames: list[Frame]) -> bool:
    return any(MOVES_WEIGHTS.fullmatch(frame.function) for frame in frames)


def queue_poll(frames: list[Frame]) -> int | None:
    """The index of the outermost frame of a wait at one of the engine's queues."""
    own = library_frames(frames)
    return max((index for index, frame in enumerate(own) if duty(frame) is Duty.POLLS), default=None)


def stance(frames: list[Frame], is_behind_a_kernel: bool = False) -> Stance:
    """On a GPU the call that it waits for has returned, and it rests anywhere."""
    files = [frame.file for frame in frames]
    if idle_loop(frames) is not None or (files and ray.is_worker_loop(files[-1]) and not ray.runs_a_task(files, None)):
        return Stance.IDLE
    if Duty.AWAITS_WORKERS in duties(frames) or (Duty.CALL in duties(frames) and _only_sends_a_call(frames)):
        return Stance.AWAITS_WORKERS
    names = [frame.function for frame in frames]
    moves = next((index for index, name in enumerate(names) if MOVES_WEIGHTS.fullmatch(name)), None)
    if not (is_behind_a_kernel or _communicates(frames)):
        return Stance.AWAITS_WEIGHTS if moves is not None and _only_carries(frames[:moves]) else Stance.OWN
    if moves is None:
        return Stance.AWAITS_WEIGHTS if _receives_outside_a_step(frames) else Stance.AWAITS_PEERS
    loads = not is_behind_a_kernel and any(map(LOADS_WEIGHTS.fullmatch, names[:moves]))
    return Stance.AWAITS_PEERS if loads else Stance.AWAITS_WEIGHTS


def _receives_outside_a_step(frames: list[Frame]) -> bool:
    """Whatever its functions are called. An engine also broadcasts among its own workers as it starts."""
    known = meaning(innermost(frames)) if frames else None
    is_called = Duty.CALL in duties(frames) or not any(package(frame) in _ENGINES for frame in frames)
    return bool(known and known.operation in ("broadcast", "recv")) and is_called and Duty.STEP not in duties(frames)


def _only_sends_a_call(frames: list[Frame]) -> bool:
    """A core waits for room in the queue once a worker has stopped reading it."""
    index = queue_poll(frames)
    return index is not None and any(frame.function == "collective_rpc" for frame in frames[index : index + 4])


def _communicates(frames: list[Frame]) -> bool:
    if not frames:
        return False
    caller = next((frame for frame in frames if not _is_a_carrier(frame)), frames[0])
    is_by_hand = is_user_code(caller) and bool(CALLS_A_GROUP.fullmatch(caller.function))
    is_the_engines = queue_poll(frames) is not None or duty(frames[0]) is Duty.RECEIVES
    return resting_role(frames) in _WAITS or is_the_engines or is_by_hand


def _is_a_carrier(frame: Frame) -> bool:
    is_a_library = not is_user_code(frame) and package(frame) in _CARRIERS
    return is_a_library or origin(frame) == "stdlib" or role(frame) in (Role.WRAPPER, Role.DEVICE_WAIT)


def _only_carries(frames: list[Frame]) -> bool:
    """A message is awaited on a socket, right beneath the function that takes the weights."""
    is_on_a_socket = bool(frames) and package(frames[0]) == "zmq"
    return is_on_a_socket and all(_is_a_carrier(frame) or duty(frame) for frame in frames)


@lru_cache(maxsize=4096)
def turns_to_an_engine(frame: Frame) -> bool:
    """Beneath this frame, a trainer's wait may be for an engine."""
    return duty(frame) in _OF_A_TRAINER or (is_user_code(frame) and bool(MOVES_WEIGHTS.fullmatch(frame.function)))


def trains(frames: list[Frame]) -> bool:
    """It is on the trainer's side of a sync."""
    return not duties(frames).isdisjoint(_OF_A_TRAINER)


def at_the_link(frames: list[Frame]) -> Duty | None:
    """SENDS or ASKS, if a trainer's thread is in that very call, and not in what it does for the call."""
    if duties(frames) & {Duty.IN_PROCESS, Duty.LOOP, Duty.STEP}:
        return None
    for index, frame in enumerate(frames):
        if duty(frame) in (Duty.SENDS, Duty.ASKS):
            awaits_a_reply = any(role(each) in (Role.RAY_WAIT, Role.POOL_WAIT) for each in frames[:index])
            return Duty.ASKS if awaits_a_reply else duty(frame)
        is_of_the_link = package(frame) in _ENGINES or role(frame) in (*HOST_WAITS, Role.RENDEZVOUS)
        is_by_hand = is_user_code(frame) and CALLS_A_GROUP.fullmatch(frame.function)
        if duty(frame) or role(frame) is Role.FILE_LOCK or not (_is_a_carrier(frame) or is_of_the_link or is_by_hand):
            break
    return None
