"""Connecting by sruns that reach several nodes each, on a simulated clock."""

import itertools

import pytest

from hangdoc import __version__
from hangdoc.collect.remote import fleet, routes
from hangdoc.collect.remote.fanout import Ended, Line

DEADLINE = 20
NODES = [f"node{number}" for number in range(3 * routes.MOST_SRUNS)]


class Sruns:
    """As in Slurm, a step with a frozen node starts on the others, and is then aborted on all."""

    def __init__(self, start_up, abort_after, frozen):
        self.start_up, self.abort_after, self.frozen = start_up, abort_after, frozen
        self.now, self.due, self.started = 0.0, [], []
        self.tokens = itertools.count()

    def monotonic(self):
        return self.now

    def start(self, link, command, spares_children):
        self.started.append(link)
        is_doomed = self.frozen & set(link.hosts)
        for host in sorted(set(link.hosts) - self.frozen):
            greeting = f"#hangdoc-hello {__version__} {fleet.framing.PROTOCOL} {next(self.tokens):016x} {host};"
            self.due.append((self.now + self.start_up, Line(link, greeting.encode(), False)))
        if is_doomed:
            self.due.append((self.now + self.abort_after, Ended(link, 1)))
        self.due.sort(key=lambda each: each[0])

    def abort(self, link):
        self.due = [(at, event) for at, event in self.due if event.key is not link]

    def next_event(self, seconds):
        if self.due and self.due[0][0] <= self.now:
            return self.due.pop(0)[1]
        self.now += seconds
        return None


@pytest.fixture
def connected(monkeypatch):
    def connect(sruns):
        monkeypatch.setattr(routes.shutil, "which", lambda program: program)
        monkeypatch.setattr(routes.Route, "command", lambda *_: [])
        monkeypatch.setattr(fleet, "Fanout", lambda most: sruns)
        monkeypatch.setattr(fleet, "time", sruns)
        made = fleet.Fleet(NODES, routes.Route(DEADLINE, slurm_job=1))
        made.connect()
        return made

    return connect


@pytest.mark.parametrize("abort_after", [5, 10, 20, 21, 22, 42])
@pytest.mark.parametrize("start_up", [1, 4, 9, 15])
def test_frozen_node_costs_none_of_those_that_share_its_srun(connected, start_up, abort_after):
    sruns = Sruns(start_up, abort_after, {"node4"})
    made = connected(sruns)
    assert sruns.now < 2 * start_up + 2 * DEADLINE
    while sruns.due:
        list(made.listen(1))
    assert set(NODES) - set(made.answering) == made.gaps.keys() == {"node4"}


@pytest.mark.parametrize("start_up", [1, 9, 19])
def test_nodes_that_are_all_slow_get_no_second_srun(connected, start_up):
    sruns = Sruns(start_up, None, set())
    assert connected(sruns).answering == NODES
    assert len(sruns.started) == routes.MOST_SRUNS
