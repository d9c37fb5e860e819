"""Constructed records of what the ranks did, after a crash and in the shapes of GPU jobs."""

import pytest

from hangdoc.evidence import fileformat
from hangdoc.evidence.history import History, IssuedOp, Pass, Route
from hangdoc.evidence.snapshot import Frame, Rank, Snapshot
from hangdoc.evidence.zero3 import Model, Module
from tests.support.constructed import SCRIPT, SYNCHRONIZE, job, own, report_of

NAMES = "-abcd"
MODEL = Model([Module("", "Net"), *(Module(name, "Linear", 0) for name in NAMES[1:])])


def with_histories(snapshot, passes=(), calls=(), groups=None):
    """A rank's passes are words of its modules' names. One that ends in "~" was cut short. Calls are "name:size"."""
    snapshot.models, snapshot.sites = {"net": MODEL}, [Frame("main", SCRIPT, 7)]
    for number, rank in enumerate(snapshot.ranks):
        rank.history = History(calls=[IssuedOp(groups[number], 1, "all_gather", 4, 0)] if groups else [])
        for step, word in enumerate(passes[number].split() if passes else ()):
            modules = [0, *map(NAMES.index, word.rstrip("~"))]
            snapshot.routes[word] = Route(modules, [0] * len(modules))
            rank.history.passes.append(Pass("zero3", "net", step + 1, word, not word.endswith("~"), step))
        for at, call in enumerate(calls[number].split() if calls else (), 1):
            operation, _, size = call.partition(":")
            rank.history.calls.append(IssuedOp("0", at, operation, int(size) if size else None, 0))
    return fileformat.decode(fileformat.encode(snapshot))


def crashed(passes=(), calls=(), **more):
    ranks = [Rank(str(number), number, source="agent") for number in range(len(passes or calls))]
    report = report_of(with_histories(Snapshot(ranks, len(ranks), exit_status=1), passes, calls, **more))
    assert (report["verdict"], report["notes"]) == ("failed", [])
    return [(each["confidence"], each["suspect_ranks"], each["modules"], each["step"]) for each in report["findings"]]


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        (["abd abd", "abd ad", "abd abd"], ("high", [1], ["b"], 1)),
        (["abd ad", "abd abd", "abd ad"], ("high", [0, 2], ["b"], 1)),  # the majority changed
        (["ad ad", "ad abcd"], ("high", [1], ["b", "c"], 1)),
        (["abcd ab~", "abcd ad~"], ("high", [1], ["b", "c"], 1)),  # the pass before shows what was to come
        (["abd abd", "abd ab"], ("high", [1], ["d"], 1)),
        (["abd", "ad"], ("high", [1], ["b"], 0)),
        (["abd", "acd"], ("medium", [0, 1], ["b", "c"], 0)),
        (["abd abd abd ad", "abd acd abd abd"], ("high", [1], ["b", "c"], 1)),  # the first counts
    ],
)
def test_who_left_the_path(passes, expected):
    assert crashed(passes) == [expected]


@pytest.mark.parametrize("passes", [["abd ad", "abd ad"], ["abd a~", "abd abd abd"], ["abd a~ abd", "abd abd abd"]])
def test_ranks_that_change_together_or_stop_short_have_not_parted(passes):
    assert crashed(passes) == []


def fixes_after_a_swap(beside):
    """Modules b and c lie in a, and `beside` more modules outside it."""
    ranks = [Rank(str(number), number, source="agent") for number in range(2)]
    snapshot = with_histories(Snapshot(ranks, 2, exit_status=1), ["abd abd", "abd acd"])
    inside = [Module(f"a.{name}", "Linear", 1) for name in "bcd"]
    outside = [Module(f"other{number}", "Linear", 0) for number in range(beside)]
    snapshot.models = {"net": Model([Module("", "Net"), Module("a", "Block", 0), *inside, *outside])}
    return [f"{fix['title']} {fix['detail']}" for fix in report_of(snapshot)["findings"][0]["fixes"]]


@pytest.mark.parametrize(("beside", "leaves"), [(0, 0), (4, 1)])
def test_without_weights_a_leaf_is_measured_in_modules(beside, leaves):
    assert sum("leaf" in fix for fix in fixes_after_a_swap(beside)) == leaves


def test_fixes_after_a_swap_cover_both_modules_and_call_none_frozen():
    dummy, _, zero2 = fixes_after_a_swap(0)
    assert dummy.startswith("Run a.b and a.c on every rank")
    assert "It needs the skipped modules to be frozen." in zero2


def test_ranks_that_gather_in_different_groups_may_differ():
    assert crashed(["abd", "abd", "ad", "ad"], groups="1122") == []


def test_the_first_call_that_differs():
    assert crashed(calls=["barrier all_reduce:4", "barrier all_reduce:5", "barrier all_reduce:4"]) == [
        ("medium", [1], [], None)
    ]


def test_calls_that_differed_and_were_survived_are_not_blamed_for_a_crash():
    rest = " all_reduce:1" * 4
    assert crashed(calls=[f"all_reduce:9{rest}", f"barrier{rest}"]) == []


def test_gpu_ranks_on_one_line_are_told_apart_but_not_called_hung():
    snapshot = job(*[[SYNCHRONIZE, own("main", 9)]] * 3, cuda=True)
    report = report_of(with_histories(snapshot, calls=["all_reduce:4", "all_reduce:4", "broadcast:4"]))
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"], finding["suspect_ranks"]) == ("inconclusive", "collective-mismatch", [2])
    assert finding["location"]["line"] == 7
