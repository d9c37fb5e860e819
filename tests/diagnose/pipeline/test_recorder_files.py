"""Flight Recorder dumps of a job in two stages of two ranks, as NCCL writes them: only open entries, and the status."""

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.readers.collection import Collection
from hangdoc.report import terminal
from tests.support.mock_channels import dump, entry
from tests.support.pastes import watchdogs

GROUPS = {
    "0": ("default_pg", [0, 1, 2, 3]),
    "3": ("TENSOR_GROUP", [0, 1]),
    "4": ("TENSOR_GROUP", [2, 3]),
    "11": ("PIPELINE_GROUP", [0, 2]),
    "12": ("PIPELINE_GROUP", [1, 3]),
}
WORLD, TENSOR, PIPELINE = range(3)
THREAD = [
    {"name": "barrier", "filename": "/env/site-packages/torch/distributed/distributed_c10d.py", "line": 5},
    {"name": "save", "filename": "/job/fit.py", "line": 8},
    {"name": "_bootstrap", "filename": "/usr/lib/python3.11/threading.py", "line": 9},
]


def of_rank(rank, *calls, done=(7, 50, 30)):
    """`calls` are open, each a group, a number and a name. `done` has the last that ended in each group."""
    names = [name for name, (_, members) in GROUPS.items() if rank in members]
    entries, issued = [], list(done)
    for order, (group, number, name, *frames) in enumerate(calls):
        made = entry(number, name, 9, group=names[group], frames=frames) | {"pg_id": 2 * group, "record_id": order}
        entries.append(made | ({"collective_seq_id": 1, "p2p_seq_id": number} if made["is_p2p"] else {}))
        issued[group] = number
    status = {
        str(2 * group): {"last_enqueued_collective": issued[group], "last_completed_collective": done[group]}
        for group in range(3)
    }
    config = {name: {"desc": GROUPS[name][0], "ranks": str(GROUPS[name][1])} for name in names}
    return dump(*entries, pg_status=status, pg_config=config, nccl_version="2.27")


def diagnosed(*dumps):
    collection = Collection()
    for rank, data in enumerate(dumps):
        if data:
            collection.add_recorder_dump(f"trace_{rank}", data)
    found = diagnose(collection.snapshot())
    assert "fault in hangdoc" not in terminal.render(found)
    return found


RECEIVES, GATHERS = (PIPELINE, 31, "recv 0<-1"), (TENSOR, 51, "_all_gather_base")
FIRST_STAGE = of_rank(0, RECEIVES, GATHERS), of_rank(1, RECEIVES, GATHERS)
SENDS = (PIPELINE, 31, "send 1->0")
LATER = [(TENSOR, 52, "_reduce_scatter_base"), (TENSOR, 53, "_all_gather_base")]
AHEAD = of_rank(2, (TENSOR, 54, "all_reduce"), SENDS, done=(7, 53, 30))
IN_THE_WORLD = (WORLD, 8, "all_reduce")
CASES = {
    "one has issued nothing": ((*FIRST_STAGE, of_rank(2, GATHERS, SENDS), of_rank(3)), "waiting", "unknown", ["3"]),
    "one has no dump": ((*FIRST_STAGE, of_rank(2, GATHERS, SENDS), None), "inconclusive", "unknown", ["3"]),
    "one stopped reporting": ((*FIRST_STAGE, AHEAD, of_rank(3, GATHERS, *LATER)), "waiting", "device-fault", ["3"]),
    "one is a call behind": (
        (*FIRST_STAGE, of_rank(2, LATER[0], SENDS, done=(7, 51, 30)), of_rank(3, GATHERS)),
        *("waiting", "stuck-kernel", ["3"]),
    ),
    "a pair differs": (
        (*FIRST_STAGE, of_rank(2, GATHERS), of_rank(3, (TENSOR, 51, "broadcast"))),
        *("hung", "collective-mismatch", ["2", "3"]),
    ),
    "groups in other orders": (
        (of_rank(0, GATHERS), *(of_rank(rank, IN_THE_WORLD) for rank in (1, 2, 3))),
        *("inconclusive", "collective-mismatch", ["0", "1"]),
    ),
    "both receive": (
        (of_rank(0, RECEIVES), of_rank(1), of_rank(2, (PIPELINE, 31, "recv 1<-0")), of_rank(3)),
        *("inconclusive", "p2p-deadlock", ["0", "2"]),
    ),
    "all in one call": ([of_rank(rank, IN_THE_WORLD) for rank in range(4)], "inconclusive", "transport-stall", []),
    "a member never takes part": (
        (
            of_rank(0, (TENSOR, 1, "all_reduce"), done=(7, 0, 30)),
            *(of_rank(rank, IN_THE_WORLD, done=(7, 0, 30)) for rank in (1, 2, 3)),
        ),
        *("inconclusive", "rank-conditional-collective", ["0"]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_answer(name):
    dumps, *expected = CASES[name]
    found = diagnosed(*dumps)
    assert [found.verdict, found.findings[0].id, found.findings[0].suspect_ids] == expected


def test_nothing_open_is_no_finding():
    found = diagnosed(*map(of_rank, range(4)))
    assert (found.verdict, found.findings) == ("inconclusive", []) and "No rank has a collective open" in found.reason


def test_waits_are_followed_across_groups():
    finding = diagnosed(*CASES["one has issued nothing"][0]).findings[0]
    assert finding.summary.startswith("Rank 3 has not reached all_gather of 4 elements as call 51 in TENSOR_GROUP")
    assert [f"{link.who} {link.does}" for link in finding.chain] == [
        "rank 0 waits for rank 2, in recv along PIPELINE_GROUP",
        "rank 1 waits for rank 3, in recv along PIPELINE_GROUP",
        "rank 2 waits for rank 3, in all_gather along TENSOR_GROUP",
    ]


def test_a_second_thread_on_a_group_is_named():
    dumps = [of_rank(rank, IN_THE_WORLD) for rank in range(3)]
    finding = diagnosed(*dumps, of_rank(3, (WORLD, 8, "broadcast", *THREAD))).findings[0]
    assert (finding.id, finding.suspect_ids, finding.location.line) == ("collective-mismatch", ["3"], 8)
    assert "the thread of save()" in finding.summary and "of its own" in finding.fixes[0].title


def test_dumps_of_an_earlier_run_are_left_out():
    collection = Collection()
    for rank, data in enumerate(CASES["one has issued nothing"][0]):
        collection.add_recorder_dump(f"trace_{rank}", data)
    collection.add_text("job.log", watchdogs([0, 1, 3]))
    found = diagnose(collection.snapshot())
    assert found.findings[0].suspect_ids == ["2"] and "older than the timeout" in " ".join(
        terminal.render(found).split()
    )
