import random

import pytest
from msgspec.structs import replace

from hangdoc.evidence import fileformat
from hangdoc.evidence.device import GpuLoad
from hangdoc.evidence.mesh import Axis, Membership, Mesh
from hangdoc.evidence.profile import Card, Gauges
from hangdoc.evidence.snapshot import stack_key
from tests.support.constructed import c10d, library, own, report_of
from tests.support.paces import COMPARE, ITEM, MODEL, PUBLISH, REDUCE, SLEEP, TOKENIZE, Phase, profiled, usual


def slow(ranks, step=0.2, frames=TOKENIZE, excess=0.3, state="R"):
    return lambda rank, _: [*usual(step), Phase(frames, excess * step * (rank in ranks), state)]


def answer(snapshot):
    report = report_of(fileformat.decode(fileformat.encode(snapshot)))
    assert report["verdict"] == "progressing"
    return [(each["suspect_ranks"], (each["location"] or {}).get("line"), each["fault"]) for each in report["findings"]]


@pytest.mark.parametrize("step", [0.05, 0.4, 2, 5])
@pytest.mark.parametrize(("wait", "cuda"), [(REDUCE, False), (ITEM, True), (COMPARE, True)])
@pytest.mark.parametrize(("size", "rank"), [(2, 0), (8, 5)])
def test_rank_that_is_30_percent_slower_is_named_with_its_line(step, wait, cuda, size, rank):
    assert answer(profiled(slow({rank}, step), size, wait=wait, cuda=cuda, seed=size)) == [([rank], 4, "code")]


def test_report_gives_the_loss_and_says_that_the_others_wait():
    report = report_of(profiled(slow({1}, excess=4)))
    (finding,) = report["findings"]
    assert int(finding["summary"].partition("about ")[2][:2]) == pytest.approx(80, abs=4)
    assert (finding["confidence"], finding["suspect_hosts"]) == ("high", [])
    assert [rank["doing"].startswith("waiting for other ranks") for rank in report["ranks"]] == [True, False, True]


def test_few_steps_are_not_certain_and_need_a_long_look():
    report = report_of(profiled(slow({1}, step=5)))
    assert report["findings"][0]["confidence"] == "medium" and "--seconds 60" in report["next_steps"][0]
    report = report_of(profiled(slow({1}, step=0.5), seconds=2.5))
    assert not report["findings"] and "--seconds 20" in report["next_steps"][0]


def test_one_second_of_being_last_only_asks_for_a_longer_look():
    brief, longer = (profiled(slow({1}, step=0.02, excess=4), seconds=seconds) for seconds in (1, 4))
    report = report_of(brief)
    assert not report["findings"] and "--seconds 20" in report["next_steps"][0]
    assert answer(longer) == [([1], 4, "code")]


def test_wait_that_is_no_longer_than_earlier_ones_is_progress():
    snapshot = profiled(slow({1}, step=1, excess=4))
    for rank in snapshot.ranks:
        for sample in rank.samples:
            sample.threads[0].frame_digests, sample.threads[0].stack = (
                [],
                stack_key(TOKENIZE if rank.rank == 1 else REDUCE),
            )
    assert answer(snapshot) == [([1], 4, "code")]
    for rank in snapshot.ranks:
        rank.samples[0].time -= 10
    assert report_of(snapshot)["verdict"] == "waiting"


def test_long_kernel_on_a_line_without_a_name_for_its_wait_is_progress():
    snapshot = profiled(lambda *_: [Phase(MODEL, 0.3), Phase(COMPARE, 3)], cuda=True, wait=COMPARE)
    for sample in (sample for rank in snapshot.ranks for sample in rank.samples):
        sample.threads[0].frame_digests, sample.threads[0].stack = [], stack_key(COMPARE)
        sample.gpu = GpuLoad(100, 0, 100)
    assert answer(snapshot) == []
    for rank in snapshot.ranks:
        rank.profile = []
    assert report_of(snapshot)["verdict"] == "inconclusive"


def test_several_slow_ranks_and_one_quick_one():
    assert answer(profiled(slow({2, 3}), 4)) == [([2, 3], 4, "code")]
    assert answer(profiled(slow({0, 2, 3}), 4)) == []


def turns(step, is_last):
    return lambda rank, number: [*usual(step), Phase(TOKENIZE, 0.5 * step * is_last(rank, number))]


@pytest.mark.parametrize("step", [0.05, 0.4, 4])
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_take_turns_are_none(step, size):
    assert answer(profiled(turns(step, lambda rank, number: rank == number % size), size)) == []


@pytest.mark.parametrize("seed", range(10))
def test_noise_makes_none(seed):
    chance = random.Random(seed)
    assert answer(profiled(lambda *_: usual(0.3 * chance.uniform(0.6, 1.4)), 2 + seed % 3, seed=seed)) == []


def test_one_long_pause_is_none():
    assert answer(profiled(lambda rank, step: [*usual(0.2), Phase(TOKENIZE, 6 * ((rank, step) == (1, 55)))])) == []


@pytest.mark.parametrize("frames", [PUBLISH, [library("wandb/sdk/wandb_run.py", "log"), *MODEL]])
def test_work_that_is_left_to_rank_0_gets_a_note(frames):
    report = report_of(profiled(slow({0}, frames=frames)))
    assert not report["findings"] and "left to rank 0" in report["notes"][0]


def test_rank_0_that_a_variable_picks_is_a_straggler():
    assert answer(profiled(slow({0}, frames=SLEEP, state="S"))) == [([0], 9, "code")]


def test_stages_are_compared_only_with_themselves():
    def with_stages(snapshot):
        for rank in snapshot.ranks:
            rank.mesh = Mesh([Axis("pp", rank.rank // 2, Membership.of([rank.rank % 2, rank.rank % 2 + 2]), True)])
        return snapshot

    assert answer(with_stages(profiled(slow({2, 3}), 4))) == []
    assert answer(with_stages(profiled(slow({3}), 4))) == [([3], 4, "code")]
    assert answer(profiled(slow({2, 3}), 4, wait=[c10d("recv"), own("main", 10)])) == []


def test_ranks_with_parts_of_their_own_are_none():
    assert answer(profiled(lambda rank, _: [Phase([own("teach", 40)], 0.3)] if rank == 0 else usual(0.2))) == []


def test_rank_that_is_slower_on_every_line_may_have_a_slower_machine():
    assert answer(profiled(lambda rank, _: usual(0.2 + 0.1 * (rank == 1)))) == [([1], 5, "unknown")]


def test_slow_workers_may_be_the_datas_or_the_hosts():
    frames = [library("torch/utils/data/dataloader.py", "__next__"), own("main", 3)]
    (finding,) = report_of(profiled(slow({1}, frames=frames, state="S")))["findings"]
    assert finding["fault"] == "unknown" and "num_workers" in finding["fixes"][0]["detail"]


def card(megahertz=1980, throttle=None, kernel=100, memory=40):
    return Gauges(card=Card(GpuLoad(kernel, memory, kernel), megahertz, throttle))


def on_two_hosts(phases, gauges, **more):
    (finding,) = report_of(profiled(phases, 4, gauges=gauges, hosts=["n0", "n0", "n1", "n1"], **more))["findings"]
    return finding


@pytest.mark.parametrize(
    ("ranks", "gauges", "state", "says", "hosts"),
    [
        (
            {2, 3},
            lambda t: Gauges(quota=2, periods=int(10 * t), throttled_periods=int(7 * t)),
            "R",
            "quota of 2",
            ["n1"],
        ),
        ({2, 3}, lambda t: Gauges(major_faults=int(900 * t), is_swapped=True), "D", "swap", ["n1"]),
        ({2, 3}, lambda t: Gauges(), "D", "disk or a mount", ["n1"]),
        ({3}, lambda t: Gauges(), "D", "disk or a mount", []),  # it may have the larger files
        ({2, 3}, lambda t: Gauges(starved_seconds=0.23 * t), "R", "has no core", ["n1"]),
    ],
)
def test_slow_host(ranks, gauges, state, says, hosts):
    found = on_two_hosts(slow(ranks, state=state), lambda rank, time, _: gauges(time) if rank in ranks else Gauges())
    assert (found["suspect_ranks"], found["suspect_hosts"]) == (sorted(ranks), hosts) and says in found["summary"]
    assert found["fault"] == ("machine" if hosts else "unknown")


def test_unequal_parts_of_shared_cores_are_none_unless_there_is_more_to_do():
    assert answer(profiled(slow({1}), gauges=lambda rank, t, _: Gauges(0.5 * t - 0.23 * t * (rank != 1)))) == []
    assert answer(profiled(slow({1}), gauges=lambda rank, t, _: Gauges(0.5 * t / (1 + 0.3 * (rank != 1)))))[0][0] == [1]


def test_throttled_card_in_short_steps():
    def gauges(throttle):
        return lambda rank, *_: card(1200, throttle) if rank == 2 else card()

    found = on_two_hosts(lambda *_: usual(0.2), gauges("heat"), wait=ITEM, cuda=True)
    assert (found["suspect_ranks"], found["confidence"], found["suspect_hosts"]) == ([2], "medium", ["n1"])
    assert "1200 MHz, against 1980: it is too hot" in found["summary"]
    # A card that works meets its power cap, while those that spin do not.
    assert answer(profiled(lambda *_: usual(0.2), gauges=gauges(None), wait=ITEM, cuda=True)) == []


def test_slow_card_shows_by_its_memory_in_long_steps():
    snapshot = profiled(
        slow({1}, 1, ITEM), wait=ITEM, cuda=True, gauges=lambda _, t, waits: card(memory=40 * (not waits))
    )
    for tick in (tick for rank in snapshot.ranks for tick in rank.profile):
        ((_, done),) = tick.calls.values()
        tick.calls = {"nccl:0": (done + 1, done)}  # every host has issued the collective
    assert answer(snapshot) == [([1], 11, "unknown")]


def test_late_host_holds_nothing_up_while_its_card_has_work():
    assert answer(profiled(slow({1}), wait=ITEM, cuda=True, gauges=lambda *_: card())) == []
    assert answer(
        profiled(slow({1}), wait=ITEM, cuda=True, gauges=lambda rank, *_: card(kernel=100 - 23 * (rank == 1)))
    )


def test_slow_rank_is_not_lost_in_a_crowd():
    small = profiled(slow({1}), 2, seconds=6)
    ranks = [replace(small.ranks[n == 1234], id=str(n), rank=n, host=f"n{n // 8}") for n in range(2048)]
    for rank in ranks:
        rank.profile = rank.profile[::3]
    assert answer(replace(small, ranks=ranks, world_size=2048)) == [([1234], 4, "code")]


def test_tick_without_its_stack_is_damage():
    snapshot = profiled(slow({1}))
    del snapshot.stacks[stack_key(TOKENIZE)]
    with pytest.raises(fileformat.FormatError, match="a stack of rank 0 is absent"):
        fileformat.decode(fileformat.encode(snapshot))
