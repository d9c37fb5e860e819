"""Whether a rank that stays in one place works there. What counts depends on what it waits for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from hangdoc.diagnose.facts import motion
from hangdoc.diagnose.facts.pauses import is_between_pieces_of_work, only_polls
from hangdoc.diagnose.facts.records import is_on_a_device
from hangdoc.diagnose.frameworks import engines, role, worker_poll
from hangdoc.diagnose.model.engines import Stance
from hangdoc.diagnose.model.rank import Work
from hangdoc.diagnose.model.roles import HOST_WAITS, TRAINING, WAITS_FOR_CHILDREN, WAITS_FOR_THREADS, Role
from hangdoc.diagnose.source.polling import PollingLoop
from hangdoc.evidence.host import Companion, Sleeper
from hangdoc.evidence.snapshot import Frame, GpuLoad, Sample, Snapshot, Thread, Usage

# Of one core. A blocked gloo rank stays below 1%: its socket thread only wakes on a timer.
BUSY_SHARE = 0.1
# On a crowded machine. The ticks of an idle event loop stay well below it.
_READY_SHARE = 0.03
# Bytes a second. Less is a log line or a heartbeat.
_BUSY_IO_RATE = 64 * 1024
_DOWNLOAD_RATE = 4 * 1024
# A kernel that spins on a flag keeps the GPU at 100%, and its memory idle.
_BUSY_GPU_MEMORY_PERCENT = 5
ENDLESS_KERNEL_PERCENT = 95
# CPU time comes in ticks of 10 ms, so one tick must not look like work between two close samples.
_SHORTEST_SECONDS = 0.5
# A thread's counts and its process's are not read at one instant, so taking one from the other leaves a remainder.
_SKEW = 1.25


def _growth(before: float | None, after: float | None) -> float:
    return max(0.0, after - before) if before is not None and after is not None else 0.0


def _main_thread(sample: Sample, pid: int) -> Sleeper | None:
    """Of an engine's process."""
    return next((each for each in sample.sleepers if each.engine and each.pid == pid), None)


def kernel_spins(process: Companion) -> bool:
    return gpu_spins(GpuLoad(process.gpu_kernel_percent, process.gpu_memory_percent, process.gpu_kernel_percent))


def gpu_spins(load: GpuLoad | None) -> bool:
    is_endless = load is not None and load.least_kernel_percent >= ENDLESS_KERNEL_PERCENT
    return load is not None and is_endless and load.memory_percent < _BUSY_GPU_MEMORY_PERCENT


@dataclass
class Interval:
    """From one sample of a rank to a later one."""

    snapshot: Snapshot
    before: Sample
    after: Sample
    leaves_the_job: bool = False  # for an engine, or through a group made by hand

    # Each is worked out when asked for. Most ranks wait for others, and of those next to nothing is asked.
    @property
    def _seconds(self) -> float:
        return max(self.after.time - self.before.time, _SHORTEST_SECONDS)

    @cached_property
    def _earlier(self) -> dict[int, Usage]:
        return {thread.usage.id: thread.usage for thread in self.before.threads if thread.usage}

    @cached_property
    def _working(self) -> list[Thread]:
        return motion.working_threads(self.snapshot, self.after)

    @cached_property
    def _frames(self) -> list[Frame]:
        return [frame for thread in self._working for frame in self._stack(thread)]

    @cached_property
    def _loop(self) -> PollingLoop | None:
        return found[1] if (found := motion.polling(self.snapshot, self._frames)) else None

    @cached_property
    def _polls_workers(self) -> bool:
        return worker_poll(self._frames) is not None

    @cached_property
    def _awaited(self) -> list[Thread]:
        return self._working + motion.companions(self.snapshot, self.after, self._working)

    def _stack(self, thread: Thread) -> list[Frame]:
        return self.snapshot.stacks[thread.stack]

    def _spent(self, threads: list[Thread], field: Literal["cpu_seconds", "io_bytes", "wakeups"]) -> float:
        usages: list[Usage] = [thread.usage for thread in threads if thread.usage]
        return sum(_growth(getattr(self._earlier.get(now.id), field, None), getattr(now, field)) for now in usages)

    def _rate(self, field: str) -> float:
        return _growth(getattr(self.before, field), getattr(self.after, field)) / self._seconds

    def _is_in(self, roles: set[Role]) -> bool:
        return any(role(frame) in roles for frame in self._frames[:3])

    @property
    def _bystanders(self) -> list[Thread]:
        """Python threads that the working one does not wait for: heartbeats, log shippers, progress bars."""
        # A bare lock leaves no frame.
        on_a_lock = "futex" in self.after.kernel_wait and not self._is_in(TRAINING)
        if self._loop.polls_a_thread if self._loop else on_a_lock or self._is_in(WAITS_FOR_THREADS):
            return []
        return [thread for thread in self.after.threads if thread not in self._awaited and self._stack(thread)]

    @property
    def whole_cpu_share(self) -> float:
        return self._rate("cpu_seconds")

    @property
    def cpu_share(self) -> float:
        """A native library's own threads are in it, since it may have handed them the call."""
        spinner = self._working if self._loop and not self._loop.pauses else []
        # A sleep names nothing that it waits for, so it may be for any thread that computes.
        sleeps = self._loop or "nanosleep" in self.after.kernel_wait
        others = [thread for thread in self._bystanders if not (sleeps and self.computes_in(thread))]
        return self.whole_cpu_share - self._spent(others + spinner, "cpu_seconds") / self._seconds - self._proxy_share

    @property
    def _proxy_share(self) -> float:
        """NCCL's proxy thread spins while an op is open, one for each group. It has no name to be told by."""
        open_ops = sum(is_on_a_device(key) and issued > done for key, (issued, done) in self.after.calls.items())
        if not open_ops or not all(thread.usage for thread in self.after.threads):
            return 0.0
        return min(
            open_ops, max(0.0, self.whole_cpu_share - self._spent(self.after.threads, "cpu_seconds") / self._seconds)
        )

    def computes_in(self, thread: Thread) -> bool:
        is_busy = self._spent([thread], "cpu_seconds") / self._seconds > BUSY_SHARE
        return is_busy and not only_polls(self.snapshot, self._stack(thread))

    @property
    def computes(self) -> bool:
        """On a crowded machine a rank gets little of a core, but is always ready to run."""
        return self.cpu_share > BUSY_SHARE or (self.before.state == self.after.state == "R" and not self._loop)

    def work(self, waits_for_ranks: bool) -> Work | None:
        if self.after.gpu and self.after.gpu.memory_percent >= _BUSY_GPU_MEMORY_PERCENT:
            return "gpu"
        if self.leaves_the_job and self.working_companions:
            return "server"
        if waits_for_ranks:  # it may spin meanwhile
            return "receiving" if self._rate("received_bytes") > _BUSY_IO_RATE else None
        if self._polls_workers:  # its own CPU time and bytes are those of asking
            return "server" if self.working_companions else self._child_work()
        if self.computes:
            return "cpu"
        if not self._frames:
            return self._unseen_work()
        if self.working_companions:
            return self._network_work() or "server"
        return self._child_work() or self._network_work() or self._file_work()

    @property
    def awaited_companions(self) -> list[Companion]:
        """Not the one that only a heartbeat or a logger talks to, nor the keeper of a polled pool's queue."""
        threads = self._bystanders + self._working * self._polls_workers if self.after.companions else []
        bystanders = {thread.usage.id for thread in threads if thread.usage}
        return [
            each
            for each in self.after.companions
            if each.named or set(each.waiters) - bystanders or (each.receives and self.leaves_the_job)
        ]

    @property
    def working_companions(self) -> list[Companion]:
        """Each process is judged alone, or the ticks of many idle ones would add up."""
        earlier = {each.pid: each for each in self.before.companions}
        return [now for now in self.awaited_companions if now.pid in earlier and self._works(earlier[now.pid], now)]

    def _works(self, then: Companion, now: Companion) -> bool:
        first, last = (_main_thread(sample, now.pid) for sample in (self.before, self.after))
        if self._only_feeds_an_engine(now, last):
            return False
        if first and last:
            if motion.has_stepped(first.engine, last.engine) or last in self.stirring:
                return True
            stance = engines.stance(self.snapshot.stacks.get(last.stack, []), last.runs and kernel_spins(now))
            if stance is not Stance.OWN:  # any of its threads may spin meanwhile, and an idle engine's talk
                return now.gpu_memory_percent >= _BUSY_GPU_MEMORY_PERCENT
        share = (_growth(then.cpu_seconds, now.cpu_seconds) - _SKEW * self._spent_on_polling(now)) / self._seconds
        return (
            share > (_READY_SHARE if then.runs and now.runs else BUSY_SHARE)
            or now.gpu_memory_percent >= _BUSY_GPU_MEMORY_PERCENT
            or _growth(then.io_bytes, now.io_bytes) > _BUSY_IO_RATE * self._seconds
            or _growth(then.received_bytes, now.received_bytes) > _DOWNLOAD_RATE * self._seconds
            or any(each.pid == now.pid and is_between_pieces_of_work(self.snapshot, each) for each in self.stirring)
        )

    def _only_feeds_an_engine(self, process: Companion, main: Sleeper | None) -> bool:
        """A server takes requests and answers health checks, whether or not its engine gets on with what it has."""
        beneath = {each.pid for each in self.after.companions if each.server == process.pid}
        has_work = any(each.pid in beneath and each.engine and each.engine.in_hand for each in self.after.sleepers)
        return has_work and main is None

    def _spent_on_polling(self, process: Companion) -> float:
        """By its threads that only poll at both ends. One that stays on a line while a kernel spins waits for that."""
        earlier = {each.thread: each for each in self.before.sleepers if each.pid == process.pid}
        pairs = [
            (earlier[now.thread], now)
            for now in self.after.sleepers
            if now.pid == process.pid and now.thread in earlier
        ]
        return sum(
            _growth(then.cpu_seconds, now.cpu_seconds)
            for then, now in pairs
            if (kernel_spins(process) and then.stack == now.stack)
            or all(only_polls(self.snapshot, self.snapshot.stacks.get(each.stack, [])) for each in (then, now))
        )

    def _unseen_work(self) -> Work | None:
        """Without a stack, any sign of life has to count."""
        signs = ("wakeups", "io_bytes", "received_bytes")
        return self._child_work() or ("cpu" if any(map(self._rate, signs)) else None)

    def _child_work(self) -> Work | None:
        if self._rate("children_cpu_seconds") > BUSY_SHARE:
            return "child"
        waits = self._loop.polls_a_child if self._loop else self._is_in(WAITS_FOR_CHILDREN)
        waits = waits or self._polls_workers or self.after.kernel_wait == "do_wait"
        stirs = self.before.children_io_bytes not in (None, self.after.children_io_bytes)
        return "child" if waits and (stirs or any(each.thread is None for each in self.stirring)) else None

    @property
    def stirring(self) -> list[Sleeper]:
        """A child that pauses between pieces of work, as for a rate limit, uses next to no CPU."""
        place = partial(motion.place_of_sleeper, self.snapshot)
        earlier = {(each.pid, each.thread): place(each) for each in self.before.sleepers}
        return [each for each in self.after.sleepers if earlier.get((each.pid, each.thread)) not in (None, place(each))]

    def _network_work(self) -> Work | None:
        """Traffic is counted by process. It is the working thread's if that is in a socket call and was woken."""
        if self._loop and not self._loop.polls_a_thread:
            return None
        on_a_socket = [thread for thread in self._awaited if self._is_on_a_socket(thread)]
        woken = self._spent(on_a_socket, "wakeups") > 0 or any(thread.usage is None for thread in on_a_socket)
        sleeps = "nanosleep" in self.after.kernel_wait and not self._loop
        if self._rate("received_bytes") > (0 if woken else _DOWNLOAD_RATE) and not sleeps:
            return "receiving"
        return "sending" if woken and self._rate("sent_bytes") else None

    def _is_on_a_socket(self, thread: Thread) -> bool:
        roles = [role(frame) for frame in self._stack(thread)[:3]]
        # In a socket's own methods, or a native library, no frame says so.
        in_a_native_call = bool(roles) and roles[0] not in HOST_WAITS and "futex" not in self.after.kernel_wait
        return in_a_native_call or Role.SOCKET_WAIT in roles or Role.EVENT_LOOP in roles

    def _file_work(self) -> Work | None:
        """Whatever the working thread itself reads or writes counts, its output too. A polling loop's does not."""
        polls = self._loop or Role.FILE_LOCK in map(role, self._frames)  # a soft lock's file is read at each try
        if not polls and self._spent(self._awaited, "io_bytes"):
            return "files"
        idle = self._bystanders + (self._working if polls else [])
        return (
            "files"
            if self._rate("io_bytes") - _SKEW * self._spent(idle, "io_bytes") / self._seconds > _BUSY_IO_RATE
            else None
        )
