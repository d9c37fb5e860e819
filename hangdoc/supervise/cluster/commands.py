"""`dump` and `watch` with --hosts, --hostfile, --slurm or --via."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from hangdoc.collect.discovery.target import find_job
from hangdoc.collect.remote import slurm
from hangdoc.collect.remote.fleet import Fleet
from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import Gap, name_hosts
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.cluster import messages
from hangdoc.supervise.cluster.cluster_watcher import ClusterWatcher
from hangdoc.supervise.cluster.coordinator import Coordinator
from hangdoc.supervise.cluster.host_options import HostOptions
from hangdoc.supervise.cluster.job_choice import choose
from hangdoc.supervise.cluster.messages import Done, Offers, Wanted
from hangdoc.supervise.dump import require_a_stack
from hangdoc.supervise.ending import kill
from hangdoc.supervise.ending.policy import Policy
from hangdoc.supervise.watch.command import LINGER_SECONDS, NO_RANKS_YET
from hangdoc.supervise.watch.display import Display
from hangdoc.supervise.watch.watcher import limit_told

_RECONNECT_SECONDS = 30.0
_FIND_SECONDS = 3.0
_MOST_KINDS = 4


class _Cluster:
    def __init__(self, options: HostOptions, pid: int | None, stall: float | None) -> None:
        hosts, route, self.reach = options.resolve()
        wanted, here = Wanted(None, route.slurm_job, pid, stall), None
        with suppress(CannotLook):  # then the PID is of another host
            if pid is not None and (job := find_job(pid, all_ranks=True)).is_a_part:
                wanted.mark, wanted.pid, here = job.mark, job.handle, socket.gethostname()
        self.fleet = Fleet(hosts, route, None if here in hosts else here)
        self.coordinator = Coordinator(self.fleet, self.reach, wanted, options.seconds)
        self.program = "the job"

    def find(self) -> bool:
        """Whether a job was found. If none was, one is starting."""
        wanted = self.coordinator.wanted
        offers = self.coordinator.ask(messages.Find(), Offers)
        self.coordinator.why_no_ranks = {host: each.why_none[:300].rstrip(".") for host, each in offers.items()}
        wanted.mark = wanted.mark or choose(offers, wanted.pid, self.reach.options)
        fitting = (
            job.program for each in offers.values() for job in each.jobs if wanted.mark and wanted.mark.fits(job.mark)
        )
        self.program = next(fitting, self.program)
        is_starting = any(each.is_starting for each in offers.values()) or (offers and wanted.slurm_job is not None)
        if wanted.mark is None and not is_starting:
            raise self.nothing_to_read(offers)
        return wanted.mark is not None

    def nothing_to_read(self, empty: Iterable[str]) -> CannotLook:
        why = self.coordinator.why_no_ranks
        gaps = {
            host: Gap(host, "no-ranks", why.get(host) or "no distributed job of yours runs there") for host in empty
        }
        kinds: dict[tuple[str, str], list[str]] = {}
        for host, gap in (gaps | self.coordinator.troubles | self.fleet.gaps).items():
            kinds.setdefault((gap.detail, gap.remedy), []).append(host)
        shown = list(kinds.items())[:_MOST_KINDS]
        lines = [f"  {name_hosts(hosts)}: {detail}." for (detail, _), hosts in shown]
        remedies = dict.fromkeys(remedy for (_, remedy), _ in shown if remedy) or [
            "Check the hosts, and that the job runs."
        ]
        return CannotLook("No host gave a rank.", "\n".join([*lines, *remedies]))

    def end(self) -> str:
        outcomes = self.coordinator.ask(messages.End(), Done)
        told = [kill.Outcome(sum(each.ended for each in outcomes.values()), []).sentence]
        left = [host for host, each in outcomes.items() if each.left]
        left += [host for host in self.fleet.hosts if host not in outcomes]
        return " ".join(told + [f"Some of it may still run on {name_hosts(left)}."] * bool(left))


@contextmanager
def _connected(options: HostOptions, pid: int | None, stall: float | None) -> Iterator[_Cluster]:
    cluster = _Cluster(options, pid, stall)
    try:
        cluster.fleet.connect()
        yield cluster
    finally:
        cluster.fleet.close()


def dump(options: HostOptions, pid: int | None, asks_agents: bool, seconds: float) -> Snapshot:
    with _connected(options, pid, None) as cluster:
        cluster.coordinator.wanted.asks_agents = asks_agents
        snapshot = cluster.coordinator.look(may_pause=True, seconds=seconds) if cluster.find() else None
        if snapshot is None or not snapshot.ranks:
            raise cluster.nothing_to_read(cluster.fleet.answering)
    require_a_stack(snapshot)
    return snapshot


def watch(options: HostOptions, pid: int | None, policy: Policy) -> int:
    with _connected(options, pid, policy.stall) as cluster:
        with Display() as display:
            watcher = ClusterWatcher(cluster.coordinator, display.tell)
            snapshot = _until_the_end(cluster, watcher, display) if _await_the_job(cluster, display) else None
        if snapshot is None:
            return policy.report_the_end(watcher.epitaph())
        return policy.report_and_end(snapshot, cluster.end)


def _slurm_job_has_ended(cluster: _Cluster) -> bool:
    return cluster.reach.slurm_job is not None and slurm.has_ended(cluster.reach.slurm_job)


def _await_the_job(cluster: _Cluster, display: Display) -> bool:
    """False if Slurm has ended it first."""
    if cluster.find():
        return True
    display.tell(NO_RANKS_YET)
    try:
        while not cluster.find():
            time.sleep(_FIND_SECONDS)
    except CannotLook:
        if _slurm_job_has_ended(cluster):
            return False
        raise
    return True


def _until_the_end(cluster: _Cluster, watcher: ClusterWatcher, display: Display) -> Snapshot | None:
    coordinator = cluster.coordinator
    busy_at = reconnected_at = time.monotonic()
    is_announced = False
    while True:
        watcher.pulse()
        living = {host: beat for host, beat in watcher.beats.items() if beat.ranks}
        if living and all(beat.is_refused for beat in living.values()):
            require_a_stack(coordinator.look(may_pause=False))
        if not is_announced and living and all(beat.has_seen_motion for beat in living.values()):
            is_announced = True
            ranks = name_ranks({rank.id for beat in living.values() for rank in beat.ranks})
            display.tell(f"Watching {ranks} of {cluster.program} on {name_hosts(living)}.")
            display.tell(limit_told(coordinator.wanted.stall_seconds))
        # A restart changes the port, and a host that joins again must find the job by the new one.
        marks = [beat.mark for beat in living.values() if beat.mark]
        coordinator.wanted.mark = max(marks, key=lambda mark: mark.store is not None, default=coordinator.wanted.mark)
        if snapshot := watcher.judge():
            return snapshot
        display.show(watcher.statuses, is_announced)
        now = time.monotonic()
        if not all(beat.is_over for beat in watcher.beats.values()):
            busy_at = now
        elif now - busy_at > LINGER_SECONDS and _is_over(cluster, watcher, now - busy_at):
            return None
        if now - reconnected_at > _RECONNECT_SECONDS:
            reconnected_at = now
            cluster.fleet.reconnect()
        until = now + watcher.seconds_between_pulses
        while (left := until - time.monotonic()) > 0:
            for _ in coordinator.listen(left):
                pass


def _is_over(cluster: _Cluster, watcher: ClusterWatcher, seconds: float) -> bool:
    """No host in sight has a rank. One out of sight that had ranks gets time to come back."""
    unseen = [host for host in cluster.coordinator.last_seen if host not in watcher.beats]
    if (watcher.beats and not unseen) or _slurm_job_has_ended(cluster):
        return True
    if seconds > 2 * _RECONNECT_SECONDS:
        raise CannotLook(
            f"Lost {name_hosts(unseen or cluster.fleet.hosts)}, and no other host has a rank left.",
            "The job's own log says whether it ended. If it did not, start the watch again.",
        )
    return False
