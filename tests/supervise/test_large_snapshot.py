"""A saved snapshot with the evidence of more ranks than are compared. `analyze` reads it a host at a time."""

import gzip
import json
import tarfile
import tracemalloc

import pytest
from msgspec.structs import replace

from hangdoc.diagnose.pipeline.cluster import crowds, selection
from hangdoc.errors import CannotLook
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Frame
from hangdoc.supervise.analyze import load
from tests.support.constructed import report_of
from tests.support.many import as_real_ranks, host_name, with_odd_ranks

ODD, LATE = 27, 45  # the second is in a crowd, until something is done to it


@pytest.fixture(autouse=True)
def _few_are_many(monkeypatch):
    monkeypatch.setattr(crowds, "_MOST_COMPARED", 24)
    monkeypatch.setattr(selection, "WHOLE", 8)


@pytest.fixture
def loaded(tmp_path):
    def of(data):
        (tmp_path / "given").write_bytes(data)
        return load([str(tmp_path / "given")], [])

    return of


def large(name="speech", hosts=6):
    return as_real_ranks(with_odd_ranks(name, hosts, lambda rank: rank == ODD).whole())


@pytest.mark.parametrize("name", ["speech", "mismatch", "head-fsdp2", "rank-nap", "rank-stop-zero3", "host-order"])
def test_ranks_that_differ_as_real_ones_do_form_crowds_and_give_the_same_report(name, loaded):
    snapshot = large(name)
    assert len({repr(rank.samples) for rank in snapshot.ranks}) == 48
    sampled = loaded(fileformat.encode(snapshot))
    assert LATE in sampled.crowds[0].ranks and len(sampled.ranks) < 24
    assert report_of(sampled) == report_of(snapshot)
    assert report_of(sampled)["findings"][0]["suspect_ranks"] == [ODD]


def moves(snapshot, samples):
    samples[-2].threads[0].frame_digests[-1] += 1


def comes_round(snapshot, samples):
    samples[-1].threads[0].usage.wakeups += 5


def is_busy(snapshot, samples):
    samples[-1].cpu_seconds += 2


def receives(snapshot, samples):
    samples[-2].received_bytes, samples[-1].received_bytes = 0, 1 << 30


def is_elsewhere(snapshot, samples):
    snapshot.stacks["other"] = [*snapshot.stacks[samples[-1].threads[0].stack], Frame("again", "/job/other.py", 1)]
    for sample in samples:
        sample.threads[0].stack = "other"


def is_a_step_ahead(snapshot, samples):
    for sample in samples:
        sample.counters = {**sample.counters, "steps": 4}


def is_stopped(snapshot, samples):
    samples[-1].state = "T"


@pytest.mark.parametrize("change", [moves, comes_round, is_busy, receives, is_elsewhere, is_a_step_ahead, is_stopped])
def test_odd_rank_is_in_no_crowd(change, loaded):
    snapshot = large()
    change(snapshot, snapshot.ranks[LATE].samples)
    sampled = loaded(fileformat.encode(snapshot))
    assert snapshot.ranks[LATE] in sampled.ranks
    (crowd,) = sampled.crowds
    assert LATE not in crowd.ranks and str(LATE) not in crowd.spokesmen


def backwards(data):
    return json.dumps(json.loads(data, object_pairs_hook=lambda pairs: dict(reversed(pairs)))).encode()


FORMS = {
    "indented": lambda data: json.dumps(json.loads(data), indent=2).encode(),
    "sorted": lambda data: json.dumps(json.loads(data), sort_keys=True).encode(),
    "ranks last": lambda data: b'{"format":"hangdoc-snapshot",' + backwards(data)[1:],
    "with a later field": lambda data: data.replace(b'"samples":', b'"later":[{"id":"0"}],"samples":'),
    "gzip": lambda data: gzip.compress(data, 1),
    "utf-16": lambda data: data.decode().encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_snapshot_as_it_may_arrive(form, loaded):
    data = fileformat.encode(large())
    assert loaded(FORMS[form](data)) == loaded(data)


def test_ranks_of_a_host_need_not_be_neighbours(loaded):
    snapshot = large()
    for rank in snapshot.ranks:
        rank.host = host_name(rank.rank % 6)
    assert report_of(loaded(fileformat.encode(snapshot))) == report_of(snapshot)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (b'"stack":"', b'"stack":"x', f"a stack of rank {LATE} is absent"),
        (b'"locals":{"0"', b'"locals":{"99"', f"rank {LATE} has stray locals"),
        (b'"locals":{"0"', b'"locals":{"-1"', f"rank {LATE} has stray locals"),
        (b'"order":[0', b'"order":[99', f"rank {LATE} does not fit its model"),
        (b'"kind":"tensor"', b'"kind":7', "is damaged or cut short"),
        (b'"Tensor"', b'"\xff"', "is damaged or cut short"),
        (b'"samples":[', b'"samples":[[', "is damaged or cut short"),
        (b'"id":"45"', b'"id":"3"', "two ranks have one id"),
        (b'"id":"45"', b'"di":"45"', "is damaged or cut short"),
    ],
)
def test_damage_is_seen_in_a_rank_that_would_not_be_compared(old, new, told, loaded):
    data = fileformat.encode(large())
    at = data.index(b'{"id":"%d"' % LATE)
    with pytest.raises(CannotLook, match=told):
        loaded(data[:at] + data[at:].replace(old, new, 1))


@pytest.mark.parametrize("form", [bytes, gzip.compress])
@pytest.mark.parametrize("share", [0.1, 0.6, 0.99])
def test_snapshot_that_is_cut_short(form, share, loaded):
    data = form(fileformat.encode(large()))
    with pytest.raises(CannotLook, match="cut short"):
        loaded(data[: int(share * len(data))])


@pytest.mark.parametrize("ranks", [b'"ranks":[', b'"ranks":7,"others":['])
def test_newer_format_is_named_whether_or_not_it_fits(ranks, loaded):
    data = fileformat.encode(large()).replace(b'"version":1', b'"version":99', 1)
    with pytest.raises(CannotLook, match="has format version 99"):
        loaded(data.replace(b'"ranks":[', ranks, 1))


def test_large_parts_of_one_job_still_merge_from_an_archive(tmp_path):
    snapshot = large(hosts=8)
    with tarfile.open(tmp_path / "parts.tgz", "w:gz") as tar:
        for name, ranks in {"a": snapshot.ranks[:32], "b": snapshot.ranks[32:]}.items():
            (tmp_path / name).write_bytes(fileformat.encode(replace(snapshot, ranks=ranks)))
            tar.add(tmp_path / name, name)
    report = report_of(load([str(tmp_path / "parts.tgz")], []))
    assert (len(report["ranks"]), report["findings"][0]["suspect_ranks"]) == (64, [ODD])


def test_memory_is_little_more_than_the_file(loaded):
    data = fileformat.encode(large(hosts=50))
    loaded(data)  # imports, and fills the caches
    tracemalloc.start()
    try:
        loaded(data)
        assert tracemalloc.get_traced_memory()[1] < 1.6 * len(data)
    finally:
        tracemalloc.stop()
