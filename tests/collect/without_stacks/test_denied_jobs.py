"""Jobs that the kernel does not let hangdoc read. RAS and the Flight Recorder's pipe are imitations."""

import json
import os
import select
import subprocess
import sys
import threading

import pytest

from hangdoc.collect.discovery import restart_line
from hangdoc.collect.discovery.target import find_job
from hangdoc.collect.stacks import pyspy
from hangdoc.supervise.dump import look, start_capture
from tests.support import machine, mock_channels
from tests.support.gpu import pretend_gpu
from tests.support.jobs import ROOT, free_port, hangdoc, started, wait_until
from tests.support.seccomp import refusing
from tests.support.standin import ENDLESS, at_step_3, at_the_start, prepare, rank_processes, standin, under_run

pytestmark = [pytest.mark.live, pytest.mark.light]

BLIND = refusing("EACCES")
NOT_DUMPABLE = at_the_start("import ctypes; ctypes.CDLL(None).prctl(4, 0)")
SECRET = "hunter2-swordfish"
TIMEOUT = (
    "[rank{rank}]:[E101 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=12, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600010 milliseconds "
)


def with_mocks(code):
    return at_the_start(
        f"import sys; sys.path.append({str(ROOT)!r})\nfrom tests.support import mock_channels as m\n{code}"
    )


def report(job, *options, prefix=BLIND):
    done = hangdoc("dump", job.pid, "--json", *options, prefix=prefix)
    assert done.returncode in (0, 3), done.stderr
    assert SECRET not in done.stdout
    found = json.loads(done.stdout)
    assert (done.returncode == 3) == (found["verdict"] == "hung")
    return found


def refusal(job, prefix=BLIND):
    done = hangdoc("dump", job.pid, prefix=prefix)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("hangdoc: Cannot read") == 1 and SECRET not in done.stderr
    return done.stderr


def gist(found):
    first = found["findings"][0]
    return found["verdict"], first["id"], first["confidence"], first["suspect_ranks"]


def test_filter_that_refuses_ptrace_costs_nothing(tmp_path):
    with standin(tmp_path) as job:
        attach = [*refusing("EPERM"), pyspy.executable(), "dump", "--pid", str(rank_processes(job)[0].pid)]
        assert subprocess.run(attach, capture_output=True).returncode != 0
        found = report(job, prefix=refusing("EPERM"))
    assert gist(found) == ("hung", "zero3-divergent-module", "high", [2])
    assert found["findings"][0]["modules"] == ["vision_tower"]
    assert {rank["source"] for rank in found["ranks"]} == {"py-spy"}


def test_undecided_job_gets_what_was_seen_and_the_line_to_restart_with(tmp_path):
    with standin(tmp_path, *at_step_3("while True: pass"), arguments=["--token", SECRET]) as job:
        message = refusal(job)
    assert "a seccomp filter" in message
    assert "Ranks 0,2-3 are asleep; rank 1 is spinning or computing." in message
    assert f"The log {job.log_file.name} has been silent for" in message
    assert f"hangdoc run -- torchrun ... {tmp_path}/train.py ...\n" in message


def test_job_under_run_is_known_to_be(tmp_path):
    with under_run(tmp_path, *ENDLESS) as job:
        assert restart_line.origin(rank_processes(job)[0].pid).under_hangdoc


@machine.needs_root
def test_stopped_rank_needs_no_stack(tmp_path):
    with standin(tmp_path, NOT_DUMPABLE) as job:
        (rank := rank_processes(job)[1]).suspend()
        found = report(job, prefix=machine.WITHOUT_PTRACE)
        assert rank.status() == "stopped"
    assert gist(found) == ("inconclusive", "rank-stopped", "high", [1])
    assert {rank["source"] for rank in found["ranks"]} == {"proc"}
    assert "hangdoc run -- torchrun" in found["next_steps"][0]


def test_dead_rank_needs_no_stack(tmp_path):
    with standin(tmp_path, *at_step_3("os._exit(0)")) as job:
        wait_until(lambda: len(job.processes()) == 4)
        found = report(job)
    assert gist(found) == ("inconclusive", "rank-died", "medium", [1])
    assert "Ranks 0,2-3 are asleep; rank 1 is gone." in found["notes"]


def test_log_that_ends_in_a_timeout_is_found_behind_tee(tmp_path):
    line = f"os.write(1, ({TIMEOUT!r}.format(rank=rank) + '{SECRET}\\n').encode())"
    gives_up = at_step_3(f"import time; time.sleep(0.5)\nif rank != 1: {line}\nos.read(os.pipe()[0], 1)", "True")
    through_tee = ["bash", "-c", 'exec "$@" > >(tee copy.log) 2>&1', "bash"]
    with standin(tmp_path, *gives_up, prefix=through_tee) as job:
        job.wait_for("Watchdog", 3)
        found = report(job, "--save", saved := tmp_path / "hang.json")
    assert gist(found) == ("hung", "unknown", "low", [1])
    assert "Ranks 0,2-3 gave up on all_reduce (call 12) after 600 s" in found["findings"][0]["summary"]
    assert SECRET not in saved.read_text()
    assert json.loads(hangdoc("analyze", saved, "--json").stdout) == found


def test_output_pipe_keeps_its_data(tmp_path):
    os.mkfifo(tmp_path / "out")
    reader = os.open(tmp_path / "out", os.O_RDONLY | os.O_NONBLOCK)
    try:
        with standin(tmp_path, at_the_start("os.dup2(os.open('out', os.O_WRONLY), 2); os.write(2, b'x')")) as job:
            refusal(job)
            assert os.read(reader, 100) == b"xxxx"
    finally:
        os.close(reader)


def ras_job(folder, arguments, port=None):
    address = {"NCCL_RAS_ADDR": f"localhost:{port or free_port()}"}
    return standin(folder, with_mocks(f"server = m.serve_ras({arguments})"), env=address)


@pytest.mark.parametrize("knows_json", [True, False], ids=["json", "text"])
def test_launch_counts_that_stay_apart_name_the_rank(knows_json, tmp_path):
    with ras_job(tmp_path, f"lambda rank, query: {{'AllGather': 12 - (rank == 2)}}, {knows_json}") as job:
        found = report(job)
    assert gist(found) == ("waiting", "unknown", "medium", [2])
    assert found["findings"][0]["summary"].startswith("Rank 2 has not reached all_gather number 12")


def test_launch_counts_that_differ_and_grow_are_progress(tmp_path):
    with ras_job(tmp_path, "lambda rank, query: {'AllGather': 12 + 5 * query - (rank == 2)}") as job:
        found = report(job)
    assert (found["verdict"], found["findings"]) == ("progressing", [])


def test_ras_that_does_not_answer_is_told_of(tmp_path):
    with ras_job(tmp_path, "None, answers=False") as job:
        assert "did not answer in time" in refusal(job)


@pytest.mark.parametrize("answers", [True, False])
def test_ras_is_asked_beside_the_stacks_of_a_job_on_gpus_and_holds_no_dump_up(answers, tmp_path):
    server = with_mocks(f"server = m.serve_ras(lambda rank, query: {{'AllGather': 12 - (rank == 2)}}, True, {answers})")
    address = {"NCCL_RAS_ADDR": f"localhost:{free_port()}"}
    with (
        pretend_gpu(tmp_path) as gpu,
        standin(tmp_path, server, *at_step_3(gpu.WAIT, "True"), env=address, ready="on the GPU") as job,
    ):
        capture = start_capture(find_job(job.pid, False))
        capture.sample()
        assert capture.snapshot().outside is None and not (tmp_path / "query0").exists()  # as in a routine poll
        seen = look(capture).outside
        waits_still = any(thread.name.endswith("(_answer)") for thread in threading.enumerate())
    if answers:
        counts = [{id: own["all_gather"] for id, own in each.launches.items()} for (each,) in seen.ras]
        assert counts and counts == [{"0": 12, "1": 12, "2": 11, "3": 12}] * len(counts)
    else:
        assert (seen.ras, seen.ras_gap, waits_still) == ([], "silent", True)


@pytest.mark.parametrize("job_listens_too", [False, True])
def test_port_that_another_process_listens_on_is_left_alone(job_listens_too, tmp_path):
    with mock_channels.listen(0) as other:
        port = other.getsockname()[1]
        plain = standin(tmp_path, env={"NCCL_RAS_ADDR": f"localhost:{port}"})
        with ras_job(tmp_path, "lambda rank, query: {}", port) if job_listens_too else plain as job:
            assert ("share its port" if job_listens_too else "no rank listens") in refusal(job)
        assert not select.select([other], [], [], 0)[0] and not (tmp_path / "query0").exists()


def recorder_variables(folder):
    return {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": str(folder / "ask"), "TORCH_FR_DUMP_TEMP_FILE": "trace"}


def test_flight_recorder_shows_calls_that_do_not_match(tmp_path):
    code = "call = m.entry(7, 'broadcast' if rank == 2 else 'all_reduce', 30, frames=m.here())\n"
    code += "m.serve_recorder(lambda: m.dump(call))"
    with standin(tmp_path, with_mocks(code), env=recorder_variables(tmp_path)) as job:
        found = report(job)
    assert gist(found) == ("hung", "collective-mismatch", "medium", [2])
    place = found["findings"][0]["location"]
    assert "m.here()" in (tmp_path / "train.py").read_text().splitlines()[place["line"] - 1]


def test_dump_from_before_the_request_is_not_believed(tmp_path):
    for rank, name in enumerate(["broadcast", "all_reduce"] * 2):
        (tmp_path / f"trace{rank}").write_bytes(mock_channels.dump(mock_channels.entry(7, name, 30)))
    holds = at_the_start("os.mkfifo(f'ask{rank}.pipe'); os.open(f'ask{rank}.pipe', os.O_RDONLY | os.O_NONBLOCK)")
    with standin(tmp_path, holds, env=recorder_variables(tmp_path)) as job:
        assert "The Flight Recorder of ranks 0-3 wrote no dump in time." in refusal(job)


def test_nothing_is_written_but_to_a_fifo_that_the_rank_reads(tmp_path):
    os.mkfifo(tmp_path / "ask0.pipe")
    (tmp_path / "ask1.pipe").touch()
    reader = os.open(tmp_path / "ask0.pipe", os.O_RDONLY | os.O_NONBLOCK)
    try:
        with standin(tmp_path, at_the_start("held = open('ask1.pipe')"), env=recorder_variables(tmp_path)) as job:
            assert "named for ranks 0-3 is not open there" in refusal(job)
        assert os.read(reader, 1) == (tmp_path / "ask1.pipe").read_bytes() == b""
    finally:
        os.close(reader)


REAL_JOB = f"""
import sys
import torch, torch.distributed as dist
sys.path.append({str(ROOT)!r})
from tests.support import mock_channels

dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=mock_channels.RANK, world_size=2)
mock_channels.serve_recorder(torch._C._distributed_c10d._dump_fr_trace)
dist.all_reduce(torch.ones(4))
print("ready")
if dist.get_rank() == 0:
    dist.barrier()
dist.broadcast(torch.ones(4), 0)
"""


@pytest.mark.patient
def test_dump_of_real_torch_names_both_lines(tmp_path):
    """gloo has no pipe, so that is an imitation here too. The hang and the dump are PyTorch's own."""
    prepare(tmp_path)
    (tmp_path / "train.py").write_text(REAL_JOB)
    command = [sys.executable, "torchrun", 2, "train.py", tmp_path / "store"]
    with started(command, tmp_path, recorder_variables(tmp_path)) as job:
        job.wait_for("ready", 2)
        found = report(job)
    assert gist(found) == ("hung", "collective-mismatch", "medium", [0, 1])
    first, lines = found["findings"][0], REAL_JOB.splitlines()
    assert first["summary"] == "Rank 0 is in barrier, while rank 1 is in broadcast."
    places = [lines[place["line"] - 1].strip() for place in (link["location"] for link in first["chain"])]
    assert places == ["dist.barrier()", "dist.broadcast(torch.ones(4), 0)"]
