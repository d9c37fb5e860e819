"""Whose each stack is, the forms that it comes in, and what a traceback ended in."""

import json
import random
import time

import pytest

from hangdoc.readers.collection import Collection
from hangdoc.readers.traces import frame
from tests.support.pastes import C10D, SITE, TOP, call, py_spy, traceback, watchdog

BARRIER, REDUCE = call("barrier"), call("all_reduce", "report", 20)
LOAD = [("decode", "data.py", 8), ("loop", "fit.py", 30), TOP]
BARE = py_spy(BARRIER).partition("\n")[2]
GLOO = "RuntimeError: Timed out waiting 5000ms for recv operation to complete"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
BOOTSTRAP = [("run", "multiprocessing/process.py", 108), ("_bootstrap", "multiprocessing/process.py", 314)]
THREAD = [("run", "threading.py", 9), ("_bootstrap_inner", "threading.py", 8)]


def innermost(frames):
    return frames[0].function if frames else None


class Read:
    def __init__(self, text=None, **named):
        collection = Collection()
        for name, each in (named or {"paste": text}).items():
            collection.add_text(name, each)
        snapshot, self.files = collection.snapshot(), collection.files
        threads = {rank.id: rank.samples[0].threads for rank in snapshot.ranks if rank.samples}
        self.threads = {id: [innermost(snapshot.stacks[each.stack]) for each in own] for id, own in threads.items()}
        self.frames = {id: snapshot.stacks[each.stack] for id, own in threads.items() for each in own if each.main}
        self.stacks = {id: innermost(frames) for id, frames in self.frames.items()}
        self.raised = [error for each in self.files.logs for error in each.errors]
        self.errors = [(error.id, error.type, error.helper) for error in self.raised]
        self.events = {sign.kind for each in self.files.logs for sign in each.events}


def dump(pid, title, frames=BARRIER, parent=None):
    head = f"Process {pid}: {title}\nPython v3.11.1 (/env/python)\n"
    return head + (f"Parent Process {parent}: python fit.py\n" if parent else "") + "\n" + py_spy(frames, pid=pid)


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


@pytest.mark.parametrize(
    ("caption", "ids"),
    [
        ("rank3:", "3"),
        ("gpu2:", "2"),
        ("Rank 3", "3"),
        ("[Rank 3]", "3"),
        ("For the leader (rank 0), I get this:", "0"),
        ("It froze overnight. Rank 5 was sitting in:", "5"),
        ("Rank 0 has exited. The dump of rank 2 is below.", "2"),
        ("rank 9 (node 1, GPU 1):", "9"),
        ("GPU 1", "1"),
        ("cuda:1", "1"),
        ("worker 3 (pid 700)", "3"),
        ("Main process:", "0"),
        ("**Master:**", "0"),
        ("### Rank 4, which never logs again", "4"),
        ("<details><summary>rank 6 py-spy</summary>", "6"),
        ("===== rank 2 =====", "2"),
        ("ranks 1, 2 and 4:", "1 2 4"),
        ("Ranks 1\u20133 (identical)", "1 2 3"),
        ("ranks 1 through 3 all show:", "1 2 3"),
        ("rank 1 and rank 2:", "1 2"),
        ("The others (1-2):", "1 2"),
        ("卡0", "0"),
        ("1号卡的堆栈\uff1a", "1"),
        ("rank2卡在这里\uff1a", "2"),
        ("TP3:", "3"),
        ("[rank3]:", "3"),
        ("rank 3/8:", "3"),
        ("Rank 3 is stuck in a barrier.", "3"),
        ("$ py-spy dump -p 700  # rank 3", "3"),
        ("2031-01-02 10:00:00 INFO [debug.py:3] Stack of rank 3:", "3"),
    ],
)
@pytest.mark.parametrize("stack", [py_spy(BARRIER), BARE, traceback(BARRIER, "KeyboardInterrupt")], ids=len)
def test_a_caption_names_the_stack_below_it(caption, ids, stack):
    assert list(Read(f"{caption}\n\n```\n{stack}```\n").stacks) == ids.split()


@pytest.mark.parametrize(
    "line",
    [
        "Rank 0 is fine, but rank 1 and the others look like this:",
        "While rank 0 saves, rank 1 shows:",
        "This one is waiting for rank 2:",
        "rank 1 step 6 done",
        "rank 0 is here\nrank 1 is here",
        "12:00:01 INFO metrics of rank 3:",
        "if rank == 0:",
        "node 1, GPU 0:",
        "I use 8 GPUs with ZeRO 3:",
        "rank 2\n" + "step 1\n" * 9,
    ],
)
def test_other_lines_name_nobody(line):
    assert list(Read(f"{line}\n{BARE}").stacks) == ["stack 1"]


def test_a_caption_may_share_the_headings_line():
    assert list(Read("rank 4: " + py_spy(BARRIER)).stacks) == ["4"]
    assert Read("rank 4:" + BARE).stacks == {"4": "barrier"}
    assert list(Read(py_spy(BARRIER).replace('"\n', '"  <- rank 5\n')).stacks) == ["5"]


def test_a_caption_reaches_a_stack_with_a_prefix_and_no_second_one():
    text = "rank 2:\n" + prefixed("(Actor pid=31) ", traceback(BARRIER, "KeyboardInterrupt")) + py_spy(REDUCE, pid=32)
    assert Read(text).stacks == {"2": "barrier", "pid 32": "all_reduce"}


def test_several_ranks_above_as_many_dumps():
    text = "ranks 2-3:\n" + py_spy(BARRIER, pid=11) + py_spy(REDUCE, pid=12)
    assert Read(text).stacks == {"2": "barrier", "3": "all_reduce"}


def test_a_number_that_two_processes_share_is_no_rank():
    assert list(Read(f"GPU 0:\n{py_spy(BARRIER, pid=5)}GPU 0:\n{py_spy(REDUCE, pid=6)}").stacks) == ["pid 5", "pid 6"]
    assert list(Read(f"master:\n{BARE}worker 0:\n{BARE}").stacks) == ["stack 1", "stack 2"]
    assert list(Read(f"== pid 4100 ==\n{BARE}== pid 4101 ==\n{BARE}").stacks) == ["pid 4100", "pid 4101"]


@pytest.mark.parametrize(
    "caption",
    ["other ranks:", "The rest", "All the others are at:", "其他rank", "every other GPU:", "all ranks except rank 1:"],
)
def test_the_rest(caption):
    text = f"rank 1:\n{py_spy(REDUCE, pid=5)}{caption}\n{py_spy(BARRIER, pid=6)}"
    read = Read(text)
    assert (read.stacks, read.files.the_rest) == ({"1": "all_reduce", "other ranks": "barrier"}, "other ranks")
    read = Read("torchrun --nproc-per-node 3 fit.py\n" + text)
    assert (read.stacks, read.files.the_rest) == ({"0": "barrier", "1": "all_reduce", "2": "barrier"}, None)


def test_the_rest_alone_is_not_everyone():
    launch = "torchrun --nproc-per-node 2 fit.py\n"
    assert list(Read(f"{launch}the other ranks:\n{BARE}").stacks) == ["other ranks"]
    assert list(Read(f"{launch}both ranks:\n{BARE}").stacks) == ["0", "1"]


def test_the_rest_is_not_the_rank_that_died():
    text = "torchrun --nproc-per-node 3 fit.py\n" + traceback(LOAD, "KeyError: 1", "[rank1]: ") + f"the rest:\n{BARE}"
    assert list(Read(text).stacks) == ["0", "2"]


@pytest.mark.parametrize(
    ("titles", "ids"),
    [
        ("sglang::scheduler_TP0 sglang::scheduler_TP3_EP3", "0,3"),
        ("sglang::scheduler_DP0_TP1 sglang::scheduler_DP1_TP2", "1,2"),
        ("sglang::scheduler_DP0_TP1 sglang::scheduler_DP1_TP1", "DP0 TP1,DP1 TP1"),
        ("sglang::scheduler_PP0_TP1 sglang::scheduler_PP2_TP0", "PP0 TP1,PP2 TP0"),
        ("sglang::scheduler_ATTN_CP1_MOE_DP1_TP5", "5"),
        ("VLLM::Worker_PP0_TP0 VLLM::Worker_PP0_TP1 VLLM::Worker_PP1_TP0 VLLM::Worker_PP1_TP1", "0,1,2,3"),
        ("VLLM::Worker_DP0_TP1_EP1 VLLM::Worker_DP1_TP1_EP5", "1,5"),
        ("VLLM::Worker_TP0 VLLM::Worker_TP0", "pid 50,pid 51"),
        ("VLLM::EngineCore_DP0 VLLM::EngineCore_DP1", "0,1"),
        ("VLLM::EngineCore_DP0 VLLM::Worker_TP1 VLLM::APIServer", "1"),
        ("sglang::detokenizer sglang::scheduler_TP1", "1"),
    ],
)
def test_titles(titles, ids):
    text = "".join(dump(pid, title) for pid, title in enumerate(titles.split(), 50))
    assert list(Read(text).stacks) == ids.split(",")


def test_a_command_line_is_no_title():
    assert list(Read(dump(5, "python fit.py --lora_rank 8 --node_rank=1 --out run_TP2 --rank 4")).stacks) == ["pid 5"]


@pytest.mark.parametrize(
    "prefix",
    [
        "(VllmWorker rank=2 pid=31) ERROR 01-02 10:00:00 [multiproc_executor.py:5] ",
        "(Worker_TP2 pid=31) ERROR 01-02 10:00:00 [multiproc_executor.py:5] ",
        "(RayTrainWorker rank=2 pid=31) ",
    ],
)
def test_a_writer_names_its_error(prefix):
    assert Read(prefixed(prefix, traceback(LOAD, "KeyError: 1"))).errors == [("2", "KeyError", None)]


def test_an_engines_core_is_no_rank_beside_its_workers():
    text = prefixed("(Worker_TP1 pid=31) ", traceback(LOAD, "KeyError: 1"))
    text += prefixed("(EngineCore_DP0 pid=30) ", traceback([TOP], "ValueError: no answer"))
    assert Read(text).errors == [("1", "KeyError", None), (None, "ValueError", None)]


def test_a_logger_prefixes_only_the_first_line():
    text = "[2031-01-02 10:00:00 TP1] Scheduler hit an exception: " + traceback(LOAD, "KeyError: 1")
    text += "[2031-01-02 10:05:00 TP0] Scheduler hit an exception: " + traceback(BARRIER, GLOO)
    read = Read(text + DURING + traceback([TOP], "ValueError: closed"))
    assert (read.errors, read.stacks, read.files.gave_up) == ([("1", "KeyError", None)], {"0": "barrier"}, ["0"])


def test_a_files_name():
    logs = {f"run/attempt_0/{rank}/stderr.log": BARE for rank in (0, 3)}
    assert list(Read(**logs).stacks) == ["0", "3"]
    assert list(Read(**{"spy_gpu1.txt": BARE, "other_ranks.txt": BARE}).stacks) == ["1", "other ranks"]
    assert list(Read(**{"worker-0.log": BARE}).stacks) == ["stack 1"]


@pytest.mark.parametrize(
    "frames",
    [
        [("get_response", "vllm/v1/executor/multiproc_executor.py", 3), TOP],
        [("event_loop", "detokenizer_manager.py", 3), ("run_detokenizer_process", "detokenizer_manager.py", 9)],
        [("get_objects", "ray/_private/worker.py", 3), TOP],
    ],
)
def test_a_front_end_or_a_driver_is_no_rank(frames):
    read = Read(py_spy(frames))
    assert not read.stacks and "launcher-stack" in read.events


def test_dumps_of_one_process():
    read = Read(py_spy(BARRIER, 0) + py_spy(BARRIER, 1) + py_spy(BARRIER, 0) + py_spy(REDUCE, 1) + py_spy(LOAD, 2))
    assert (read.files.repeated, read.files.moved) == (["0"], ["1"])


def faulthandler(*threads):
    return "Timeout (0:01:00)!\n" + "".join(
        f"Thread 0x{address} (most recent call first):\n"
        + "".join(f'  File "{file}", line {line} in {function}\n' for function, file, line in frames)
        + "\n"
        for address, frames in threads
    )


def test_threads_stay_with_their_process():
    side = [REDUCE[0], *THREAD, ("_bootstrap", "threading.py", 7)]
    deep = BARRIER[:2] * 50  # faulthandler stops at 100 frames
    read = Read(faulthandler(("a1", side), ("a0", deep)) * 2 + faulthandler(("b1", side), ("b0", LOAD)))
    assert read.threads == {"stack 1": ["all_reduce", "barrier"], "stack 2": ["all_reduce", "decode"]}
    assert (read.stacks["stack 1"], read.files.repeated) == ("barrier", ["stack 1"])
    first = py_spy(side, pid=99).replace("MainThread", "Thread-1")
    read = Read(dump(5, "python") + dump(6, "python", LOAD).replace("\n\n", f"\n\n{first}"))
    assert read.threads == {"pid 5": ["barrier"], "pid 6": ["all_reduce", "decode"]}


def test_a_ranks_children_are_no_ranks():
    worker = [("decode", "data.py", 8), ("_worker_loop", "torch/utils/data/_utils/worker.py", 3), *BOOTSTRAP, TOP]
    text = dump(5, "python fit.py") + dump(6, "python fit.py", worker, 5)
    text += dump(7, "python fit.py", [("write", "save.py", 1), *BOOTSTRAP, TOP], 5)
    text += dump(8, "wandb-service", [("<module>", "wandb/__main__.py", 1)], 5)
    read = Read(text + dump(9, "python fit.py", REDUCE, 5))  # as Lightning starts a rank
    assert (list(read.stacks), len(read.files.workers)) == (["pid 5", "pid 9"], 1)


def test_the_parent_of_ranks_is_none():
    text = dump(5, "python fit.py", [("join", "multiprocessing/process.py", 1), TOP])
    text += dump(6, "python fit.py", [*BARRIER[:2], *BOOTSTRAP, TOP], 5)
    assert list(Read(text + dump(7, "python fit.py", [LOAD[0], *BOOTSTRAP, TOP], 5)).stacks) == ["pid 6", "pid 7"]


def inward(template):
    return "".join(template.format(name, SITE + file, line) for name, file, line in reversed(BARRIER))


def outward(template):
    return "".join(template.format(name, SITE + file, line) for name, file, line in BARRIER)


NOTEBOOK = "-" * 75 + "\nKeyboardInterrupt     Traceback (most recent call last)\n{}\nKeyboardInterrupt: \n"
FORMS = {
    "pdb": f"> {SITE}{C10D}(11)barrier()\n-> go_on()\n(Pdb) where\n" + inward("  {1}({2}){0}()\n-> go_on()\n"),
    "ipdb": "ipdb> w\n" + inward("  {1}({2}){0}()\n      1 x = 1\n---> {2} go_on()\n\n"),
    "IPython": NOTEBOOK.format(inward("File {1}:{2}, in Fit.{0}(self, a)\n      1 x = 1\n---> {2} go_on()\n\n")),
    "older IPython": NOTEBOOK.format(
        inward("{1} in {0}(a)\n      1 x = 1\n---> {2} go_on()\n\n").replace("<module>(a)", "<module>")
    ),
    "VS Code": outward("{0} ({1}:{2})\n"),
    "PyCharm": outward("{0}, {1}:{2}\n").replace(SITE, "").replace("torch/distributed/", ""),
    "loguru": "Traceback (most recent call last):\n\n"
    + inward('  File "{1}", line {2}, in {0}\n    go_on(a)\n    │     └ 3\n    └ <function go_on>\n\n')
    + "KeyboardInterrupt\n",
    "format_stack": repr(inward('  File "{1}", line {2}, in {0}\n    go_on()\n|').split("|")),
    "extract_stack": f"[{inward('<FrameSummary file {1}, line {2} in {0}>, ')}]",
    "shortened, inward": inward("{1}:{2} in {0}\n"),
    "shortened, outward": outward("{1}:{2} in {0}\n"),
    "Cython between": 'Thread (idle) "MainThread"\n' + outward("    {0} ({1}:{2})\n    call (ray/_raylet.pyx:3)\n"),
    "asyncio": "Stack for <Task pending name='Task-1'> (most recent call last):\n"
    + inward('  File "{1}", line {2}, in {0}\n'),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_frames(name):
    [frames] = Read(FORMS[name]).frames.values()
    assert [(each.function, each.line) for each in frames] == [(function, line) for function, _, line in BARRIER]
    assert frames[0].short_file == C10D


def test_frames_without_lines():
    [frames] = Read(outward("    {0} ({1})\n")).frames.values()
    assert [(each.function, each.line) for each in frames] == [("barrier", 0), ("loop", 0), ("<module>", 0)]
    assert not Read("attached (fit.py)\n").stacks


@pytest.mark.parametrize(
    ("file", "short"),
    [
        ("/home/a/pytorch/torch/nn/modules/module.py", "torch/nn/modules/module.py"),
        ("/src/deepspeed/deepspeed/runtime/engine.py", "deepspeed/runtime/engine.py"),
        ("/workspace/vllm/vllm/v1/worker/gpu_worker.py", "vllm/v1/worker/gpu_worker.py"),
        ("/ws/sglang/python/sglang/srt/managers/scheduler.py", "sglang/srt/managers/scheduler.py"),
        ("/opt/Megatron-LM/megatron/core/parallel_state.py", "megatron/core/parallel_state.py"),
        (".../torch/distributed/utils.py", "torch/distributed/utils.py"),
        ("/home/a/torch/fit.py", "/home/a/torch/fit.py"),
        ("/workspace/vllm/examples/chat.py", "/workspace/vllm/examples/chat.py"),
        ("ray/train/torch/config.py", "ray/train/torch/config.py"),
    ],
)
def test_a_checkout_has_the_paths_of_an_installed_package(file, short):
    assert frame("f", file, 1).short_file == short


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("torch._inductor.exc.LoweringFailed: no such op", "LoweringFailed"),
        ("urllib3.exceptions.BadChunk: 7", "BadChunk"),
        ("Unlucky", "Unlucky"),
        ("struct.error: unpack requires a buffer", "error"),
        ("__main__.run.<locals>.Stop: now", "Stop"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
def test_the_last_line_is_the_exception_whatever_its_name(line, name, prefix):
    read = Read(traceback(LOAD, line, prefix) * 3)
    assert {(each.type, each.frames[0].function) for each in read.raised} == {(name, "decode")} and not read.stacks


@pytest.mark.parametrize("line", ["Killed", "INFO: saved", "Epoch: 3", "any idea?"])
def test_a_traceback_that_was_cut_short_has_no_exception(line):
    read = Read(traceback(BARRIER, line))
    assert (read.errors, read.stacks, read.files.gave_up) == ([], {"stack 1": "barrier"}, [])


def test_a_logs_line_is_no_part_of_a_message():
    text = traceback(LOAD, "exc.CompilerFailed: it raised:") + watchdog(0).partition(":")[2]
    assert Read(text).errors == [(None, "CompilerFailed", None)]


def test_a_wait_that_was_given_up_and_one_that_was_interrupted():
    read = Read(traceback(BARRIER, GLOO, "[rank0]: ") + traceback(REDUCE, "KeyboardInterrupt", "[rank1]: "))
    assert (read.stacks, read.errors, read.files.gave_up) == ({"0": "barrier", "1": "all_reduce"}, [], ["0"])


def test_the_root_of_a_chain():
    own, wait, wrapped = traceback(LOAD[:2], "KeyError: 1"), traceback(BARRIER[:2], GLOO), LOAD[1:]
    read = Read(own + DURING + traceback(wrapped, "RuntimeError: bad batch"))
    assert (read.errors, read.stacks) == ([(None, "KeyError", None)], {})
    read = Read(wait + DURING + traceback(wrapped, "ValueError: closed"))
    assert not read.errors and [each.function for each in read.frames["stack 1"]] == ["barrier", "loop", "<module>"]
    read = Read(prefixed("[rank2]: ", own + DURING + traceback(BARRIER, GLOO)))
    assert (read.errors, read.stacks) == ([("2", "KeyError", None)], {"2": "barrier"})
    read = Read(traceback(LOAD[:2], "StopIteration") + DURING + traceback(BARRIER, GLOO))
    assert (read.errors, read.stacks) == ([], {"stack 1": "barrier"})


def test_an_exception_group():
    text = "  + Exception Group " + prefixed("  | ", traceback([TOP], "ExceptionGroup: two (1 sub-exception)"))[4:]
    text += "  +-+---------------- 1 ----------------\n" + prefixed("    | ", traceback(LOAD, "KeyError: 1"))
    read = Read(text)
    assert (read.errors, read.stacks) == ([(None, "KeyError", None)], {})


def test_a_workers_error_that_its_rank_raised_again():
    worker = [LOAD[0], ("_worker_loop", "torch/utils/data/_utils/worker.py", 3)]
    text = traceback(LOAD[1:], "OSError: Caught OSError in DataLoader worker process 0.")
    read = Read(prefixed("[rank3]: ", text + "Original " + traceback(worker, "OSError: read timed out")))
    assert read.errors == [("3", "OSError", None)]
    assert [each.function for each in read.raised[0].frames] == ["decode", "_worker_loop", "loop", "<module>"]


def test_an_actors_error_that_ray_passed_on():
    passed = "ray.exceptions.RayTaskError(KeyError): ray::Actor.step() (pid=31, ip=10.0.0.1, repr=<Actor at 0x1>)"
    text = "(Actor pid=31) [rank2]: loading\n" + traceback([("get", "ray/_private/worker.py", 3), TOP], passed)
    read = Read(text + traceback(LOAD[:2], "KeyError: 1").partition("\n")[2])
    assert (read.errors, read.stacks) == ([("2", "KeyError", None)], {})
    assert read.raised[0].frames[0].function == "decode"


def test_a_ranks_error_that_its_launcher_passed_on():
    spawn = traceback([("join", "torch/multiprocessing/spawn.py", 3), TOP], "spawn.ProcessRaisedException: ")
    text = spawn + "\n-- Process 1 terminated with the following error:\n" + traceback(LOAD, "KeyError: 1")
    assert Read(text).errors == [("1", "KeyError", None)]
    summary = "[0]:\n  rank      : 9 (local_rank: 1)\n  exitcode  : 1 (pid: 31)\n  traceback : "
    summary += prefixed("  ", traceback(LOAD, "KeyError: 1"))[2:]
    assert Read(summary).errors == [("9", "KeyError", None)]
    assert Read(traceback(LOAD, "KeyError: 1", "[rank9]: ") + summary).errors == [("9", "KeyError", None)]


def test_a_thread_that_died():
    text = "Exception in thread Thread-2 (fetch):\n" + traceback([LOAD[0], *THREAD], "KeyError: 1")
    assert Read(text).errors == [(None, "KeyError", "thread")]
    owner = dump(31, "python fit.py --local_rank=2")
    assert Read(prefixed("(Actor pid=31) ", text) + owner).errors == [("2", "KeyError", "thread")]


def test_a_threads_wait_is_the_ranks_only_if_no_other_stack_is():
    text = prefixed("[rank1]: ", "Exception in thread Thread-2:\n" + traceback([REDUCE[0], *THREAD], GLOO))
    assert (Read(text).stacks, Read(text).errors) == ({"1": "all_reduce"}, [])
    read = Read(text + py_spy(BARRIER, 1))
    assert (read.stacks, read.errors) == ({"1": "barrier"}, [("1", "RuntimeError", "thread")])


@pytest.mark.parametrize("name", ["SpawnProcess-1", "ForkProcess-2", "Process-1"])
def test_a_child_is_told_from_a_rank_that_multiprocessing_started(name):
    text = f"Process {name}:\n" + traceback([LOAD[0], *BOOTSTRAP], "KeyError: 1")
    assert Read(text).errors == Read(text + py_spy(BARRIER)).errors == [(None, "KeyError", None)]
    assert Read(prefixed("(Actor pid=31) ", text) + dump(31, "ray::Actor")).errors == [("pid 31", "KeyError", "child")]
    assert Read(f"rank 2:\n{text}{py_spy(BARRIER)}").errors == [("2", "KeyError", "child")]
    pooled = [LOAD[0], ("worker", "multiprocessing/pool.py", 3), *BOOTSTRAP]
    assert Read(f"Process {name}:\n" + traceback(pooled, "KeyError: 1")).errors == [(None, "KeyError", "child")]


@pytest.mark.parametrize(
    "text",
    [
        "Exception ignored in: <function Loader.__del__ at 0x7f01>\n" + traceback(LOAD[:2], "KeyError: 1"),
        "2031-01-02 10:00:00 WARNING skipping a sample\n" + traceback(LOAD[:2], "KeyError: 1"),
        prefixed("[rank0]:W0102 10:00:00.1 7 torch/_dynamo/x.py:1] ", traceback(LOAD[:2], "KeyError: 1")),
        "--- Logging error ---\n"
        + traceback(LOAD[:2], "KeyError: 1")
        + "Call stack:\n"
        + FORMS["asyncio"].split("\n", 1)[1],
    ],
    ids=["ignored", "warned", "warned on each line", "in logging"],
)
def test_an_error_that_was_caught_is_no_death(text):
    read = Read(text)
    assert (read.errors, read.stacks) == ([], {})


def test_a_warning_above_an_error_that_nothing_caught():
    assert Read("WARNING: slow disk\n" + traceback(LOAD, "KeyError: 1")).errors == [(None, "KeyError", None)]


def test_an_interrupt_at_exit_shows_where_it_waited():
    text = "Exception ignored in atexit callback: <function close>\n" + traceback(BARRIER[:2], "KeyboardInterrupt: ")
    assert Read(text).stacks == {"stack 1": "barrier"}


def test_py_spys_json_under_captions():
    frames = [{"name": name, "filename": file, "line": line} for name, file, line in BARRIER]
    document = json.dumps([{"pid": 7, "thread_name": "MainThread", "frames": frames}], indent=1)
    assert Read(f"rank 5:\n{document}\n").stacks == {"5": "barrier"}


@pytest.mark.parametrize(
    "row",
    [
        "rank " + "1, " * 120 + "rank 2 or rank 3:",
        "a." * 190 + "py in (",
        "TP1 " * 90 + ":",
        "rank {}:",
        "other " * 60 + ":",
    ],
    ids=len,
)
def test_odd_lines_take_no_long_time(row):
    started = time.process_time()
    Read("".join(f"{number} {row.format(number)}\n{BARE}" for number in range(500)))
    assert time.process_time() - started < 5


def test_any_mix_of_lines_is_read_and_only_ids_of_stacks_are_listed():
    chance = random.Random(0)
    whole = [*FORMS.values(), dump(5, "VLLM::Worker_DP1_TP0", parent=5), dump(6, "sglang::scheduler_PP1", parent=5)]
    whole += [traceback(LOAD, "KeyError: 1") + DURING, traceback([*BARRIER[:2], *THREAD], GLOO), "Original ", BARE]
    whole += ["rank 1:\n", "the rest:\n", "GPU 0\n", "Process Process-1:\n", "Exception in thread a:\n", "KeyError\n"]
    whole += ["ray::A.b() (pid=5)\n", "torchrun --nproc-per-node 3\n", "#0 0x1 in poll ()\n", faulthandler(("a", LOAD))]
    for _ in range(300):
        lines = "".join(chance.choices(whole, k=8)).splitlines(True)
        read = Read("".join(line for line in lines if chance.random() < 0.9))
        assert {*read.files.gave_up, *read.files.repeated, *read.files.moved} <= read.threads.keys()
