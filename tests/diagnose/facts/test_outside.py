"""Constructed snapshots of jobs without stacks."""

import pytest

from hangdoc.evidence.lifecycle import ExitedRank
from hangdoc.evidence.outside import Call, Communicator, GroupRecord, Log, Outside, Timeout
from hangdoc.evidence.snapshot import MissingRanks, Rank, Sample, Snapshot
from tests.support.constructed import report_of


def blind(states="SSS", wait="futex_wait", traced=False, **seen):
    snapshot = Snapshot([], len(states), outside=Outside(**seen))
    for number, state in enumerate(states):
        samples = [
            Sample(time, state, wait, traced=traced, cpu_seconds=time * (state == "R"), wakeups=1) for time in (0, 1, 2)
        ]
        snapshot.ranks.append(Rank(str(number), number, "node", 100 + number, "proc", samples=samples))
    return snapshot


def gist(snapshot):
    report = report_of(snapshot)
    assert not any("fault in hangdoc" in note for note in report["notes"])
    return report["verdict"], *((each["id"], each["confidence"], each["suspect_ranks"]) for each in report["findings"])


def counts(key="world", silent=(), **by_operation):
    ranks = range(len(next(iter(by_operation.values()))))
    launches = {str(rank): {name: each[rank] for name, each in by_operation.items()} for rank in ranks}
    return Communicator(key, {id: own for id, own in launches.items() if None not in own.values()}, list(silent))


def twice(*communicators):
    return blind("RRR", ras=[list(communicators)] * 2)


def recorded(*calls, has_transfers=False, **more):
    """A call that is open on each rank, or the number of the last that it ended."""
    groups = [
        GroupRecord("world", call) if isinstance(call, int) else GroupRecord("world", call.sequence, [call])
        for call in calls
    ]
    groups[0].has_transfers = has_transfers
    return blind(records={str(rank): [group] for rank, group in enumerate(groups)}, **more)


REDUCE, GATHER, BARRIER = (Call(5, name, 30) for name in ("all_reduce", "all_gather", "barrier"))
TIMED_OUT = [Log("/job.log", ["0", "1", "2"], 60, timeouts=[Timeout("gloo", 5, 0), Timeout("gloo", 5, 2)])]
UNDECIDED = ("inconclusive",)
CASES = {
    "asleep, and long silent": (blind(logs=[Log("/job.log", ["0"], 10**5)]), UNDECIDED),
    "one asleep among spinners": (blind("RSR"), UNDECIDED),
    "disk wait": (blind("SDS"), ("inconclusive", ("blocking-io", "medium", [1]))),
    "equal counts": (twice(counts(all_reduce=[5, 5, 5])), UNDECIDED),
    "one answer": (blind(ras=[[counts(all_reduce=[5, 4, 5])]]), UNDECIDED),
    "a laggard that catches up": (blind(ras=[[counts(all_reduce=[5, n, 5])] for n in (3, 4)]), UNDECIDED),
    "most ranks behind": (twice(counts(all_reduce=[5, 4, 4])), ("waiting", ("unknown", "medium", [1, 2]))),
    "behind, since it waits elsewhere": (
        twice(counts("a", all_reduce=[5, 4, None]), counts("b", all_reduce=[None, 9, 8])),
        ("waiting", ("unknown", "medium", [2])),
    ),
    "behind, and at work elsewhere": (
        blind(ras=[[counts("a", all_reduce=[5, 4, None]), counts("b", all_reduce=[None, n, n])] for n in (8, 9)]),
        UNDECIDED,
    ),
    "groups in another order": (
        twice(counts("a", all_reduce=[5, 4]), counts("b", all_reduce=[8, 9])),
        ("inconclusive", ("collective-mismatch", "low", [0, 1])),
    ),
    "other launches": (
        twice(counts(all_reduce=[5, 4, 5], all_gather=[2, 3, 2])),
        ("inconclusive", ("collective-mismatch", "medium", [1])),
    ),
    "no answer from a rank": (
        twice(counts(silent=["7"], all_reduce=[5, 5, 5])),
        ("inconclusive", ("unknown", "medium", [7])),
    ),
    "one open call": (recorded(REDUCE, REDUCE, REDUCE), UNDECIDED),
    "a call that is only just open": (recorded(Call(5, "all_reduce", 0.3), 4, 4), UNDECIDED),
    "a rank that has ended the call": (recorded(REDUCE, 5, REDUCE), UNDECIDED),
    "a rank that has not come": (recorded(REDUCE, 4, REDUCE), ("waiting", ("unknown", "medium", [1]))),
    "other calls": (recorded(REDUCE, GATHER, REDUCE), ("hung", ("collective-mismatch", "medium", [1]))),
    "other calls, in a debugger": (
        recorded(REDUCE, GATHER, REDUCE, traced=True),
        ("inconclusive", ("collective-mismatch", "medium", [1])),
    ),
    "other calls, among sends": (
        recorded(REDUCE, GATHER, REDUCE, has_transfers=True),
        ("inconclusive", ("collective-mismatch", "low", [1])),
    ),
    "a barrier may answer": (
        recorded(REDUCE, BARRIER, REDUCE),
        ("inconclusive", ("collective-mismatch", "medium", [1])),
    ),
    "other sizes": (
        recorded(*(Call(5, "all_gather", 30, size) for size in (8, 8, 64))),
        ("inconclusive", ("collective-mismatch", "medium", [2])),
    ),
    "a timeout, then rest": (blind(logs=TIMED_OUT), ("hung", ("unknown", "low", [1]))),
    "a timeout, then work": (blind("SRS", logs=TIMED_OUT), ("inconclusive", ("unknown", "low", [1]))),
    "a timeout, then a pause": (
        blind(wait="hrtimer_nanosleep", logs=TIMED_OUT),
        ("inconclusive", ("unknown", "low", [1])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_made_of_it(name):
    snapshot, expected = CASES[name]
    assert gist(snapshot) == expected


def without_rank_2(states, **fate):
    snapshot = blind(states)
    snapshot.world_size, snapshot.missing, snapshot.departures = 3, [MissingRanks([2], "dead")], [ExitedRank(2, **fate)]
    return snapshot


def test_killed_rank_is_named_although_the_others_spin():
    assert gist(without_rank_2("RR", signal="SIGKILL")) == ("inconclusive", ("rank-died", "medium", [2]))


def test_ranks_that_may_be_saving_are_not_to_be_ended():
    assert gist(without_rank_2("RS", exit_code=0)) == UNDECIDED
    [finding] = report_of(without_rank_2("RS"))["findings"]
    assert not any("kill 100" in fix["detail"] for fix in finding["fixes"])
