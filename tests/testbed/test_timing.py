"""The test bed has NCCL's timing, computes what gloo computes, and reads like the real thing."""

import json
import pickle
import re
from dataclasses import replace

import pytest

from hangdoc.evidence import fileformat
from tests import testbed
from tests.gpu import tools
from tests.support.jobs import dump_at_rest, wait_until
from tests.support.scenarios import BY_NAME, copy_jobs, running
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.patient]


def results_of_every_call(folder, *options, on_the_bed):
    copy_jobs(folder)
    with forked(["every_call.py", *options], 3, folder, "torch", on_the_bed and testbed.environment(folder)) as job:
        job.finish(90)
    return [json.loads((folder / f"results-{rank}.json").read_text()) for rank in range(3)]


def test_ranks_run_ahead_of_a_late_one_and_still_compute_what_gloo_does(tmp_path):
    """The late rank waits until the others are through, so a call that did not return at once would hang the job."""
    on_gloo = results_of_every_call(tmp_path / "gloo", on_the_bed=False)
    ahead = results_of_every_call(tmp_path / "nccl", "--late", 1, on_the_bed=True)
    for ours, theirs in zip(ahead, on_gloo, strict=True):
        for part, values in theirs.items():
            assert ours[part] == pytest.approx(values, rel=1e-4, abs=1e-5), part

    entries = pickle.loads((tmp_path / "nccl" / "trace-0").read_bytes())["entries"]
    end = max(at for at, entry in enumerate(entries, 1) if entry["profiling_name"] == "nccl:coalesced")
    assert [(entry["profiling_name"], entry["p2p_seq_id"], entry["state"]) for entry in entries[end - 5 : end]] == [
        ("nccl:send 0->1", 10, "completed"),
        ("nccl:recv 0<-2", 11, "completed"),
        ("nccl:send 0->2", 12, "scheduled"),  # the parts of a batch never end
        ("nccl:recv 0<-1", 12, "scheduled"),
        ("nccl:coalesced", 12, "completed"),
    ]


def snapshot_of(job, folder):
    saved = folder / "saved.json"
    dump_at_rest(job.pid, "--all-ranks", "--no-agent", "--save", saved, prefix=testbed.prefix(folder))
    return fileformat.decode(saved.read_bytes())


def test_gathers_that_differ_hang_and_the_ranks_spin_in_a_later_read(tmp_path):
    copy_jobs(tmp_path)
    scenario = replace(BY_NAME["ahead-shorter"], env=tools.recorder_settings(tmp_path))
    with running(scenario, tmp_path, timing="nccl") as job:
        job.wait_for("step 3\n", 3)
        snapshot = snapshot_of(job, tmp_path)
        records = [pickle.loads(tools.flight_record(tmp_path, rank)) for rank in (0, 1)]

    for rank in snapshot.ranks:
        sample, (group,) = rank.samples[-1], rank.process_groups
        (rests,) = (snapshot.stacks[thread.stack][0] for thread in sample.threads if thread.main)
        assert "loss.item()" in (tmp_path / rests.file).read_text().splitlines()[rests.line - 1]
        assert (sample.state, sample.gpu.kernel_percent, sample.gpu.memory_percent) == ("R", 100, 0)
        assert (group.backend, group.timeout_seconds, group.operation) == ("nccl", 600, "ALLREDUCE")
        assert group.issued - group.completed == 2
    for record, size in zip(records, (400_000, 100), strict=True):
        gather, bucket = (entry for entry in record["entries"] if not entry["retired"])
        assert (gather["profiling_name"], gather["input_sizes"]) == ("nccl:all_gather", [[size]])
        assert scenario.line in [frame["line"] for frame in gather["frames"] if frame["name"] == "main"]
        assert (bucket["profiling_name"], bucket["frames"]) == ("nccl:all_reduce", [])
        assert not [frame for entry in record["entries"] for frame in entry["frames"] if "pretend" in frame["filename"]]


def test_nvml_names_a_neighbour_while_it_lives(tmp_path):
    copy_jobs(tmp_path)
    with forked(["neighbour.py"], 1, tmp_path, "torch", testbed.environment(tmp_path)) as neighbour:
        neighbour.wait_for("computing")
        ((pid, kernel, memory),) = wait_until(lambda: tools.shares_of_a_card(0, tmp_path))
        assert pid in [each.pid for each in neighbour.processes()] and kernel == 100 and memory > 0
        assert tools.shares_of_a_card(1, tmp_path) == []
    wait_until(lambda: not tools.shares_of_a_card(0, tmp_path), what="the card to be idle")


def test_the_watchdog_ends_a_rank_that_waits(tmp_path):
    copy_jobs(tmp_path)
    env = {**testbed.environment(tmp_path), "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0"}
    with forked(["run_ahead.py", "--way", "absent", "--timeout", 3], 2, tmp_path, "torch", env) as job:
        job.finish(60, status=1)
    assert "process 0 terminated with signal SIGABRT" in job.log
    assert re.search(r"Watchdog caught .* WorkNCCL\(SeqNum=\d+, OpType=ALLREDUCE, NumelIn=272, .*=3000\)", job.log)


_BEHIND_KERNELS = """
import os, harness, torch, torch.distributed as dist
harness.join()
one = torch.ones(1)
waits = [
    one.item, one.tolist, one.cpu, one.nonzero, lambda: bool(one), lambda: float(one), lambda: repr(one),
    lambda: one.to("cpu"), lambda: torch.save(one, os.devnull), lambda: [one + 1 for _ in range(1100)],
    dist.barrier, lambda: dist.all_gather_object([None], 1), torch.cuda.synchronize,
    lambda: (dist.all_reduce(one), dist.destroy_process_group()),
]
for wait in waits:
    torch.cuda._sleep(100_000_000)
    (event := torch.cpu.Event()).record()
    wait()
    print("waited" if event.query() else f"number {waits.index(wait)} returned at once")

torch.cuda._sleep(2**62)
weight = torch.ones(1, requires_grad=True)
(weight * one.to("cpu", non_blocking=True).to(torch.half)).backward()
torch.optim.Adam([weight]).step()
print("went on behind an endless kernel")
"""


def test_reads_wait_for_a_kernel_and_training_does_not(tmp_path):
    copy_jobs(tmp_path)
    (tmp_path / "job.py").write_text(_BEHIND_KERNELS)
    with forked(["job.py"], 1, tmp_path, "torch", testbed.environment(tmp_path)) as job:
        job.wait_for("went on", seconds=60)
    assert job.log.count("waited") == 14, job.log
