"""Each group's counts and open calls, read from the memory of a real gloo job and of one on the test bed."""

import math
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from msgspec.structs import replace

from hangdoc.collect.discovery.target import find_job
from hangdoc.evidence import fileformat
from hangdoc.supervise.cluster import saved_parts
from hangdoc.supervise.dump import start_capture
from hangdoc.supervise.portable import build
from tests import testbed
from tests.support import machine, warm
from tests.support.jobs import JOBS, hangdoc, started, wait_until
from tests.support.scenarios import copy_jobs

pytestmark = [pytest.mark.live]
SCRIPT = JOBS / "open_calls.py"
WORLD, PAIR, IDLE = "gloo:0", "gloo:1", "gloo:2"


def line_of(code):
    (number,) = [number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if code in line]
    return number


def groups_of(snapshot, rank):
    return {group.key: group for group in snapshot.ranks[rank].process_groups}


def own_line(call):
    return next(place.line for place in call.frames if place.file == str(SCRIPT))


@dataclass
class Seen:
    folder: Path
    counts_before_the_groups: list[dict]
    recorded: list[dict]
    closely: object
    a_sample_later: object
    answered: object


def copied(capture):
    return fileformat.decode(fileformat.encode(capture.snapshot()))


def sample_until(capture, condition):
    def holds():
        capture.sample()
        return condition([rank.samples[-1].calls for rank in capture.snapshot().ranks])

    wait_until(holds, 60, lambda: str([rank.samples[-1].calls for rank in capture.snapshot().ranks]))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    # Fewer entries than calls, so that the ring has wrapped.
    with warm.forked([SCRIPT], 3, folder, "torch", {"TORCH_FR_BUFFER_SIZE": "80"}) as job:
        job.wait_for("before groups", 3)
        capture = start_capture(find_job(job.pid, False))
        sample_until(capture, lambda calls: all(done == 70 for own in calls for _, done in own.values()))
        before = [rank.samples[-1].calls for rank in capture.snapshot().ranks]
        (folder / "groups").touch()
        job.wait_for("before answer", 2)
        sample_until(capture, lambda calls: calls[0].get(PAIR) == (3, 0))
        (folder / "record").touch()
        job.wait_for("recorded")
        capture.add_details()
        closely = copied(capture)
        capture.sample()
        later = copied(capture)
        (one_file := folder / "one.py").write_bytes(build.build())
        with started([sys.executable, "-I", "-S", one_file, job.pid, "--save", "portable.json"], folder) as portable:
            if machine.IS_ROOT:
                hangdoc("dump", job.pid, "--save", folder / "lent.json", prefix=machine.WITHOUT_PTRACE)
            portable.finish()
        (folder / "answer").touch()
        job.wait_for("before end", 2)
        sample_until(capture, lambda calls: calls[0][WORLD] == (88, 71))
        recorded = pickle.loads((folder / "recorded.pickle").read_bytes())["entries"]
        return Seen(folder, before, recorded, closely, later, copied(capture))


def test_every_sample_has_the_counts_and_follows_the_groups(seen):
    assert seen.counts_before_the_groups == [{WORLD: (70, 70)}] * 3
    assert [rank.samples[-1].calls for rank in seen.closely.ranks] == [
        {WORLD: (88, 70), PAIR: (3, 0), IDLE: (0, 0)},
        {WORLD: (70, 70), IDLE: (0, 0)},
        {WORLD: (70, 70), PAIR: (0, 0)},
    ]
    assert seen.answered.ranks[1].samples[-1].calls == {WORLD: (71, 71)}
    world = groups_of(seen.closely, 0)[WORLD]
    assert (world.operation, world.completed_operation, world.timeout_seconds) == ("BARRIER", "ALLREDUCE", 1800)
    assert (world.elements, world.started) == (None, None)  # gloo keeps neither


def test_the_oldest_open_calls_have_their_sizes_and_lines(seen):
    calls = groups_of(seen.closely, 0)[WORLD].pending
    assert [call.sequence for call in calls] == list(range(71, 87))
    assert [(call.operation, call.elements, call.dtype) for call in calls[:5]] == [
        ("all_reduce", 12, "float32"),
        ("broadcast", 7, "int64"),
        ("all_gather", 18, "bfloat16"),
        ("all_reduce", 512, "float32"),
        ("barrier", None, None),
    ]
    assert [own_line(call) for call in calls[:2]] == [line_of("scale_of(shard)"), line_of("dist.broadcast")]
    assert calls[0].frames[0].short_file == "torch/distributed/distributed_c10d.py"
    assert all(0 <= call.age_seconds < 120 for call in calls)
    counted = [{key: each.collectives for key, each in groups_of(seen.closely, rank).items()} for rank in range(3)]
    assert counted == [{WORLD: 88, PAIR: 3, IDLE: 0}, {WORLD: 70, IDLE: 0}, {WORLD: 70, PAIR: 0}]
    assert not any(group.pending for rank in seen.closely.ranks[1:] for group in rank.process_groups)


def test_functional_collectives_dtensor_and_compiled_code_are_seen(seen):
    calls = groups_of(seen.closely, 0)[PAIR].pending
    assert [(call.operation, call.elements, own_line(call)) for call in calls] == [
        ("all_reduce", 11, line_of("torch.ones(11)")),
        ("all_gather", 10, line_of("redistribute")),  # of a coalesced one, gloo records one rank's part
        ("all_reduce", 13, line_of("def summed")),
    ]


def test_they_agree_with_torchs_own_dump(seen):
    calls = [call for group in seen.closely.ranks[0].process_groups for call in group.pending]
    recorded = {entry["record_id"]: entry for entry in seen.recorded if not entry["retired"]}
    assert len(calls) == 19
    for call in calls:
        entry = recorded[call.order]
        assert call.sequence == entry["collective_seq_id"]
        assert (call.elements or 0) == sum(map(math.prod, entry["output_sizes"]))
    with_frames = [call for call in calls if call.frames]
    assert len(with_frames) == 7
    for call in with_frames:
        frames = [each for each in recorded[call.order]["frames"] if "/hangdoc/agent/" not in each["filename"]]
        assert [(place.function, place.file, place.line) for place in call.frames] == [
            (frame["name"], frame["filename"], frame["line"]) for frame in frames
        ]


def test_the_source_of_a_call_that_has_returned_is_kept(seen):
    blocks = seen.closely.sources[str(SCRIPT)].blocks
    assert {line_of("def start_alone"), line_of("def scale_of")} <= blocks.keys()


def test_open_calls_stay_until_their_groups_counts_change(seen):
    closely, later, answered = (groups_of(each, 0) for each in (seen.closely, seen.a_sample_later, seen.answered))
    assert later == closely
    assert (answered[WORLD].pending, answered[WORLD].collectives) == ([], None)
    assert answered[PAIR] == closely[PAIR]


def ageless(calls):
    return [replace(call, age_seconds=0) for call in calls]


def state_in(snapshot):
    groups = [group for rank in snapshot.ranks for group in rank.process_groups]
    groups = [replace(group, pending=ageless(group.pending), ended=ageless(group.ended)) for group in groups]
    return [rank.samples[-1].calls for rank in snapshot.ranks], groups, snapshot.sources[str(SCRIPT)]


@machine.needs_root
def test_a_deputy_shows_the_same_without_ptrace(seen):
    lent = fileformat.decode((seen.folder / "lent.json").read_bytes())
    assert [rank.source for rank in lent.ranks] == ["agent"] * 3
    assert state_in(lent) == state_in(seen.closely)


def test_the_portable_file_shows_the_same(seen):
    assert state_in(fileformat.decode((seen.folder / "portable.json").read_bytes())) == state_in(seen.closely)


def test_the_snapshots_of_several_hosts_merge_to_the_same(seen):
    parts = {rank.id: replace(seen.closely, ranks=[replace(rank, host=rank.id)]) for rank in seen.closely.ranks}
    assert state_in(saved_parts.merged(parts)) == state_in(seen.closely)


@pytest.mark.parametrize("has_calls", [True, False], ids=["recorder", "no-recorder"])
def test_transfers_and_the_status_on_nccl(has_calls, tmp_path):
    copy_jobs(tmp_path)
    env = testbed.environment(tmp_path) | ({} if has_calls else {"TORCH_FR_BUFFER_SIZE": "0"})
    with warm.forked(["open_transfers.py"], 3, tmp_path, "torch", env) as job:
        job.wait_for("rests", 3)
        capture = start_capture(find_job(job.pid, False))
        settled = [{"nccl:0": (2, 1), "nccl:1": (2, 1)}, {"nccl:0": (1, 1)}, {"nccl:0": (1, 1), "nccl:1": (1, 1)}]
        sample_until(capture, lambda calls: calls == settled)
        capture.add_details()
        groups = [groups_of(capture.snapshot(), rank) for rank in range(3)]
    world, pair = groups[0].values()
    assert (world.operation, world.elements, world.timeout_seconds) == ("_ALLGATHER_BASE", (2, 6), 600)
    assert not any(group.pending for own in groups[1:] for group in own.values())  # nor the parts of a finished batch
    if not has_calls:
        assert [(group.pending, group.collectives) for group in (world, pair)] == [([], None)] * 2
        return
    assert (world.collectives, pair.collectives) == (2, 0)
    calls = sorted(world.pending + pair.pending, key=lambda call: call.order)
    assert [(each.operation, each.sequence, each.elements, each.dtype, each.peer, each.batched) for each in calls] == [
        ("send", 2, 5, "float32", 2, True),
        ("recv", 2, 5, "float32", 2, True),
        ("recv", 2, 9, "int64", 1, False),
        ("all_gather", 2, 6, "float32", None, False),
    ]
    assert "exchange" in [place.function for place in calls[0].frames]
