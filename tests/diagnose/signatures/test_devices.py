"""Constructed GPU ranks, for what the test bed does not imitate."""

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence.mesh import Membership, ProcessGroup
from hangdoc.evidence.outside import Call, Communicator, Outside
from hangdoc.evidence.snapshot import GpuLoad, MissingRanks, Usage
from tests.support.constructed import SYNCHRONIZE, c10d, job, library, own
from tests.support.scripted import Script, at

RESTS = [SYNCHRONIZE, own("main", 9)]


def with_groups(snapshot, *groups, load=GpuLoad(100, 0, 100)):  # noqa: B008
    for rank, group in zip(snapshot.ranks, groups, strict=True):
        rank.process_groups = [group]
        for sample in rank.samples:
            sample.calls, sample.gpu = {group.key: (group.issued, group.completed)}, load
    return snapshot


def world(issued, completed, size=2, operation="ALLREDUCE", **more):
    names = {"operation": operation, "completed_operation": operation}
    return ProcessGroup("0", Membership.of_the_job(size), "nccl", 600.0, issued, completed, **names, **more)


def outcome(snapshot):
    found = diagnose(snapshot)
    assert found.notes == []
    return found.verdict, *[(each.id, each.confidence, each.suspect_ids) for each in found.findings]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ((world(9, 8, started=9), world(9, 8, started=8)), ("waiting", ("stuck-kernel", "high", ["1"]))),
        ((world(9, 8), world(8, 8)), ("waiting", ("stuck-kernel", "medium", ["1"]))),
        ((world(10, 9), world(10, 8)), ("inconclusive", ("stuck-kernel", "medium", ["1"]))),
        ((world(9, 8), world(9, 8)), ("inconclusive", ("transport-stall", "low", []))),
        ((world(9, 8, started=9), world(9, 8, started=9)), ("inconclusive", ("transport-stall", "low", []))),
    ],
    ids=["not started", "not issued", "overtaken", "untimed", "all started"],
)
def test_whose_device_is_behind(groups, expected):
    assert outcome(with_groups(job(RESTS, RESTS, cuda=True), *groups)) == expected


def test_status_alone_proves_a_mismatch_of_the_last_calls():
    groups = (world(9, 8, 3, elements=(size, size)) for size in (64, 1, 64))
    snapshot = with_groups(job(*[RESTS] * 3, cuda=True), *groups)
    assert outcome(snapshot) == ("hung", ("collective-mismatch", "medium", ["1"]))
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE" in diagnose(snapshot).next_steps[-1]


def test_a_device_that_drains_its_queue_makes_progress():
    snapshot = with_groups(job(RESTS, RESTS, cuda=True), world(90, 8), world(90, 8))
    for rank in snapshot.ranks:
        for number, sample in enumerate(rank.samples):
            sample.calls = {"nccl:0": (90, 6 + number)}
    assert outcome(snapshot) == ("progressing",)


@pytest.mark.parametrize(
    ("frame", "waits"),
    [
        (library("transformers/tokenization_utils_base.py", "to"), True),
        (library("torch/serialization.py", "default_restore_location"), True),
        (library("triton/backends/nvidia/driver.py", "__call__"), True),
        (library("transformers/tokenization_utils_fast.py", "_batch_encode_plus"), False),
        (library("torch/_inductor/scheduler.py", "fuse_nodes"), False),
    ],
    ids=lambda each: getattr(each, "function", ""),
)
def test_host_work_that_copies_or_launches_may_be_a_wait(frame, waits):
    snapshot = job(RESTS, [frame, own("main", 5)], cuda=True, gpu=GpuLoad(100, 0, 100))
    assert diagnose(snapshot).ranks[1].state == ("device" if waits else "running")


@pytest.mark.parametrize(("completed", "state"), [(8, "blocked"), (9, "running")])
def test_proxy_thread_spins_only_while_a_call_is_open(completed, state):
    locked = [library("threading.py", "wait"), own("main", 5)]
    snapshot = with_groups(job(RESTS, locked, cuda=True), world(9, 8), world(9, completed), load=None)
    for sample in snapshot.ranks[1].samples:
        sample.state, sample.threads[0].usage = "S", Usage(1, 0.0)
    assert diagnose(snapshot).ranks[1].state == state


@pytest.mark.parametrize(("peers", "verdict"), [((1, 2, 0), "hung"), ((1, 2, 1), "inconclusive")])
def test_first_transfers_connect_inside_the_call(peers, verdict):
    script = Script("""
        def main():
            dist.irecv(token, peer)  # receives
    """)
    snapshot = script.snapshot(*(at("receives", [c10d("irecv")], {"src": peer}) for peer in peers), gpu=True)
    assert outcome(with_groups(snapshot, *[world(4, 4, 3)] * 3, load=GpuLoad(0, 0)))[0] == verdict


def ring_of_receives(script, frames, *resting):
    calls = (Call(5, "recv", 9.0, 4, frames, peer=(rank - 1) % 3, order=9) for rank in range(3))
    groups = (world(5, 4, 3, "RECV", pending=[call], collectives=2) for call in calls)
    return outcome(with_groups(script.snapshot(*[at("rests", resting)] * 3, gpu=True), *groups))[0]


@pytest.mark.parametrize(
    ("starts", "then", "verdict"),
    [
        ("dist.irecv(token, left).wait()", "pass", "hung"),
        ("request = dist.irecv(token, left)", "request.wait()", "hung"),
        ("pending.append(dist.irecv(token, left))", "for each in pending: each.wait()", "hung"),
        ("self.both = dist.batch_isend_irecv(pair)", "[each.wait() for each in self.both]", "hung"),
        ("request = dist.irecv(token, left)", "pass", "inconclusive"),
        ("request = dist.irecv(token, left)", "earlier.wait()", "inconclusive"),
        ("request = dist.irecv(token, left)", "if is_last: request.wait()", "inconclusive"),
    ],
)
def test_a_request_holds_a_rank_up_only_once_it_is_waited_for(starts, then, verdict):
    script = Script(f"""
        def main():
            {starts}
            {then}
            scores = rescore(texts)  # rests
            request.wait()
    """)
    assert ring_of_receives(script, [c10d("irecv"), own("main", 2)]) == verdict


@pytest.mark.parametrize(("line", "verdict"), [("print(loss.item())", "hung"), ("rescore(texts)", "inconclusive")])
def test_a_frameworks_receive_needs_a_line_that_waits(line, verdict):
    script = Script(f"""
        def main():
            schedule.step(batch)
            {line}  # rests
    """)
    frames = [c10d("irecv"), library("torch/distributed/pipelining/schedules.py", "step"), own("main", 2)]
    assert ring_of_receives(script, frames) == verdict


def test_a_call_captured_in_a_graph_is_not_open():
    calls = (Call(9, name, 90.0, 4, order=9) for name in ("all_reduce", "broadcast"))
    groups = (world(8, 8, pending=[call], collectives=9) for call in calls)
    assert outcome(with_groups(job(RESTS, RESTS, cuda=True), *groups))[0] == "inconclusive"


@pytest.mark.parametrize(("step", "blamed"), [(100, True), (103, False)])
def test_no_rank_is_blamed_for_a_branch_that_it_did_not_take(step, blamed):
    script = Script("""
        def main():
            for step in range(900):
                loss.backward()
                if dist.get_rank() == 0 and step % 100 == 0:
                    dist.all_reduce(score)
                print(loss.item())  # rests
    """)
    found = diagnose(script.snapshot(*[at("rests", [SYNCHRONIZE], step=step)] * 3, gpu=True)).findings[0]
    assert (found.id == "rank-conditional-collective") == blamed and "can have called" * blamed in found.summary


def test_ras_names_a_rank_on_another_host():
    snapshot = job(RESTS, RESTS, cuda=True)
    snapshot.world_size, snapshot.missing = 4, [MissingRanks([2, 3], "out-of-sight")]
    launches = {str(rank): {"all_reduce": 8 + (rank != 3)} for rank in range(4)}
    snapshot.outside = Outside(ras=[[Communicator("a", launches)]] * 2)
    assert outcome(snapshot) == ("waiting", ("unknown", "medium", ["3"]))
