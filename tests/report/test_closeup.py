"""What the HTML report is given: cohorts, the merged stacks, the waits and the timeline."""

from hangdoc.evidence.history import History, IssuedOp
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import SourceFile
from hangdoc.evidence.values import Value
from hangdoc.report.closeup.views import OTHERS
from tests.support import pastes
from tests.support.constructed import SCRIPT, c10d, job, own, recorded
from tests.support.pages import closeup_of


def waits(snapshot):
    return [
        (name_ranks(each.ids), [name_ranks(other.ids) for other in each.awaited], each.certain)
        for each in closeup_of(snapshot).waiters
    ]


def test_a_frame_has_the_values_of_all_ranks_in_its_function():
    (trunk,) = closeup_of(recorded("speech")).tree
    odd, usual = trunk.branches
    assert (odd.resting[0].ids, usual.resting[0].ids) == (["1"], ["0", "2"])
    first = odd.stops[0]
    assert first.shown.frame.line != usual.stops[0].shown.frame.line
    differing = {each.expression: each.values for each in first.variables if len(each.values) > 1}
    assert differing['example["waveform"]'] == [(["1"], "not seen"), (["0", "2"], "Tensor[2, 5, 24] float32")]
    (blamed,) = [stop for stop in odd.stops if stop.is_blamed]  # of two that are named `forward`
    assert blamed.excerpt[0][1].strip() == "def forward(self, sample):" and 36 in dict(blamed.excerpt)


def test_functions_of_one_name_do_not_share_values():
    snapshot = job(*[[own("forward", line), own("main", 9)] for line in (2, 4)])
    snapshot.sources = {SCRIPT: SourceFile(dict.fromkeys((1, 3), "def forward(x):\n    rest(x)"))}
    for rank in snapshot.ranks:
        rank.samples[-1].threads[0].locals = {0: {"x": Value("int", scalar=rank.rank)}}
    (trunk,) = closeup_of(snapshot).tree
    assert [branch.stops[0].variables[0].values for branch in trunk.branches] == [[(["0"], "0")], [(["1"], "1")]]


def test_a_stack_may_end_where_another_goes_on():
    (trunk,) = closeup_of(job([own("main", 9)], [own("load", 2), own("main", 9)])).tree
    assert [each.ids for each in (*trunk.resting, *trunk.branches[0].resting)] == [["0"], ["1"]]


def test_too_many_stacks_keep_the_suspect_and_lose_no_rank():
    closeup = closeup_of(job(*[[c10d("barrier"), own("main", line)] for line in range(59)], [own("load", 99)]))
    assert closeup.suspects == {"59"} and closeup.cohorts[-1].label == OTHERS
    assert ["59"] in [cohort.ids for cohort in closeup.cohorts]
    assert sorted(int(id) for cohort in closeup.cohorts for id in cohort.ids) == list(range(60))


def test_waits_lead_to_the_cause():
    assert waits(recorded("p2p-slow-stage")) == [
        ("rank 0", ["rank 2"], True),
        ("rank 2", ["rank 1"], True),
        ("rank 1", [], False),
    ]
    assert waits(recorded("rank-crash"))[0][:2] == ("ranks 0,2", ["rank 1"])  # which is dead


def test_waits_that_the_evidence_does_not_prove():
    assert [awaited for _, awaited, _ in waits(recorded("rank-pause"))] == [[], []]  # all in one collective
    on_gpus = job([c10d("barrier"), own("main", 9)], [own("load", 2)], cuda=True)
    assert not any(certain for _, _, certain in waits(on_gpus)) and waits(on_gpus)
    assert waits(pastes.snapshot_of(pastes.watchdogs([1, 2, 3]), "world_size=4"))[0] == ("ranks 1-3", ["rank 0"], False)


def test_a_difference_that_no_finding_rests_on_is_not_marked():
    snapshot = job([c10d("barrier"), own("main", 9)], [own("load", 2)])
    for rank, first in zip(snapshot.ranks, ("barrier", "all_reduce"), strict=True):
        rank.history = History(calls=[IssuedOp("0", 1, first, None, None), IssuedOp("0", 2, "barrier", None, None)])
    (track,) = closeup_of(snapshot).tracks
    assert [(moment.differs, moment.mark) for moment in track.moments] == [(True, ""), (False, "")]
