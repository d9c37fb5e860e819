"""What holds of every recording, under both timings. The seed is the recording's name."""

from random import Random

import msgspec
import pytest

from hangdoc.diagnose import signatures
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from tests.support.constructed import recorded
from tests.support.jobs import SNAPSHOTS

NAMES = sorted(str(path.relative_to(SNAPSHOTS).with_suffix("")) for path in SNAPSHOTS.rglob("*.json"))
each_recording = pytest.mark.parametrize("name", NAMES)
SURENESS = {"low": 1, "medium": 2, "high": 3}


def without_the_recorder(rank):
    for group in rank.process_groups:
        group.pending, group.ended, group.collectives = [], [], None


def without_groups(rank):
    rank.process_groups = []
    for sample in rank.samples:
        sample.calls = {}


def without_histories(rank):
    rank.history = None


def without_the_models_state(rank):
    rank.zero3, rank.replicas = [], []


LOSSES = [without_the_recorder, without_groups, without_histories, without_the_models_state]


def gist(found):
    return [(each.id, each.confidence, each.suspect_ids, each.location) for each in found.findings]


@each_recording
def test_adding_evidence_never_weakens_a_finding(name):
    snapshot = recorded(name)
    more = diagnose(snapshot)
    for lose in Random(name).sample(LOSSES, len(LOSSES)):
        before = msgspec.json.encode(snapshot.ranks)
        for rank in snapshot.ranks:
            lose(rank)
        if msgspec.json.encode(snapshot.ranks) == before:
            continue
        less = diagnose(snapshot)
        assert less.verdict != "hung" or more.verdict == "hung", lose.__name__
        for weaker in less.findings[:1]:
            first = more.findings[0]
            assert SURENESS[first.confidence] >= SURENESS[weaker.confidence], lose.__name__
            assert weaker.confidence != "high" or first.suspect_ids == weaker.suspect_ids, lose.__name__
        more = less


@each_recording
def test_shuffling_the_signatures_changes_nothing(name, monkeypatch):
    snapshot, usual = recorded(name), signatures.SIGNATURES
    expected = gist(diagnose(snapshot))
    monkeypatch.setattr(signatures, "SIGNATURES", Random(name).sample(usual, len(usual)))
    found = diagnose(snapshot)
    assert gist(found) == expected
    assert "looks" not in found.reason or all(each.confidence != "high" for each in found.findings)
