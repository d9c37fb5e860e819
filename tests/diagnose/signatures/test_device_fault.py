"""Which faults of a card are a hang's cause. The snapshots are constructed, and end at time 2."""

import pytest

from hangdoc.collect.lifecycle.error_messages import redacted
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence.device import Device, Fault
from hangdoc.evidence.lifecycle import Error, ExitedRank
from hangdoc.evidence.snapshot import MissingRanks
from tests.support.constructed import SYNCHRONIZE, job, own, recorded

WAITS = [SYNCHRONIZE, own("main", 9)]


def xid(number, ago=5, is_own=None):
    return Fault("xid", number, 2.0 - ago, is_own)


def card(*faults, is_certain=True):
    return [Device(1, "0000:3b:00.0", is_certain, list(faults))]


def blamed(snapshot):
    diagnosis = diagnose(snapshot)
    assert not any("fault in hangdoc" in note for note in diagnosis.notes)
    return next(((each.confidence, each.suspect_ids) for each in diagnosis.findings if each.id == "device-fault"), None)


@pytest.mark.parametrize(
    ("devices", "confidence"),
    [
        (card(xid(79)), "high"),
        (card(xid(79, ago=700)), "high"),  # the watchdog has written since
        (card(Fault("lost")), "high"),
        (card(xid(79), is_certain=False), "medium"),
        (card(xid(79, ago=700), is_certain=False), None),
        (card(xid(119)), "medium"),
        (card(xid(119, ago=700)), None),
        (card(xid(94), xid(94, is_own=True)), "high"),
        (card(xid(94), xid(48), xid(94, is_own=False)), None),
        (card(xid(94)), "medium"),
        (card(Fault("ecc"), Fault("remap")), None),
        (card(Fault("ecc", time=0.0)), "medium"),
        (card(Fault("reset")), "medium"),
        (card(*(xid(number, is_own=True) for number in (13, 31, 43, 45, 63, 92, 109, 154))), None),
    ],
)
def test_fault_of_a_waiting_ranks_card(devices, confidence):
    snapshot = job(WAITS, WAITS, WAITS, cuda=True)
    snapshot.ranks[1].devices = devices
    for rank in snapshot.ranks:
        rank.output_age_seconds = 10.0
    assert blamed(snapshot) == (confidence and (confidence, ["1"]))


def test_job_that_moves_has_no_finding():
    snapshot = job(WAITS, WAITS, cuda=True)
    for rank in snapshot.ranks:
        rank.devices = card(xid(48), xid(95))
        for step, sample in enumerate(rank.samples):
            sample.counters = {"steps": step}
    assert (diagnose(snapshot).verdict, blamed(snapshot)) == ("progressing", None)


def test_fault_that_can_be_outlived_yields_to_a_proven_cause():
    snapshot = recorded("speech")
    snapshot.ranks[0].devices = card(Fault("reset"))
    assert [each.id for each in diagnose(snapshot).findings] == ["zero3-divergent-module"]


def error(text):
    return Error("RuntimeError", redacted(text, ()))


@pytest.mark.parametrize(
    ("gone", "expected"),
    [
        (ExitedRank(2, error=error("CUDA error: uncorrectable ECC error encountered")), ("device-fault", "high")),
        (ExitedRank(2, signal="SIGABRT", devices=card(xid(79))), ("device-fault", "high")),
        (ExitedRank(2, error=error("CUDA error: unknown error"), devices=card(xid(120))), ("device-fault", "medium")),
        (ExitedRank(2, error=error("bad batch"), devices=card(xid(120))), ("rank-died", "high")),
        (
            ExitedRank(2, error=error("CUDA error: an illegal memory access"), devices=card(xid(31))),
            ("rank-died", "high"),
        ),
    ],
)
def test_rank_that_died(gone, expected):
    snapshot = job(WAITS, WAITS, cuda=True)
    snapshot.world_size, snapshot.missing, snapshot.departures = 3, [MissingRanks([2], "dead")], [gone]
    if expected[1] == "high":
        snapshot.ranks[0].devices = card(xid(74))  # as a peer's link reports it
    (finding,) = diagnose(snapshot).findings
    assert (finding.id, finding.confidence, finding.suspect_ids) == (*expected, ["2"])
