"""The recorder's memory, written as the agent does and read as hangdoc does."""

import os
import socket

import pytest

from hangdoc.agent import wire
from hangdoc.agent.ring import Ring
from hangdoc.collect.agent import remains, rings
from hangdoc.collect.agent.histories import Histories
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.system import agents
from hangdoc.collect.system.agents import Session


@pytest.fixture
def ring():
    yield (made := Ring())
    made.descriptor.close()


def history_of(ring, names=()):
    library = SourceLibrary(lambda frame: True)
    library.vocabulary.names |= set(names)
    session = Session(os.getpid(), None, "", 0, 0, {"ring": os.dup(ring.descriptor.number)})
    return Histories(library).read(rings.read(session), os.getpid(), 0.0)


def add_pass(ring, number, batch="."):
    model = ring.name("model", "fsdp2", 1, "-1 Net  ", "0 Linear stem ")
    ring.keep_batch(number, batch)
    ring.add(wire.PASS, model, number, 0, 0, number, -1)
    for module in (0, 1):
        ring.add(wire.FORWARD, model, module, 0, 0, number, 0)


def test_a_ring_that_has_gone_round_gives_the_latest_in_order(ring):
    for number in range(1, wire.RECORDS):
        add_pass(ring, number)
    passes = history_of(ring).passes
    assert [each.number for each in passes] == list(range(wire.RECORDS - wire.BATCHES, wire.RECORDS))
    assert len({each.route for each in passes}) == 1 and [each.ended for each in passes[-2:]] == [True, False]


def test_a_batch_keeps_only_the_keys_that_the_source_names(ring):
    known = "0 batch mapping 2\n1 image tensor torch.float32 2 3\n"
    add_pass(ring, 1, f"{known}1 alice none NoneType\n0 bob mapping 1\n1 image none NoneType\n.")
    (batch,) = history_of(ring, ["batch", "image"]).passes[0].batch.items.values()
    assert {name: value.shape for name, value in batch.items.items()} == {"image": [2, 3]}


def test_a_batch_that_was_cut_short_is_unknown(ring):
    add_pass(ring, 1, "0 image none NoneType\n" * 99 + ".")
    assert history_of(ring).passes[0].batch is None


@pytest.mark.parametrize(
    "record", [(wire.PASS, 99, 1, 0, 0, 1, 0), (wire.CALL, 1, 1, 77, 0, 1, 0), (wire.FORWARD, 1, 9, 0, 0, 1, 0)]
)
def test_a_damaged_ring_gives_no_history(ring, record):
    add_pass(ring, 1)
    ring.add(*record)
    assert history_of(ring) is None


@pytest.mark.parametrize("greeted_run", [True, False])
def test_the_rings_of_another_job_explain_nothing(greeted_run, monkeypatch):
    monkeypatch.setattr(agents, "_sessions", {})
    for rank in (0, 1):
        ring = Ring()
        ring.add(wire.CALL, ring.name("group", 0, 1, rank, 2), ring.name("call", "barrier"), 0, 0, 1, -1)
        agent, ours = socket.socketpair()
        with agent, ours:
            socket.send_fds(agent, [b"+1 3.11.0 0 0 ring"], [ring.descriptor.number])
            agents.receive_greeting(ours, 2**22 + 1 + rank, unasked=greeted_run)
        ring.descriptor.close()
    assert (remains.snapshot(1, lambda frame: True, on_gpus=False) is not None) == greeted_run
