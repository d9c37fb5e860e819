"""The rules for progress, a proof and the stall time, on constructed snapshots."""

import pytest

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.pipeline.diagnosis import ranks_to_unwind
from hangdoc.evidence.snapshot import Frame, MissingRanks, SourceFile, Thread, stack_key
from tests.support.constructed import FETCH, SCRIPT, SYNCHRONIZE, c10d, job, library, own, report_of

REDUCE, BARRIER, MINE = [c10d("all_reduce"), own("main", 5)], [c10d("barrier"), own("main", 9)], [own("main", 1)]
BACKWARD = [library("torch/autograd/graph.py", "_engine_run_backward"), own("main", 7)]
HOUR = 3600


def verdict(snapshot, stall=None, missing=None):
    snapshot.stall_seconds = stall
    snapshot.missing = [MissingRanks([len(snapshot.ranks)], missing)] if missing else []
    return report_of(snapshot)["verdict"]


def test_collectives_that_do_not_match_are_proof():
    assert verdict(job(REDUCE, BARRIER)) == "hung"


@pytest.mark.parametrize(
    "snapshot",
    [
        job(REDUCE, REDUCE),
        job(REDUCE, [c10d("all_reduce"), own("main", 9)]),
        job([c10d("send")], [c10d("recv")]),
        job(REDUCE, BARRIER, seconds=1),
        job(REDUCE, BARRIER, spinning=[0]),
        job(REDUCE, BARRIER, cuda=True),
        job([SYNCHRONIZE, FETCH], [SYNCHRONIZE, own("main", 3)], cuda=True),
        job(REDUCE, BARRIER, traced=True),
    ],
    ids=["same", "same-elsewhere", "pair", "too-short", "data-moves", "gpu", "device", "tracer"],
)
def test_no_proof(snapshot):
    assert verdict(snapshot) == "inconclusive"


def test_absent_rank_is_proof_only_if_it_is_gone():
    assert verdict(job(REDUCE, REDUCE), missing="dead") == "hung"
    assert verdict(job(REDUCE, BARRIER), missing="out-of-sight") == "waiting"


def test_rank_that_has_not_joined_may_yet():
    snapshot = job([c10d("init_process_group")])
    assert verdict(snapshot, missing="dead") == "inconclusive"
    assert report_of(snapshot)["missing"] == [{"ranks": [1], "reason": "never-started"}]


def test_default_stall_time_grows_with_the_longest_pause():
    assert verdict(job(REDUCE, MINE, seconds=599)) == "waiting"
    snapshot = job(REDUCE, MINE, seconds=601)
    assert verdict(snapshot) == "hung"
    snapshot.longest_pause_seconds = 300
    assert (verdict(snapshot), report_of(snapshot)["stall_seconds"]) == ("waiting", 900)


def test_work_is_never_hung():
    assert verdict(job(REDUCE, MINE, seconds=HOUR, spinning=[1]), stall=10) == "waiting"
    for field in ("children_cpu_seconds", "io_bytes"):
        snapshot = job(REDUCE, MINE, seconds=HOUR)
        for sample in snapshot.ranks[1].samples:
            setattr(sample, field, int(sample.time) * 10**6)
        assert verdict(snapshot, stall=10) == "waiting"


def test_only_an_explicit_stall_time_overrules_a_prompt_or_a_partial_view():
    prompt = [Frame("interaction", "/usr/lib/python3.11/pdb.py", 1, "pdb.py"), *MINE]
    for stacks, missing in (((REDUCE, prompt), None), ((REDUCE, REDUCE), "out-of-sight")):
        assert verdict(job(*stacks, seconds=HOUR), missing=missing) == "waiting"
        assert verdict(job(*stacks, seconds=HOUR), stall=60, missing=missing) == "hung"


def test_suspended_job_and_full_output_pipe_are_never_hung():
    suspended = job(REDUCE, BARRIER, seconds=HOUR)
    for rank in suspended.ranks:
        rank.samples[-1].state = "T"
    assert verdict(suspended, stall=10) == "inconclusive"
    assert verdict(job(REDUCE, MINE, seconds=HOUR, kernel_wait="anon_pipe_write"), stall=10) == "waiting"


def test_same_line_with_other_locals_is_progress():
    snapshot = job(REDUCE, BARRIER)
    for rank in snapshot.ranks:
        for sample in rank.samples:
            sample.threads[0].frame_digests = [hash(sample.time)] * len(snapshot.stacks[sample.threads[0].stack])
    assert verdict(snapshot) == "progressing"


@pytest.mark.parametrize(("line", "state"), [("print(loss.item())", "device"), ("tokenize(corpus)", "running")])
def test_spinning_in_the_users_line_on_a_gpu(line, state):
    snapshot = job(MINE, cuda=True)
    snapshot.sources = {SCRIPT: SourceFile(lines={1: line})}
    assert report_of(snapshot)["ranks"][0]["state"] == state


def test_backward_on_a_thread_of_its_own_is_joined_to_the_main_stack():
    snapshot = job(BACKWARD, cuda=True)
    hooks, logger = [SYNCHRONIZE, FETCH], [own("beat", 1), Frame("run", "/usr/lib/python3.11/threading.py", 1)]
    snapshot.stacks |= {stack_key(frames): frames for frames in (hooks, logger, [])}
    for sample in snapshot.ranks[0].samples:
        sample.threads[:0] = [
            Thread(stack_key([])),
            Thread(stack_key(logger), frame_digests=[hash(sample.time)] * len(logger)),
            Thread(stack_key(hooks)),
        ]
    report = report_of(snapshot)
    assert [frame["function"] for frame in report["groups"][0]["frames"]] == [
        frame.function for frame in hooks + BACKWARD
    ]
    assert (report["ranks"][0]["doing"], report["still_seconds"]) == ("gathering weights in backward", 2)


def test_native_frames_are_wanted_only_where_they_decide():
    assert ranks_to_unwind(job(BARRIER, BACKWARD, BACKWARD, kernel_wait="futex_wait")) == ["1"]
    assert ranks_to_unwind(job(BARRIER, REDUCE, kernel_wait="futex_wait")) == []
    assert ranks_to_unwind(job(BARRIER, MINE, kernel_wait="hrtimer_nanosleep")) == []
    assert ranks_to_unwind(job(BARRIER, BACKWARD, MINE, kernel_wait="futex_wait", spinning=[2])) == []
    assert ranks_to_unwind(job(BARRIER, BACKWARD, kernel_wait="futex_wait", seconds=1)) == []


@pytest.mark.parametrize(
    ("file", "short", "origin"),
    [
        ("/home/a/examples/deepspeed/train.py", "train.py", "user"),
        ("/src/DeepSpeed/deepspeed/runtime/engine.py", "deepspeed/runtime/engine.py", "framework"),
        ("/env/site-packages/transformers/models/llava/modeling.py", "transformers/models/llava/modeling.py", "user"),
        ("/cache/modules/transformers_modules/org/modeling.py", "modeling.py", "user"),
        ("/env/lib/python3.11/site-packages/tqdm/std.py", "tqdm/std.py", "library"),
        ("/usr/lib64/python3.9/threading.py", "threading.py", "stdlib"),
    ],
)
def test_whose_frame(file, short, origin):
    assert frameworks.origin(Frame("f", file, 1, short)) == origin
