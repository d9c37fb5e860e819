"""The watch of several hosts, on the beats of a simulated job."""

import copy
from dataclasses import replace
from types import SimpleNamespace

from hangdoc.diagnose.pipeline.status import status_of
from hangdoc.supervise.cluster import cluster_watcher
from hangdoc.supervise.cluster.messages import Beat, Wanted
from hangdoc.supervise.watch.pauses import longest_wait
from tests.support.simulated import MINE, REDUCE, At, SimulatedJob, training


class OneHost:
    """It stands in for a Coordinator."""

    def __init__(self, job):
        self.job, self.wanted, self.troubles, self.hosts = job, Wanted(), {}, SimpleNamespace(gaps={})

    def pulse(self):
        self.job.watch.poll(judges=False)
        case = self.job.watch.case
        ranks = [replace(rank, seen_at=rank.seen_at - self.job.now) for rank in status_of(case).ranks]
        return {"node": Beat(ranks, None, case.all_wait, case.suspended, longest_wait(case))}

    def look(self, may_pause):
        for _ in range(4):
            self.job.now += 0.7
            self.job.sample()
        return copy.deepcopy(self.job.snapshot())


def test_wait_that_outlasts_a_suspension_is_not_told_as_over(monkeypatch):
    def script(rank, now):
        if not 20 < now < 140:
            return training(now)
        is_stopped = 60 < now < 100
        return At(REDUCE if rank else MINE, works=not (rank or is_stopped), state="T" if is_stopped else "S")

    job, told_at = SimulatedJob(script), {}
    monkeypatch.setattr(cluster_watcher, "time", SimpleNamespace(monotonic=lambda: job.now))
    watcher = cluster_watcher.ClusterWatcher(OneHost(job), lambda words: told_at.setdefault(words[:20], job.now))
    while job.now < 200:
        job.now += 1
        watcher.pulse()
        assert watcher.judge() is None
    assert [words.split()[0] for words in told_at] == ["waiting,", "Every", "The", "The"]
    assert told_at["The job is no longer"] < 140 < told_at["The job is moving ag"]
