"""The signatures of a rank's life, on constructed snapshots. The GPU shapes among them have not come from a GPU."""

import pytest

from hangdoc.evidence.lifecycle import Connection, Error, ExitedRank, Life, Meeting, Process
from hangdoc.evidence.snapshot import Frame, GpuLoad, MissingRanks, SourceFile, Thread, stack_key
from tests.support.constructed import FETCH, SCRIPT, SYNCHRONIZE, c10d, job, library, own, report_of, tensor

OURS = {
    "rank-died",
    "rank-stopped",
    "debugger-prompt",
    "busy-rank",
    "teardown-hang",
    "rendezvous-incomplete",
    "transport-stall",
}
SOURCE = """def main():
    try:
        step()
    except KeyError:
        dist.barrier()
        raise
    except OSError:
        step()
    finally:
        dist.barrier()
    if loss > 3:
        tokenize(corpus)"""


def standard(file, function):
    return Frame(function, f"/usr/lib/python3.11/{file}", 1, file)


REDUCE, ON_THE_GPU = [c10d("all_reduce"), own("main", 3)], [SYNCHRONIZE, FETCH, own("main", 3)]
JOIN, DESTROY = [c10d("init_process_group"), own("main", 1)], [c10d("destroy_process_group"), own("main", 12)]
SHUTDOWN, PDB = [standard("threading.py", "_shutdown")], [standard("pdb.py", "interaction"), own("main", 3)]
RAISED = Error("KeyError", "", [Frame("main", SCRIPT, 3, "train.py")], "handled")
C10D = c10d("all_reduce")
LOST = Error("RuntimeError", "Connection closed by peer", [Frame(C10D.function, C10D.file, 1, C10D.short_file)])


def ours(snapshot):
    snapshot.sources = {SCRIPT: SourceFile({1: SOURCE})}
    report = report_of(snapshot)
    assert report["notes"] == []
    return [
        (each["id"], each["suspect_ranks"], each["confidence"]) for each in report["findings"] if each["id"] in OURS
    ]


def with_lives(snapshot, *lives):
    for rank, life in zip(snapshot.ranks, lives, strict=False):
        rank.life = life
    return snapshot


def without(snapshot, *departures, reason="dead"):
    snapshot.world_size += len(departures)
    snapshot.missing = [MissingRanks([each.rank for each in departures], reason)]
    snapshot.departures = list(departures) if reason == "dead" else []
    return snapshot


def first_fix(snapshot):
    return str(report_of(snapshot)["findings"][0]["fixes"][0])


def test_gpu_ranks_that_spin_for_a_rank_that_memory_killed():
    snapshot = without(job(ON_THE_GPU, ON_THE_GPU, cuda=True), ExitedRank(2, 9, signal="SIGKILL", oom_kills=1))
    assert ours(snapshot) == [("rank-died", [2], "high")]
    assert "more host memory" in first_fix(snapshot)


def test_rank_that_lost_its_peer_is_not_blamed_with_it():
    snapshot = without(job(REDUCE), ExitedRank(1, error=LOST), ExitedRank(2, signal="SIGSEGV"))
    assert ours(snapshot) == [("rank-died", [2], "high")]


def test_ranks_that_left_a_working_one_behind_did_not_die():
    assert ours(without(job([own("main", 12)], spinning=[0]), ExitedRank(1))) == []


@pytest.mark.parametrize(("line", "blamed"), [(10, True), (5, True), (8, False)], ids=["finally", "raises", "retries"])
def test_gpu_rank_that_handles_an_error(line, blamed):
    stuck = [c10d("barrier" if blamed else "all_reduce"), own("main", line)]
    snapshot = with_lives(job(stuck, ON_THE_GPU, cuda=True), Life(error=RAISED))
    assert ours(snapshot) == [("rank-died", [0], "high")] * blamed


def test_error_that_a_library_handles_for_itself_is_no_death():
    inside = library("torch/distributed/utils.py", "probe")
    error = Error("KeyError", "", [Frame(inside.function, inside.file, 1, inside.short_file)], "handled")
    assert ours(with_lives(job([c10d("barrier"), inside, own("main", 3)], REDUCE), Life(error=error))) == []


def test_stopped_and_prompting_ranks_beside_gpu_ranks_that_spin():
    assert ours(job(PDB, ON_THE_GPU, cuda=True)) == [("debugger-prompt", [0], "high")]
    snapshot = job(ON_THE_GPU, ON_THE_GPU, cuda=True)
    for number, expected in enumerate(([("rank-stopped", [0], "high")], [])):
        for sample in snapshot.ranks[number].samples:
            sample.state = "T"
        assert ours(snapshot) == expected


def test_program_that_runs_freely_under_a_debugger_is_at_no_prompt():
    beneath = [own("main", 12), standard("bdb.py", "run"), standard("pdb.py", "main")]
    assert ours(job(beneath, REDUCE, spinning=[0])) == [("busy-rank", [0], "high")]


def test_rank_that_is_blocked_without_work_is_not_busy():
    assert ours(job([own("main", 12)], REDUCE)) == []


@pytest.mark.parametrize(
    ("file", "function", "kernel_wait", "waits"),
    [
        ("torch/autograd/graph.py", "_engine_run_backward", "futex_wait", True),
        ("torch/nn/parallel/distributed.py", "_pre_forward", "futex_wait", True),
        ("torch/distributed/fsdp/_runtime_utils.py", "_unshard", "futex_wait", True),
        ("torch/nn/parallel/distributed.py", "_pre_forward", "pipe_write", False),
    ],
)
def test_ranks_that_wait_in_a_native_collective(file, function, kernel_wait, waits):
    snapshot = job([own("main", 12)], [library(file, function), own("main", 3)], spinning=[0], kernel_wait=kernel_wait)
    assert ours(snapshot) == [("busy-rank", [0], "high")] * waits
    assert report_of(snapshot)["verdict"] == ("waiting" if waits else "inconclusive")


def test_cpu_time_on_a_gpu_rank_is_work_only_as_far_as_that_can_be_told():
    snapshot = job([own("main", 12)], ON_THE_GPU, cuda=True)
    assert ours(snapshot) == [("busy-rank", [0], "low")]
    for sample in snapshot.ranks[0].samples:
        sample.gpu = GpuLoad(0, 0)
    assert ours(snapshot) == [("busy-rank", [0], "high")]
    snapshot = job([own("main", 11)], ON_THE_GPU, cuda=True)
    snapshot.ranks[0].samples[-1].threads[0].locals = {0: {"loss": tensor()}}
    assert ours(snapshot) == []


@pytest.mark.parametrize("cuda", [False, True])
@pytest.mark.parametrize("left", [DESTROY, SHUTDOWN], ids=["destroy", "shutdown"])
def test_rank_that_left_while_others_train_is_none_of_these(left, cuda):
    assert ours(job(left, ON_THE_GPU if cuda else REDUCE, cuda=cuda)) == []


@pytest.mark.parametrize("cuda", [False, True])
def test_ranks_that_stay_in_destroy_process_group(cuda):
    assert ours(without(job(DESTROY, DESTROY, cuda=cuda), ExitedRank(2))) == [("teardown-hang", [0, 1], "high")]


@pytest.mark.parametrize(("stack", "blamed"), [([own("beat", 12)], True), (REDUCE, False)], ids=["idles", "trains"])
def test_thread_beside_a_main_thread_in_shutdown(stack, blamed):
    snapshot = job(SHUTDOWN)
    snapshot.stacks[stack_key(stack)] = stack
    for sample in snapshot.ranks[0].samples:
        sample.threads.append(Thread(stack_key(stack), "Thread-1"))
    assert ours(snapshot) == [("teardown-hang", [0], "high")] * blamed


def meeting(**fields):
    return Life(meeting=Meeting(**{"address": "head", "port": 29500, "world_size": 3, "connection": "made", **fields}))


def test_rank_that_never_came_did_not_die_unless_its_error_is_known():
    joining = with_lives(job(JOIN, JOIN), meeting(), meeting())
    assert ours(without(joining, ExitedRank(2))) == [("rendezvous-incomplete", [2], "high")]
    joining.departures = [ExitedRank(2, error=RAISED)]
    assert ours(joining) == [("rank-died", [2], "high")]


def test_ranks_of_other_hosts_may_have_come():
    snapshot = without(with_lives(job(JOIN), meeting()), ExitedRank(1), ExitedRank(2), reason="out-of-sight")
    assert ours(snapshot) == [("rendezvous-incomplete", [1, 2], "medium")]


@pytest.mark.parametrize("odd", [{"world_size": 4}, {"connection": "unanswered"}, {"port": 1, "connection": "none"}])
def test_rank_with_its_own_idea_of_the_rendezvous(odd):
    snapshot = with_lives(job(JOIN, JOIN, JOIN), meeting(), meeting(), meeting(**odd))
    assert ours(snapshot) == [("rendezvous-incomplete", [2], "high")]


def test_port_that_another_program_holds():
    taken = meeting(listening=True, listener=Process(7, "nginx"), is_local=True)
    (finding,) = report_of(with_lives(job(JOIN, JOIN), taken, taken))["findings"]
    assert "process 7 (nginx), which is not of this job" in finding["summary"]


def test_new_group_is_no_rendezvous():
    assert ours(job([c10d("_new_process_group_helper"), c10d("new_group"), own("main", 1)], REDUCE)) == []


def test_gpu_ranks_in_one_collective_get_the_tests_that_they_have_not_had():
    snapshot = job(ON_THE_GPU, ON_THE_GPU, cuda=True)
    assert ours(snapshot) == [("transport-stall", [], "low")]
    assert "NCCL_P2P_DISABLE=1" in first_fix(snapshot) and "doctor --probe" in first_fix(snapshot)
    with_lives(snapshot, *[Life(nccl_settings=["NCCL_P2P_DISABLE"])] * 2)
    assert "NCCL_SOCKET_IFNAME" in first_fix(snapshot) and "doctor --probe" in str(report_of(snapshot))


def test_cpu_ranks_whose_data_has_all_arrived_are_not_cut_off():
    to_a_logger = Life(unanswered=[Connection("10.0.0.1", "10.0.0.9", None, 10, 5)])
    assert ours(with_lives(job(REDUCE, REDUCE), Life(unanswered=[]), Life(unanswered=[]))) == []
    assert ours(with_lives(job(REDUCE, REDUCE), to_a_logger, Life(unanswered=[]))) == []


def test_cut_that_leaves_ranks_in_different_collectives_and_cannot_choose_a_side():
    sender = Life(unanswered=[Connection("10.0.0.1", "10.0.0.2", 101, 96, 4)], addresses=["10.0.0.1"])
    snapshot = job(REDUCE, [c10d("barrier"), own("main", 10)])
    assert ours(with_lives(snapshot, sender, Life(addresses=["10.0.0.2"]))) == [("transport-stall", [0, 1], "high")]
