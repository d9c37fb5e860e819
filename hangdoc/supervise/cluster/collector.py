"""Answers for the ranks of one host. It judges nothing: the rank that they wait for may be elsewhere."""

from __future__ import annotations

import os
import time
from dataclasses import replace

import msgspec

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.markers import SLURM_NODE
from hangdoc.collect.system import procfs
from hangdoc.diagnose.pipeline.cluster.likeness import roster_of
from hangdoc.diagnose.pipeline.status import status_of
from hangdoc.errors import CannotLook, is_debugging, own_fault
from hangdoc.evidence import fileformat
from hangdoc.evidence.hosts import Roster
from hangdoc.supervise.cluster import messages
from hangdoc.supervise.cluster.messages import Answer, Beat, Done, Evidence, Failure, Listing, Order
from hangdoc.supervise.ending import kill
from hangdoc.supervise.watch.job_watch import JobWatch
from hangdoc.supervise.watch.pauses import longest_wait
from hangdoc.supervise.watch.watcher import Watcher

# In case the next request never comes.
_LONGEST_HOLD_SECONDS = 120.0
_HELD_POLL_SECONDS = 0.2


class Collector:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._held_until = 0.0

    @property
    def is_held(self) -> bool:
        """In the middle of a look, when a routine poll would thin the evidence out."""
        return time.monotonic() < self._held_until

    def seconds_to_next_poll(self) -> float:
        seconds = self.watcher.seconds_to_next_poll()  # always, or the watcher would think that it had been suspended
        return _HELD_POLL_SECONDS if self.is_held else seconds

    @property
    def watch(self) -> JobWatch | None:
        """Of several jobs side by side, the one that goes on elsewhere."""
        living = [watch for watch in self.watcher.watches if watch.capture.living_ids()]
        return max(reversed(living), key=lambda watch: watch.job.is_a_part, default=None)

    def answer(self, order: Order) -> Answer:
        is_of_a_look = isinstance(order, messages.Look | messages.Confirm | messages.Send)
        try:
            return self._answer(order, self.watch)
        except CannotLook as error:
            return Failure(error.cause, error.remedy)
        except Exception as error:
            if is_debugging():
                raise
            return Failure(f"{own_fault(error)}.", "Please report it.")
        finally:
            self._held_until = time.monotonic() + _LONGEST_HOLD_SECONDS if is_of_a_look else 0.0

    def _answer(self, order: Order, watch: JobWatch | None) -> Answer:
        match order:
            case messages.Pulse():
                return self._beat(watch)
            case messages.Look() if watch:
                watch.capture.ras.is_wanted = 0 in watch.job.ranks  # its evidence is always fetched
                watch.last_look(hurried=False, may_pause=False, seconds=order.seconds)
            case messages.Confirm():
                return Listing(self._roster(watch))
            case messages.Send():
                return (watch and _evidence(watch, order.unwind)) or Failure(
                    "Its ranks ended while hangdoc looked.", ""
                )
            case messages.End() if self.watcher.latest:
                outcome = kill.end_job(self.watcher.latest.job)
                return Done(outcome.count, outcome.left)
        return Done()

    def _beat(self, watch: JobWatch | None) -> Beat:
        if watch is None or watch.case is None:
            return Beat(is_over=watch is None and not self.watcher.may_see_ranks_start)
        case, now = watch.case, time.monotonic()
        return Beat(
            [replace(rank, seen_at=round(rank.seen_at - now, 1)) for rank in status_of(case).ranks],
            watch.job.mark,
            case.all_wait,
            case.suspended,
            longest_wait(case),
            watch.rounds > 1,
            watch.is_refused,
            paces=watch.paces,
        )

    def ended_ranks(self) -> list[int]:
        """Once none is left here."""
        latest = self.watcher.latest
        return sorted(latest.job.ranks) if latest and not latest.capture.living_ids() else []

    def _roster(self, watch: JobWatch | None) -> Roster:
        if watch is None:
            return Roster([], dead=self.ended_ranks())
        watch.capture.sample()
        return roster_of(watch.capture.snapshot(), foreign_pids(watch.job))


def foreign_pids(job: Job) -> set[int]:
    """Ranks in another network namespace, or of another slurmd. Where several hosts list a rank, this decides."""
    ours = procfs.link(os.getpid(), "ns/net"), os.environ.get(SLURM_NODE)
    processes = (member.process for member in job.members)
    return {
        each.pid
        for each in processes
        if procfs.link(each.pid, "ns/net") != ours[0]
        or (ours[1] and (each.environment or {}).get(SLURM_NODE) != ours[1])
    }


def _evidence(watch: JobWatch, unwind: list[str]) -> Evidence | None:
    for id in unwind:
        watch.capture.add_native_frames(id)
    snapshot = watch.capture.snapshot()
    if not snapshot.ranks:
        return None
    snapshot.missing = []  # the roster has the dead, and all others would be most of the message
    return Evidence(msgspec.Raw(fileformat.encode(snapshot).rstrip()))
