"""The threads and processes of one rank, as the last close look found them."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts import motion
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.commands import on_host
from hangdoc.diagnose.facts.pauses import is_between_pieces_of_work
from hangdoc.diagnose.facts.work import Interval, kernel_spins
from hangdoc.diagnose.frameworks.python import HOUSEKEEPER
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.model.result import Location
from hangdoc.diagnose.model.roles import TRAINING, Role
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.host import Call, Channel, HostThread, HostWaits, Party, Process
from hangdoc.evidence.snapshot import Frame

_RECENT_SAMPLES = 4


@dataclass(eq=False)
class Actor:
    """One thread, of the rank, of a process beneath it or of a companion."""

    process: Process
    thread: HostThread
    frames: list[Frame]  # innermost first
    variables: dict[int, Variables] = field(default_factory=dict)  # by frame index
    waits_on: int | None = None  # key in Process.locks

    @property
    def call(self) -> Call | None:
        return self.thread.call

    @property
    def channel(self) -> Channel | None:
        return self.call.channel if self.call else None

    @property
    def user_frames(self) -> list[tuple[int, Frame]]:
        return [(index, frame) for index, frame in enumerate(self.frames) if frameworks.is_user_code(frame)]

    @property
    def own_frame(self) -> Frame | None:
        return frameworks.own_frame(self.frames)

    @property
    def location(self) -> Location | None:
        return Location.of_any(self.shown_frame)

    @property
    def shown_frame(self) -> Frame | None:
        """A companion is often an installed program, with no line of the user's."""
        return self.own_frame or (self.caller if self.process.server else None)

    @property
    def caller(self) -> Frame | None:
        return frameworks.caller(self.frames)

    def is_in(self, role: Role, depth: int | None = None) -> bool:
        return role in map(frameworks.role, self.frames[:depth])


class Host:
    def __init__(self, case: Case, rank: RankState) -> None:
        self.code, self.snapshot = case.code, case.snapshot
        look = present_look(rank)
        processes = look.processes if look else [Process(rank.rank.pid or 0)]
        self.own = processes[0]
        self.processes = {process.pid: process for process in processes}
        # Under Lightning, the other ranks are children of rank 0.
        self._other_ranks = {each.pid for each in processes if (rank.rank.host, each.pid) in case.by_process}
        self.command = partial(on_host, case.snapshot, rank.rank.host)
        self._actors = {
            process.pid: [
                Actor(process, thread, case.snapshot.stacks.get(thread.stack or "", []), thread.locals)
                for thread in process.threads
            ]
            for process in processes
        }
        for actors in self._actors.values():
            for actor in actors:
                actor.waits_on = actor.thread.waits_on or _named_on_its_line(case.code, actor)
        self.start = self._working_actor(case, rank)
        # Of the companions: the processes that work, and the threads that get on between pauses.
        recent = rank.rank.samples[-min(rank.still_samples, _RECENT_SAMPLES) :] if rank.busy else []
        intervals = [
            Interval(case.snapshot, *pair, rank.state == "engine") for pair in pairwise(recent) if pair[1].companions
        ]
        self.working = {each.pid for interval in intervals for each in interval.working_companions}
        self.behind_a_kernel = {each.pid for each in rank.last.companions if kernel_spins(each)} if rank.last else set()
        self.stirring = {
            each.thread
            for interval in intervals
            for each in interval.stirring
            if is_between_pieces_of_work(case.snapshot, each)
        }

    def _working_actor(self, case: Case, rank: RankState) -> Actor:
        assert rank.last
        for working in motion.working_threads(case.snapshot, rank.last)[:1]:
            for actor in self.threads_of(self.own):
                if working.joined and not rank.roles & TRAINING:  # the path comes to it from the main thread
                    return self.main_of(self.own)
                same_id = working.usage is not None and working.usage.id == actor.thread.id
                if actor.thread.main if working.main else same_id or actor.thread.stack == working.stack:
                    actor.variables = working.locals if actor.thread.stack == working.stack else {}
                    return actor
        unread = next((actor.thread for actor in self.threads_of(self.own) if not actor.frames), None)
        thread = unread or HostThread(main=True, state=rank.last.state)
        return Actor(self.own, thread, rank.frames, dict(enumerate(rank.variables)))

    def threads_of(self, process: Process) -> list[Actor]:
        return self._actors[process.pid]

    def main_of(self, process: Process) -> Actor:
        threads = self.threads_of(process)
        if not any(actor.thread.main for actor in threads):
            threads.append(Actor(process, HostThread(main=True, state=process.state), []))
        return next(actor for actor in threads if actor.thread.main)

    def children_of(self, process: Process) -> list[Process]:
        """Those that it may be waiting for. A fork server's children count as its own."""
        found = []
        for child in self.processes.values():
            if child.parent == process.pid and child.pid not in self._other_ranks:
                keeps_house = not child.forked and any(HOUSEKEEPER.match(f.file) for f in self.main_of(child).frames)
                found += self.children_of(child) if keeps_house else [child]
        return found

    def beneath(self, process: Process) -> list[Process]:
        return [each for child in self.children_of(process) for each in (child, *self.beneath(child))]


def _named_on_its_line(code: CodeIndex, actor: Actor) -> int | None:
    """The kernel's wait does not lead to the lock from Python 3.13 on, and a SimpleQueue has no frame."""
    names, frame = actor.thread.lock_names.get(0), actor.own_frame
    scope = code.scope_of(frame) if frame and names else None
    is_blocked = actor.call.action == "futex" if actor.call else actor.thread.state != "R"
    if not (scope and frame and names and is_blocked):
        return None
    taken = [node.context_expr for node in scope.parents if isinstance(node, ast.withitem)]
    methods = (call.func for call in scope.calls if isinstance(call.func, ast.Attribute))
    taken += [method.value for method in methods if method.attr in ("acquire", "get")]
    keys = [names.get(ast.unparse(node), 0) for node in taken if node.lineno == frame.line]
    locks = [(key, actor.process.locks[key]) for key in keys if key in actor.process.locks]
    mine = actor.thread.ident
    fitting = [
        key for key, lock in locks if lock.kind == "queue" or (lock.held and not (lock.owner and lock.owner == mine))
    ]
    return fitting[-1] if fitting else None


def present_look(rank: RankState) -> HostWaits | None:
    """One from before the rank came to its present place says nothing about it."""
    look = rank.rank.host_waits
    return look if look and rank.last and look.time >= rank.last.time - rank.still_seconds else None


def rank_behind(case: Case, host: str | None, party: Party) -> RankState | None:
    """The rank that this process is, or else the nearest one above it."""
    return next(filter(None, (case.by_process.get((host, pid)) for pid in (party.pid, *party.ancestors))), None)
