"""Whether a rank moves between samples."""

from __future__ import annotations

from msgspec.structs import replace

from hangdoc.diagnose.facts.records import is_on_a_device
from hangdoc.diagnose.frameworks import (
    batch_wait,
    duty,
    engines,
    is_inside_ray,
    is_user_code,
    library_frames,
    origin,
    rays_collective,
    resting_role,
    role,
    worker_poll,
)
from hangdoc.diagnose.model.engines import Duty
from hangdoc.diagnose.model.roles import CALLS, HOST_WAITS, TRAINING, WAITS_FOR_THREADS, Role
from hangdoc.diagnose.source.polling import PollingLoop, polling_loop
from hangdoc.evidence import ray
from hangdoc.evidence.engine import EngineState
from hangdoc.evidence.host import FREEZER_WAITS, STOPPED_STATES, Sleeper
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Snapshot, Thread


def is_stopped(sample: Sample) -> bool:
    return sample.state in STOPPED_STATES or sample.kernel_wait in FREEZER_WAITS


def ray_tasks(snapshot: Snapshot, sample: Sample) -> list[Thread] | None:
    """The threads of a Ray worker that run the job's code, those that train first. None for any other process."""
    if not any(_is_rays_loop(snapshot.stacks[thread.stack]) for thread in sample.threads):
        return None
    tasks = [thread for thread in sample.threads if _runs_a_task(snapshot.stacks[thread.stack], thread)]
    return sorted(tasks, key=lambda thread: not _trains(snapshot.stacks[thread.stack]))


def _is_rays_loop(frames: list[Frame]) -> bool:
    return bool(frames) and ray.is_worker_loop(frames[-1].file)


def _runs_a_task(frames: list[Frame], thread: Thread) -> bool:
    return ray.runs_a_task([frame.file for frame in frames], thread.name)


def ray_wait(frames: list[Frame]) -> int | None:
    """The index of the outermost frame in which it waits for Ray. Not while Ray calls back, or does work itself."""
    own = library_frames(frames)
    found = max((index for index, frame in enumerate(own) if role(frame) is Role.RAY_WAIT), default=None)
    return 0 if found is None and is_inside_ray(frames) and role(frames[0]) is Role.THREAD_WAIT else found


def working_threads(snapshot: Snapshot, sample: Sample) -> list[Thread]:
    """The thread that trains, not heartbeats and loggers. On a GPU, backward's own thread comes before it."""
    main = next((thread for thread in sample.threads if thread.main), None)
    others = [thread for thread in sample.threads if thread is not main and snapshot.stacks[thread.stack]]
    if main and (sample.engine or Duty.LOOP in engines.duties(snapshot.stacks[main.stack])):
        finishing = (each for each in others if Duty.STEP in engines.duties(snapshot.stacks[each.stack]))
        return [main if engines.idle_loop(snapshot.stacks[main.stack]) is None else next(finishing, main)]
    if (tasks := ray_tasks(snapshot, sample)) and not any(thread.main for thread in tasks):
        main = tasks[0]
    elif main is None or _leaves_the_work_to_others(snapshot, snapshot.stacks[main.stack]):
        joined = next((thread for thread in others if thread.joined), main)
        main = next((thread for thread in others if _is_a_trainer(snapshot, thread)), joined)
    if main is None:
        return []
    frames = snapshot.stacks[main.stack]
    if frames and role(frames[0]) is Role.AUTOGRAD:
        # Python knows nothing of autograd's threads: no frame of `threading` lies beneath their hooks.
        hooks = (thread for thread in others if origin(snapshot.stacks[thread.stack][-1]) != "stdlib")
        if backward := next((thread for thread in hooks if thread is not main and not _is_python_thread(thread)), None):
            return [backward, main]
    return [main]


def _is_python_thread(thread: Thread) -> bool:
    return thread.name is not None and not thread.name.startswith("Dummy-")


def _trains(frames: list[Frame]) -> bool:
    return any(role(frame) in TRAINING for frame in frames)


def _is_a_trainer(snapshot: Snapshot, thread: Thread) -> bool:
    return bool(thread.name) and _trains(snapshot.stacks[thread.stack])


def _leaves_the_work_to_others(snapshot: Snapshot, frames: list[Frame]) -> bool:
    """A thread in a collective beside a main thread that has things to do may be only a listener."""
    if _trains(frames):
        return False
    waits = any(role(frame) in WAITS_FOR_THREADS for frame in frames[:3])
    return waits or not any(map(is_user_code, frames)) or polling(snapshot, frames) is not None


def companions(snapshot: Snapshot, sample: Sample, working: list[Thread]) -> list[Thread]:
    """Other threads whose progress is the rank's: the main one, any that train in its place, and an awaited pool."""
    if len(working) == len(sample.threads):
        return []
    frames = snapshot.stacks[working[0].stack] if working else []
    trains, awaits_a_pool = _trains(frames), Role.POOL_WAIT in map(role, frames[:3])
    tasks = ray_tasks(snapshot, sample)
    return [
        thread
        for thread in sample.threads
        if not any(thread is each for each in working)
        if (thread.main if tasks is None else any(thread is each for each in tasks))
        or thread.joined
        or (not trains and _is_a_trainer(snapshot, thread))
        or (awaits_a_pool and Role.POOL_TASK in map(role, snapshot.stacks[thread.stack]))
    ]


def polling(snapshot: Snapshot, frames: list[Frame]) -> tuple[int, PollingLoop] | None:
    """The outermost frame that is in a loop which only polls or sleeps."""
    found = None
    for index, frame in enumerate(frames):
        if role(frame) in TRAINING:
            break
        if is_user_code(frame) and (loop := polling_loop(snapshot.sources.get(frame.file), frame.function, frame.line)):
            found = index, loop
    return found


def _place(snapshot: Snapshot, thread: Thread) -> object:
    """Without what changes as it waits: a polling loop's counter, the timeouts inside a queue's get()."""
    frames = snapshot.stacks[thread.stack]
    if (_is_rays_loop(frames) and not _runs_a_task(frames, thread)) or engines.idle_loop(frames) is not None:
        return "idle"
    if found := polling(snapshot, frames):
        start, inside = found[0] + 1, (frames[found[0]].file, found[1].line)
    else:
        start, inside = next((index for index, frame in enumerate(frames) if role(frame) not in HOST_WAITS), 0), None
        # Each try for a lock file goes through other parts of the standard library.
        start = max([start, *(index + 1 for index, frame in enumerate(frames) if role(frame) is Role.FILE_LOCK)])
        start = max(start, rays_collective(frames) or 0, ray_wait(frames) or 0)
        polls = worker_poll(frames), batch_wait(frames), engines.queue_poll(frames)
        start = max([start, *(poll + 1 for poll in polls if poll is not None)])
        # A wait for workers counts down what is left of its timeout.
        start += start < len(frames) and duty(frames[start]) is Duty.AWAITS_WORKERS
    return inside, frames[start:], thread.frame_digests[start:]


def place_of_sleeper(snapshot: Snapshot, child: Sleeper) -> object:
    if child.stack not in snapshot.stacks:
        return None
    return _place(snapshot, Thread(child.stack, frame_digests=child.frame_digests))


def _places(snapshot: Snapshot, sample: Sample) -> list[object]:
    threads = working_threads(snapshot, sample)
    return [_place(snapshot, thread) for thread in threads + companions(snapshot, sample, threads)]


def _came_round(snapshot: Snapshot, rank: Rank, before: Sample, after: Sample) -> bool:
    """A loop without a variable looks the same in each round. But a CPU rank that is stuck in a collective never wakes.

    NCCL's blocking calls poll, as do other backends that sleep between looks.
    """
    if rank.uses_cuda or "nanosleep" in after.kernel_wait or is_stopped(after):
        return False
    then, now = working_threads(snapshot, before)[:1], working_threads(snapshot, after)[:1]
    if not (now and then[0].usage and now[0].usage and (frames := snapshot.stacks[now[0].stack])):
        return False
    if rays_collective(frames) is not None or is_idle_in_an_engine(after, frames):  # it wakes only to look
        return False
    in_a_collective = resting_role(frames) in (*CALLS, Role.AUTOGRAD)
    return in_a_collective and then[0].usage.wakeups != now[0].usage.wakeups


def _device_got_on(before: Sample, after: Sample) -> bool:
    """New ops beside one that stays open are another thread's, since the working one has not moved."""
    counts = [
        (before.calls[key], now) for key, now in after.calls.items() if key in before.calls and is_on_a_device(key)
    ]
    drains = any(then[0] == now[0] and then[1] != now[1] for then, now in counts)
    is_stuck = any(then == now and now[0] > now[1] for then, now in counts)
    return drains or (not is_stuck and any(then != now for then, now in counts))


def has_stepped(before: EngineState | None, after: EngineState | None) -> bool:
    return before is not None and after is not None and before.step != after.step


def is_idle_in_an_engine(sample: Sample, frames: list[Frame]) -> bool:
    """With a batch in hand, SGLang's ranks do wait for each other in the broadcast of the next requests."""
    return engines.idle_loop(frames) is not None and not (sample.engine and sample.engine.in_hand)


def _threads_of(sample: Sample) -> object:
    """All that `_places` goes by."""
    return bool(sample.engine), [replace(each, locals={}, native=[], usage=None) for each in sample.threads]


def _wakeups(sample: Sample) -> object:
    return [thread.usage and thread.usage.wakeups for thread in sample.threads]


def _moved(snapshot: Snapshot, rank: Rank, before: Sample, after: Sample) -> bool:
    if has_stepped(before.engine, after.engine):
        return True
    if before.counters != after.counters or is_stopped(before) != is_stopped(after) or _device_got_on(before, after):
        return True
    if _threads_of(before) == _threads_of(after):  # as usual in a hang, and then their stacks need no reading
        return _wakeups(before) != _wakeups(after) and _came_round(snapshot, rank, before, after)
    return _places(snapshot, before) != _places(snapshot, after) or _came_round(snapshot, rank, before, after)


def still_since(snapshot: Snapshot, rank: Rank) -> int:
    """The index of the first sample from which on the rank is in one place."""
    index = len(rank.samples) - 1
    while index > 0 and not _moved(snapshot, rank, rank.samples[index - 1], rank.samples[index]):
        index -= 1
    return index
