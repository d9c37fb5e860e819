"""Constructed snapshots: waits across groups, on the CPU and in the shapes of GPU jobs."""

import pytest

from hangdoc.diagnose.facts.layout import UNKNOWN
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence.snapshot import MissingRanks
from hangdoc.evidence.values import BOTH_WAYS, Value
from tests.support import pastes
from tests.support.constructed import library, report_of
from tests.support.meshes import Grid
from tests.support.scripted import Script, at

TRAINS = Script("""
    def main(who):
        for step in range(9):
            if stalls:
                time.sleep(900)  # sleeps
            losses = run_schedule(batch)  # steps
            dist.all_reduce(total, group=pair)  # one
            dist.all_gather(parts, total, group=other)  # other
            print(total.item())  # prints
""")
SYNCHRONIZE = library("torch/cuda/__init__.py", "synchronize")
MEGATRON = [
    SYNCHRONIZE,
    library("megatron/core/pipeline_parallel/p2p_communication.py", "_communicate"),
    library("megatron/core/pipeline_parallel/schedules.py", "forward_backward_pipelining_without_interleaving"),
]
TRANSFERS, PRINTS = at("steps", MEGATRON, step=3), at("prints", [SYNCHRONIZE], step=3)
STAGES, SLICES = Grid(pp=2, dp=2), Grid(dp=2, tp=2)


def chain(finding):
    return [f"{link['who']} {link['does']}" for link in finding["chain"]]


def in_torchs_schedule(way):
    waits = [library("torch/distributed/pipelining/schedules.py", "_wait_batch_p2p")]
    return at("steps", waits, {"work": Value("sequence", "list", length=1, transfer=way)}, step=3)


def reduces(axis, rank):
    return at("one", "all_reduce", SLICES.group(axis, rank), step=3)


def gathers(axis, rank):
    return at("other", "all_gather", SLICES.group(axis, rank), step=3)


def test_gpu_waits_are_followed_along_the_stages_to_the_rank_that_waits_for_none():
    places = [TRANSFERS] * 5 + [at("sleeps", step=3)] + [TRANSFERS] * 2
    snapshot = Grid(pp=4, dp=2).placed(TRAINS.snapshot(*places, gpu=True))
    for sample in snapshot.ranks[5].samples:
        sample.state, sample.cpu_seconds = "S", 0
    report = report_of(snapshot)
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["suspect_ranks"]) == ("waiting", "busy-rank", [5])
    assert chain(finding) == [
        "ranks 0,2,4,6 (dp 0) wait for rank 5, directly or not, on the GPU, in a transfer along pp",
        "rank 1 (pp 0, dp 1) waits for rank 3, it seems, on the GPU, in a transfer along pp",
        "ranks 3,7 (dp 1) wait for rank 5, it seems, on the GPU, in a transfer along pp",
        "rank 5 (pp 2, dp 1) is sleeping",
    ]


@pytest.mark.parametrize(
    ("places", "odd"), [([TRANSFERS] * 3 + [PRINTS] * 3, []), ([TRANSFERS] * 2 + [PRINTS] * 4, [2])]
)
def test_gpu_rank_is_compared_with_its_own_stage(places, odd):
    report = report_of(Grid(pp=2, dp=3).placed(TRAINS.snapshot(*places, gpu=True)))
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["suspect_ranks"]) == ("inconclusive", "unknown", odd)


def test_unknown_layout_is_said_to_be():
    snapshot = STAGES.placed(TRAINS.snapshot(TRANSFERS, TRANSFERS, PRINTS, PRINTS, gpu=True), named=False)
    (finding,) = diagnose(snapshot).findings
    assert finding.confidence == "low" and UNKNOWN in finding.explanation


@pytest.mark.parametrize(
    ("condition", "call", "suspects"),
    [
        ("mpu.is_pipeline_last_stage()", "dist.all_reduce(total)", [2, 3]),
        ("get_pipeline_model_parallel_rank() == 0", "dist.all_reduce(total)", [0, 1]),
        ('mesh["dp"].get_local_rank() == 1', "dist.all_reduce(total)", [1, 3]),
        ('mesh.get_local_rank("pp") == 1', "dist.all_reduce(total)", [2, 3]),
        ('mesh.get_local_rank(mesh_dim="dp") == 0', "dist.all_reduce(total)", [0, 2]),
        ("mpu.is_pipeline_last_stage()", "dist.all_reduce(total, group=pair)", None),
        ("mpu.is_pipeline_last_stage()", "layers.all_gather_last_dim_from_tensor_parallel_region(total)", None),
    ],
)
def test_gpu_slice_that_called_on_the_whole_job(condition, call, suspects):
    script = Script(f"""
        def main(who):
            for step in range(9):
                losses = run_schedule(batch)
                if {condition}:
                    {call}
                print(total.item())  # prints
    """)
    (finding,) = report_of(STAGES.placed(script.snapshot(*[PRINTS] * 4, gpu=True)))["findings"]
    if suspects:
        assert (finding["id"], finding["confidence"]) == ("rank-conditional-collective", "medium")
        assert finding["suspect_ranks"] == suspects and "the group of the ranks" in finding["fixes"][0]["title"]
    else:
        assert (finding["confidence"], finding["suspect_ranks"]) == ("low", [])


@pytest.mark.parametrize("named", [True, False])
def test_different_calls_that_each_have_their_group_are_no_proof(named):
    places = reduces("tp", 0), reduces("tp", 1), gathers("tp", 2), gathers("tp", 3)
    report = report_of(SLICES.placed(TRAINS.snapshot(*places), named))
    assert (report["verdict"], report["findings"][0]["confidence"]) == ("inconclusive", "low")


def test_circle_through_two_axes_is_a_proof_that_picks_no_side():
    places = reduces("tp", 0), gathers("dp", 1), gathers("dp", 2), reduces("tp", 3)
    report = report_of(SLICES.placed(TRAINS.snapshot(*places)))
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["confidence"]) == ("hung", "collective-mismatch", "medium")
    assert chain(finding) == [
        "ranks 0,3 wait for ranks 1-2, in all_reduce along tp",
        "ranks 1-2 wait for ranks 0,3, in all_gather along dp",
    ]
    assert len([line for line in finding["evidence"] if "in a call of the group of ranks" in line]) == 4
    assert "group=" not in finding["fixes"][0]["detail"]


def test_one_group_at_odds_is_a_proof_whatever_the_others_do():
    places = reduces("tp", 0), gathers("tp", 1), reduces("tp", 2), reduces("tp", 3)
    report = report_of(SLICES.placed(TRAINS.snapshot(*places)))
    assert (report["verdict"], report["findings"][0]["id"]) == ("hung", "collective-mismatch")


@pytest.mark.parametrize(
    ("ways", "verdict", "finding"),
    [
        (("recv", "recv"), "hung", ("p2p-deadlock", "high")),
        (("send", "recv"), "inconclusive", ("unknown", "low")),
        ((BOTH_WAYS, BOTH_WAYS), "inconclusive", ("transport-stall", "low")),
    ],
)
def test_stages_are_stuck_only_if_neither_can_answer_the_other(ways, verdict, finding):
    places = [in_torchs_schedule(way) for way in ways for _ in range(2)]
    report = report_of(STAGES.placed(TRAINS.snapshot(*places)))
    assert report["verdict"] == verdict
    assert [(each["id"], each["confidence"]) for each in report["findings"]] == [finding]


@pytest.mark.parametrize(("axis", "verdict"), [("tp", "inconclusive"), ("dp", "hung")])
def test_rank_that_has_ended_is_a_proof_only_if_a_call_needs_it(axis, verdict):
    snapshot = SLICES.placed(TRAINS.snapshot(reduces(axis, 0), reduces(axis, 1)))
    snapshot.world_size, snapshot.missing = 4, [MissingRanks([2, 3], "dead")]
    assert report_of(snapshot)["verdict"] == verdict


def test_pasted_stages_that_differ_are_a_guess():
    schedule = [("step", "torch/distributed/pipelining/schedules.py", 9), ("loop", "fit.py", 40), pastes.TOP]
    stacks = [[("_wait_batch_p2p", schedule[0][1], 5), *schedule]] * 3 + [pastes.call("all_reduce")]
    found = diagnose(pastes.snapshot_of(*(pastes.py_spy(frames, rank) for rank, frames in enumerate(stacks))))
    assert found.findings[0].confidence == "low" and UNKNOWN in found.findings[0].evidence
