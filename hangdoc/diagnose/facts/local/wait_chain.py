"""Follows one rank's wait from thread to thread, and from process to process, to its end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts import engines
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.local import holding, into_engines, servers
from hangdoc.diagnose.facts.local.actors import Actor, Host
from hangdoc.diagnose.facts.local.into_engines import Part
from hangdoc.diagnose.frameworks import awaits_batch, worker_poll
from hangdoc.diagnose.frameworks.engines import moves_weights
from hangdoc.diagnose.frameworks.python import BETWEEN_PROCESSES, SERVES_A_QUEUE
from hangdoc.diagnose.frameworks.pytorch import REBUILDS_A_TENSOR
from hangdoc.diagnose.model.engines import Stance
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import TRAINING, Role
from hangdoc.evidence.host import STOPPED_STATES, Lock, Process

_MAX_STEPS = 12
_MAX_CANDIDATES = 8
_MAX_VISITS = 200


class Wait(Enum):
    """What leads from one thread to the next."""

    WORKER = auto()  # of a DataLoader
    CHILD = auto()
    JOIN = auto()
    LOCK = auto()
    SIGNAL = auto()  # a queue, event or future that the next one serves
    SERVER = auto()  # a companion, behind a socket
    NAMED = auto()  # a companion that only --also leads to
    ENGINE = auto()  # the process of an engine that its others wait for


class End(Enum):
    """What the last thread does. Of several that may be awaited, the first here counts."""

    RUNS = auto()
    LOCK_FILE = auto()
    CYCLE = auto()
    FORKED_LOCK = auto()
    STOPPED = auto()
    IO = auto()
    SLEEPS = auto()
    ABANDONED = auto()  # waits on a lock, queue or event that no thread is seen to hold or serve
    NATIVE_LOCK = auto()
    SPINS = auto()  # a companion's thread that only polls, or waits for its GPU or for other processes
    AWAITS_WEIGHTS = auto()
    AWAITS = auto()  # a companion's coroutine
    IDLE_CHILDREN = auto()
    IDLE_WORKER = auto()  # of an engine, which has not come to the call
    IDLE_SERVER = auto()
    UNSEEN = auto()


_MAY_AWAIT_AN_ENGINE = (End.IDLE_SERVER, End.UNSEEN, End.AWAITS, End.ABANDONED, End.SPINS, End.SLEEPS)


@dataclass(frozen=True)
class Step:
    actor: Actor
    wait: Wait
    awaited: Actor


@dataclass(frozen=True)
class WaitChain:
    rank: RankState
    host: Host
    last: Actor
    steps: tuple[Step, ...] = ()  # in a cycle, the last one is that of `last`, and leads back
    end: End = End.UNSEEN
    guessed: bool = False  # at some step, nothing said which of several is the awaited one
    engine: tuple[Part, ...] = ()  # all the processes of one that it leads into
    asks: bool = True  # or else the rank sends weights there

    @property
    def actors(self) -> list[Actor]:
        return list(dict.fromkeys([*(step.actor for step in self.steps), self.last]))

    @property
    def worker(self) -> Actor | None:
        return next((step.awaited for step in self.steps if step.wait is Wait.WORKER), None)

    @property
    def to_a_server(self) -> Step | None:
        return next((step for step in self.steps if step.wait in (Wait.SERVER, Wait.NAMED, Wait.ENGINE)), None)

    @property
    def to_an_engine(self) -> Step | None:
        return next((step for step in self.steps if step.wait is Wait.ENGINE), None)

    @property
    def awaits_a_batch(self) -> bool:
        return any(map(awaits_a_batch, self.actors))

    @property
    def left_the_rank(self) -> bool:
        return self.last.process is not self.host.own

    def ending(self, end: End) -> WaitChain:
        return replace(self, end=end)


@once_per_case
def wait_chains(case: Case) -> list[WaitChain]:
    """Of the ranks that rest, and wait for no other rank."""
    apart = ("stopped", "prompt", "idle", "ray", "weights")
    resting = (rank for rank in case.awaited if case.is_settled(rank) and rank.state not in apart)
    return [follow(case, rank) for rank in resting]


def follow(case: Case, rank: RankState) -> WaitChain:
    host = Host(case, rank)
    follower = _Follower()
    start = WaitChain(rank, host, host.start)
    if rank.state == "engine" and rank.last:
        receivers = [
            host.processes[each.pid] for each in rank.last.companions if each.receives and each.pid in host.processes
        ]
        sends = engines.sends(case.snapshot, rank)
        parts = into_engines.parts(host, receivers, any_may_receive=sends)
        if parts and (sends or not into_engines.is_idle(parts)):
            return follower.into_an_engine(replace(start, asks=not sends), parts)
        if sends:
            return follower.to_a_named_server(replace(start, asks=False))
    return follower.to_a_named_server(follower.on(start))


def lock_of(actor: Actor) -> Lock | None:
    return actor.process.locks.get(actor.waits_on or 0)


def wants_to_enter(actor: Actor) -> bool:
    """It waits to take a lock, and not for a signal."""
    lock = lock_of(actor)
    enters_a_condition = lock and lock.kind == "condition" and actor.frames[0].function in ("__enter__", "acquire")
    return bool(enters_a_condition or (lock and lock.kind in ("lock", "rlock")))


def awaits_a_batch(actor: Actor) -> bool:
    """And has not called back into the user's code, as unpickling a batch may."""
    callers = (frame for frame in actor.frames if frameworks.origin(frame) != "stdlib")
    frame = next((frame for frame in callers if not REBUILDS_A_TENSOR.match(frame.file)), None)
    return bool(frame and awaits_batch(frame))


def awaits_a_task(actor: Actor) -> bool:
    roles = (role for role in map(frameworks.role, actor.frames) if role is not Role.THREAD_WAIT)
    return next(roles, None) is Role.POOL_WAIT and actor.is_in(Role.THREAD_WAIT, 1)


def is_in_io(actor: Actor) -> bool:
    if actor.call:
        return actor.call.action not in ("futex", "sleep", "child", "lock")
    return actor.thread.state == "D" or (actor.thread.state != "R" and actor.is_in(Role.SOCKET_WAIT, 1))


class _Follower:
    def __init__(self) -> None:
        self._visits_left = _MAX_VISITS

    def on(self, chain: WaitChain) -> WaitChain:
        actor = chain.last
        self._visits_left -= 1
        if len(chain.steps) >= _MAX_STEPS or self._visits_left < 0:
            return chain
        if actor.process.state in STOPPED_STATES:
            return chain.ending(End.STOPPED)
        if actor.process.server and servers.is_at_work(chain.host, actor):
            return chain.ending(End.RUNS)
        if actor.process.server and servers.spins(chain.host, actor):
            return chain.ending(End.SPINS)
        if actor.thread.is_a_task:
            return self._from_a_task(chain)
        if actor.thread.lock_file or actor.is_in(Role.FILE_LOCK):
            return chain.ending(End.LOCK_FILE)
        if awaits_a_batch(actor):
            workers = [child for child in chain.host.children_of(actor.process) if self._may_load(chain.host, child)]
            return self._to_children(chain, Wait.WORKER, workers)
        if worker_poll(actor.frames) is not None:
            pool = [child for child in chain.host.children_of(actor.process) if _is_of_a_pool(chain.host, child)]
            return self._to_children(chain, Wait.CHILD, [each for each in pool if not _is_a_manager(chain.host, each)])
        if actor.thread.joins is not None:
            joined = [each for each in chain.host.threads_of(actor.process) if each.thread.ident == actor.thread.joins]
            return self._to_one_of(chain, Wait.JOIN, joined)
        if wants_to_enter(actor):
            return self._to_the_holder(chain)
        if awaits_a_task(actor):
            return self._to_the_pool(chain)
        if lock_of(actor) and not _is_between_processes(actor):
            return self._to_whoever_serves(chain)
        return self._in_a_call(chain)

    def _in_a_call(self, chain: WaitChain) -> WaitChain:
        actor, children = chain.last, chain.host.children_of(chain.last.process)
        action = actor.call.action if actor.call else None
        if actor.channel and actor.channel.other_end:
            at_the_other_end = {party.pid for party in actor.channel.other_end}
            beneath = [each for each in chain.host.beneath(actor.process) if each.pid in at_the_other_end]
            topmost = [each for each in beneath if each.parent not in {other.pid for other in beneath}]
            named = [each for each in children if each.pid == actor.thread.awaits_child]
            if awaited := named or [each for each in topmost if not each.idle]:
                return self._to_children(chain, Wait.CHILD, awaited)
        if behind := servers.behind_the_sockets(chain.host, actor):
            further = self._to_servers(chain, Wait.SERVER, behind)
            if further.end is not End.IDLE_SERVER or not servers.may_await_another(actor):
                return further
        if is_in_io(actor):
            return chain.ending(End.IO)
        if action == "child" or (action != "futex" and actor.is_in(Role.CHILD_WAIT, 2)):
            pid = (actor.call and actor.call.child) or actor.thread.awaits_child
            return self._to_children(chain, Wait.CHILD, [each for each in children if pid in (None, each.pid)])
        if action == "sleep":
            return chain.ending(End.SLEEPS)
        if actor.thread.state == "R" or frameworks.resting_role(actor.frames) in TRAINING:
            return chain.ending(End.RUNS if actor.thread.state == "R" else End.UNSEEN)
        # A thread that waits for the interpreter's own lock does so with a timeout.
        return chain.ending(
            End.NATIVE_LOCK if actor.call and action == "futex" and not actor.call.timed else End.UNSEEN
        )

    def to_a_named_server(self, chain: WaitChain) -> WaitChain:
        """From a wait that shows no other side. Nothing but the user's word says that it is for this process."""
        channel, host = chain.last.channel, chain.host
        named = [each for each in host.processes.values() if each.named]
        is_open = chain.end in (End.NATIVE_LOCK, End.UNSEEN) or (chain.end is End.SLEEPS and chain.rank.polls)
        is_open |= chain.end is End.IO and not (channel and (channel.kind == "file" or channel.to_store))
        if chain.to_a_server or not named or not (chain.rank.work == "server" or (is_open and not chain.rank.busy)):
            return chain
        if chain.end in (End.CYCLE, End.FORKED_LOCK, End.LOCK_FILE, End.STOPPED):
            return chain
        further = self._to_servers(replace(chain, end=End.UNSEEN), Wait.NAMED, named)
        if further.end in (End.IDLE_SERVER, End.UNSEEN):
            return chain
        return replace(further, guessed=further.guessed or further.end is not End.RUNS)

    def _to_servers(self, chain: WaitChain, wait: Wait, found: list[Process]) -> WaitChain:
        chains = [self._to_a_server(chain, wait, server) for server in found]
        best = min(chains, key=lambda each: each.end.value)
        return replace(best, guessed=True) if len(chains) > 1 and best.end is not End.RUNS else best

    def _to_a_server(self, chain: WaitChain, wait: Wait, server: Process) -> WaitChain:
        host = chain.host
        handlers, is_certain = servers.handlers(host, server, chain.last.thread.peers)
        if handlers:
            found = self._to_one_of(chain, wait, handlers)
            found = replace(found, guessed=found.guessed or not (is_certain or found.end is End.RUNS))
        else:
            main = host.main_of(server)
            end = End.STOPPED if server.state in STOPPED_STATES else End.IDLE_SERVER if main.frames else End.UNSEEN
            found = replace(chain, steps=(*chain.steps, Step(chain.last, wait, main)), last=main, end=end)
        return self._to_its_engine(found, server)

    def _to_its_engine(self, chain: WaitChain, server: Process) -> WaitChain:
        """A server hands a request to its child through a queue or a socket that shows no other side."""
        host, channel = chain.host, chain.last.channel
        beneath = host.beneath(server)
        whole = host.processes.get(server.server or 0, server)
        parts = into_engines.parts(host, [whole, *host.beneath(whole)])
        if not parts and engines.has_a_foreign_group(chain.rank):
            parts = into_engines.parts(host, [server], any_may_receive=True)
            parts = [each for each in parts if each.stance is Stance.AWAITS_WEIGHTS]
        if parts and not (into_engines.is_idle(parts) or wants_to_enter(chain.last)):
            into = next(index for index, step in enumerate(chain.steps) if step.awaited.process is server)
            asked = replace(chain, steps=chain.steps[:into], last=chain.steps[into].actor, guessed=False)
            return self.into_an_engine(replace(asked, end=End.UNSEEN), parts)
        if chain.end is End.RUNS or chain.last.process is not server:
            return chain
        if working := [each for each in beneath if each.pid in host.working]:
            return self._to_one_of(chain, Wait.CHILD, servers.handlers(host, working[0], [])[0])
        is_open = chain.end in _MAY_AWAIT_AN_ENGINE and not wants_to_enter(chain.last)
        is_open |= chain.end is End.IO and channel is not None and channel.kind == "socket"
        handlers = [actor for each in beneath for actor in servers.handlers(host, each, [])[0]]
        if not (is_open and handlers):
            return chain
        return self._to_one_of(replace(chain, guessed=True, end=End.UNSEEN), Wait.CHILD, handlers)

    def into_an_engine(self, chain: WaitChain, parts: list[Part]) -> WaitChain:
        awaited = into_engines.awaited(parts)
        is_known = all(each.actor.process.title or moves_weights(each.actor.frames) for each in awaited)
        is_the_only_member = len(parts) == 1 and engines.has_a_foreign_group(chain.rank)
        chain = replace(chain, engine=tuple(parts), guessed=not (is_known or is_the_only_member))
        at_work = [each for each in (*awaited, *parts) if each.actor.process.pid in chain.host.working]
        if not at_work and awaited[0].stance is Stance.OWN:
            return self._to_one_of(chain, Wait.ENGINE, [each.actor for each in awaited])
        first = (at_work or awaited)[0]
        ends = {Stance.IDLE: End.IDLE_WORKER, Stance.AWAITS_WEIGHTS: End.AWAITS_WEIGHTS}
        end = End.RUNS if at_work else ends.get(first.stance, End.SPINS)
        return replace(
            chain, steps=(*chain.steps, Step(chain.last, Wait.ENGINE, first.actor)), last=first.actor, end=end
        )

    def _from_a_task(self, chain: WaitChain) -> WaitChain:
        """Its loop watches the sockets of all its tasks, and its pool's threads work for any of them."""
        host, task = chain.host, chain.last
        if task.frames[0].function == "sleep":
            return chain.ending(End.SLEEPS)
        threads = [each for each in host.threads_of(task.process) if not each.thread.is_a_task]
        if handed_on := [each for each in threads if servers.is_occupied(host, each) and each.user_frames]:
            return self._to_one_of(replace(chain, guessed=True), Wait.SIGNAL, handed_on)
        loops = [each for each in threads if servers.awaits_requests(each)]
        if behind := [server for loop in loops for server in servers.behind_the_sockets(host, loop)]:
            further = self._to_servers(chain, Wait.SERVER, behind)
            if further.end not in (End.IDLE_SERVER, End.UNSEEN):
                return replace(further, guessed=further.guessed or further.end is not End.RUNS)
        return chain.ending(End.AWAITS)

    @staticmethod
    def _may_load(host: Host, child: Process) -> bool:
        main = host.main_of(child)
        has_no_stack = not main.frames and child.name == host.own.name
        return not child.of_a_pool and (child.idle or has_no_stack or main.is_in(Role.LOADER_WORKER))

    def _to_children(self, chain: WaitChain, wait: Wait, children: list[Process]) -> WaitChain:
        at_work = [chain.host.main_of(child) for child in children if not child.idle or child.state in STOPPED_STATES]
        if children and not at_work:
            return chain.ending(End.IDLE_CHILDREN)
        return self._to_one_of(chain, wait, at_work)

    def _to_the_holder(self, chain: WaitChain) -> WaitChain:
        actor, lock = chain.last, lock_of(chain.last)
        assert lock
        threads = chain.host.threads_of(actor.process)
        if lock.owner:
            holders = [each for each in threads if each.thread.ident == lock.owner]
        else:
            holders = [each for each in threads if holding.held(chain.host.code, each, actor.waits_on)]
        if holders:
            # A lock has one holder. If the source allows several, its own thread is the least likely.
            others = [each for each in holders if each is not actor]
            return self._to_one_of(
                replace(chain, guessed=chain.guessed or len(holders) > 1), Wait.LOCK, others or holders
            )
        if not lock.held:
            return chain
        if chain.left_the_rank and actor.process.forked and (lock.owner or not self._helpers(chain)):
            return chain.ending(End.FORKED_LOCK)
        return self._to_an_unnamed_thread(chain, Wait.LOCK)

    def _to_the_pool(self, chain: WaitChain) -> WaitChain:
        threads = chain.host.threads_of(chain.last.process)
        tasks = [each for each in threads if each.is_in(Role.POOL_TASK) and _has_a_task(each)]
        forked = [child for child in chain.host.children_of(chain.last.process) if _is_of_a_pool(chain.host, child)]
        others = [each for each in tasks if each is not chain.last]
        if forked and not others:
            return self._to_children(chain, Wait.CHILD, forked)
        # run_coroutine_threadsafe() gives such a future too, and its loop may have no frame but threading's.
        if not tasks and (loops := [each for each in threads if each.thread.peers and each is not chain.last]):
            return self._to_one_of(chain, Wait.SIGNAL, loops)
        # A future does not know its pool. With a thread to spare, or processes too, there may be a second one.
        has_spare = any(each.frames and each.frames[0].function in ("_worker", "worker") for each in threads)
        doubted = replace(chain, guessed=True) if forked or (has_spare and chain.last in tasks) else chain
        return self._to_one_of(doubted, Wait.SIGNAL, others or tasks) if tasks else self._to_whoever_serves(chain)

    def _to_whoever_serves(self, chain: WaitChain) -> WaitChain:
        key = chain.last.waits_on
        helpers = [each for each in self._helpers(chain) if key is None or each.waits_on != key]
        named = [each for each in helpers if holding.uses(chain.host.code, each, key)]
        return self._to_one_of(chain, Wait.SIGNAL, named) if named else self._to_an_unnamed_thread(chain, Wait.SIGNAL)

    def _to_an_unnamed_thread(self, chain: WaitChain, wait: Wait) -> WaitChain:
        """No thread's code names the object. One that is stuck itself may still be the one to get there."""
        helpers = self._helpers(chain)
        doubted = replace(chain, guessed=True)
        stuck = [each for each in helpers if is_in_io(each) or wants_to_enter(each) or awaits_a_batch(each)]
        if stuck:
            return self._to_one_of(doubted, wait, stuck)
        if not (chain.last.caller and frameworks.is_user_code(chain.last.caller)):
            return chain
        timers = [each for each in chain.host.threads_of(chain.last.process) if frameworks.is_a_timer(each.frames)]
        return (doubted if helpers or timers else chain).ending(End.ABANDONED)

    @staticmethod
    def _helpers(chain: WaitChain) -> list[Actor]:
        """The other threads that run the user's code, or that of the library which waits."""
        actor = chain.last
        package = frameworks.package(actor.caller) if actor.caller else None
        return [
            each
            for each in chain.host.threads_of(actor.process)
            if each is not actor and (each.user_frames or (each.caller and frameworks.package(each.caller) == package))
            if not actor.process.server or servers.may_help(chain.host, each)
        ]

    def _to_one_of(self, chain: WaitChain, wait: Wait, candidates: list[Actor]) -> WaitChain:
        found = []
        for candidate in candidates[:_MAX_CANDIDATES]:
            further = replace(chain, steps=(*chain.steps, Step(chain.last, wait, candidate)))
            is_back = candidate in chain.actors
            found.append(further.ending(End.CYCLE) if is_back else self.on(replace(further, last=candidate)))
        best = min(found, key=lambda each: each.end.value, default=chain)
        # Any stuck worker holds a loader up. Of other threads and children, one that gets on may be enough.
        differ = wait is not Wait.WORKER and len({(each.end, each.last.own_frame) for each in found}) > 1
        return replace(best, guessed=True) if differ else best


def _is_between_processes(actor: Actor) -> bool:
    return any(BETWEEN_PROCESSES.match(frame.file) for frame in actor.frames[:1])


def _has_a_task(actor: Actor) -> bool:
    return frameworks.role(actor.frames[0]) is not Role.POOL_TASK


def _is_a_manager(host: Host, child: Process) -> bool:
    return any(
        SERVES_A_QUEUE.match(frame.file) and frame.function == "serve_forever" for frame in host.main_of(child).frames
    )


def _is_of_a_pool(host: Host, child: Process) -> bool:
    main = host.main_of(child)
    is_of_multiprocessing = any(BETWEEN_PROCESSES.match(frame.file) for frame in main.frames)
    return child.of_a_pool or (is_of_multiprocessing and not main.is_in(Role.LOADER_WORKER))
