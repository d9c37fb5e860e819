"""Constructed snapshots: calls that do not pair up, on the CPU and in the shapes of GPU jobs."""

import pytest

from hangdoc.evidence.values import Value
from tests.support.constructed import recorded, report_of, tensor
from tests.support.scripted import DDP, MODEL, REDUCING, Script, at

MISMATCH, P2P = "collective-mismatch", "p2p-deadlock"
CHOOSES = Script("""
    def main(who):
        for step in range(9):
            if score < best:
                dist.broadcast(total, 0, group=pair)  # one
            else:
                dist.all_reduce(total, group=pair)  # other
            dist.barrier()  # world
            print(total.item())  # prints
""")


def group(name, *members):
    return {"group": Value("object", "ProcessGroup", members=list(members), group=name)}


def test_two_ranks_that_differ_are_both_suspects():
    assert CHOOSES.first(at("one", "broadcast"), at("other", "all_reduce"))[:3] == (MISMATCH, "medium", [0, 1])


def test_ranks_that_wait_for_a_subgroup_are_not_blamed():
    pair, usual = group("1", 0, 1), {"score": 0.9, "best": 0.5}
    places = [at("other", "all_reduce", pair, **usual), at("one", "broadcast", pair, score=0.1, best=0.5)]
    assert CHOOSES.first(*places, *[at("world", "barrier", **usual)] * 2) == (MISMATCH, "high", [1], "one")


def test_groups_that_each_have_all_their_members_prove_nothing():
    places = [
        at("other", "all_reduce", group(str(n // 2), *members)) for n, members in enumerate([(0, 1)] * 2 + [(2, 3)] * 2)
    ]
    report = report_of(CHOOSES.snapshot(*places))
    assert report["verdict"] == "inconclusive" and report["findings"][0]["confidence"] == "low"


def test_sizes_that_differ_on_one_line():
    places = [at("other", "all_reduce", {"tensor": tensor(size, 2)}) for size in (4, 4, 5)]
    report = report_of(CHOOSES.snapshot(*places))
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["suspect_ranks"]) == ("hung", MISMATCH, [2])
    assert "of 10 float32s" in finding["summary"] and "one shape" in finding["fixes"][0]["title"]


def test_the_majority_is_blamed_if_it_is_what_changed():
    script = Script("""
        def main(who):
            for step in range(9):
                if who != 0 and step == 3:
                    dist.barrier()  # one
                else:
                    dist.all_reduce(total)  # other
    """)
    places = [at("other", "all_reduce", who=0, step=3), *(at("one", "barrier", who=n, step=3) for n in (1, 2))]
    assert script.first(*places) == (MISMATCH, "high", [1, 2], "one")


def test_gpu_ranks_are_told_apart_by_the_values_in_the_condition():
    places = [at("prints", step=3, score=score, best=0.5) for score in (0.9, 0.1, 0.8)]
    assert CHOOSES.first(*places, gpu=True) == (MISMATCH, "medium", [1], "one")


def test_gpu_ranks_in_different_places_are_no_mismatch():
    usual = {"step": 3, "score": 0.9, "best": 0.5}
    places = [at("other", "all_reduce", **usual), at("world", "barrier", **usual), at("prints", **usual)]
    assert CHOOSES.first(*places, gpu=True)[:2] == ("unknown", "low")


SWAPS = """
    def main(who):
        for step in range(9):
            {first}  # first
            {second}  # second
            print(theirs.item())  # prints
"""
RECEIVES_FIRST = Script(SWAPS.format(first="dist.recv(theirs, 1 - who)", second="dist.send(mine, 1 - who)"))


def test_a_chain_that_ends_at_another_wait_is_no_cycle():
    places = [at("first", "recv", {"src": 1}), at("first", "recv", {"src": 2}), at("prints", "barrier")]
    assert RECEIVES_FIRST.first(*places) == ("collective-mismatch", "high", [2], "prints")
    (finding,) = report_of(RECEIVES_FIRST.snapshot(*places))["findings"]
    assert finding["summary"] == "Rank 2 is in barrier, and ranks 0-1 are in recv."


def test_a_rank_that_waits_for_the_cycle_is_not_in_it():
    places = [at("first", "recv", {"src": peer}) for peer in (1, 2, 1)]
    assert RECEIVES_FIRST.first(*places) == (P2P, "high", [1, 2], "first")


@pytest.mark.parametrize(("tag", "verdict", "found"), [(0, "inconclusive", "unknown"), (7, "hung", P2P)])
def test_a_pair_is_met_only_with_equal_tags(tag, verdict, found):
    places = [at("first", "recv", {"src": 1, "tag": tag}), at("second", "send", {"dst": 0, "tag": 0})]
    report = report_of(RECEIVES_FIRST.snapshot(*places))
    assert (report["verdict"], report["findings"][0]["id"]) == (verdict, found)


def test_requests_that_are_awaited_one_by_one():
    script = Script(SWAPS.format(first="request = dist.irecv(theirs, 1 - who)", second="request.wait()"))
    snapshot = script.snapshot(*(at("second", who=n) for n in (0, 1)))
    for rank in snapshot.ranks:
        rank.samples[-1].threads[0].native = ["c10d::ProcessGroupGloo::RecvWork::wait"]
    (finding,) = report_of(snapshot)["findings"]
    assert (finding["id"], finding["suspect_ranks"]) == (P2P, [0, 1])


def test_gpu_ranks_whose_transfers_have_returned():
    places = [at("prints", who=n) for n in (0, 1)]
    assert RECEIVES_FIRST.first(*places, gpu=True) == (P2P, "medium", [0, 1], "first")
    assert "dist.batch_isend_irecv" in RECEIVES_FIRST.fixed(*places, gpu=True)


def test_gpu_ranks_that_take_turns_are_left_alone():
    script = Script(SWAPS.format(first="if who == 0: dist.send(mine, 1)", second="if who == 1: dist.recv(theirs, 0)"))
    assert script.first(*(at("prints", who=n) for n in (0, 1)), gpu=True)[:2] == ("transport-stall", "low")


TRAINS = Script("""
    def forward(self, rows, extra):
        hidden = self.stem(rows)
        if extra is not None:  # if
            hidden = hidden + self.side(extra)
        return hidden.sum()

    def main():
        for step in range(9):
            loss = net(rows, extra)
            loss.backward()  # backward
            print(loss.item())  # prints
            dist.barrier()  # meets
""")
PARTS = ("stem", "side")


@pytest.mark.parametrize(
    ("kind", "net", "found"), [("fsdp2", MODEL, "fsdp-divergent-module"), ("ddp", DDP, "unused-parameters")]
)
def test_gpu_ranks_that_all_rest_after_backward(kind, net, found):
    places = [at("prints", step=3, net=net, extra=extra) for extra in (tensor(2, 8), None, tensor(2, 8))]
    assert TRAINS.first(*places, gpu=True, kind=kind, parts=PARTS, units=[1, 2]) == (found, "medium", [1], "if")


@pytest.mark.parametrize(
    "replica",
    [
        {"kind": "fsdp2", "units": [0, 1]},  # the skipped module's weights come with the model's
        {"kind": "ddp", "finds_unused": True},
        {"kind": "ddp", "gradients": [1]},  # it is frozen
    ],
)
def test_a_skip_that_the_framework_allows_is_left_alone(replica):
    places = [at("prints", step=3, net=MODEL, extra=extra) for extra in (tensor(2, 8), None)]
    assert TRAINS.first(*places, gpu=True, parts=PARTS, **replica)[1] == "low"


def test_a_rank_past_backward_whose_gradients_are_cleared():
    places = [at("backward", REDUCING, step=3), at("meets", "barrier", step=3)]
    assert TRAINS.first(*places, kind="ddp", parts=PARTS) == ("unused-parameters", "high", [1], "if")


def test_one_rank_passes_another_group_on_the_line_that_all_are_on():
    """groups-crossed has these very stacks with rank 1 at fault: ranks 2 and 3 are past their own pair's call."""
    places = [at("other", "all_reduce", group("1", 0, 1)), *[at("other", "all_reduce")] * 3]
    assert CHOOSES.first(*places) == (MISMATCH, "medium", [0, 1], "other")


@pytest.mark.parametrize(("sample", "verdict"), [(0, "hung"), (1, "inconclusive")])
def test_only_on_its_way_into_the_wait_may_a_deadlocked_rank_be_seen_running(sample, verdict):
    snapshot = recorded("head-ddp")
    snapshot.ranks[1].samples[sample].state = "R"
    assert report_of(snapshot)["verdict"] == verdict
