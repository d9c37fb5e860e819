"""Waits on the host. Each snapshot is a recording with a part changed by hand, so all are constructed."""

import re

import msgspec
import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence import fileformat
from hangdoc.evidence.host import Call, Channel, HostThread, Party, Process, Sleeper
from hangdoc.evidence.snapshot import Frame, GpuLoad, SourceFile, Thread, stack_key
from hangdoc.evidence.values import Value
from tests.support.constructed import FETCH, MODULE_CALL, SCRIPT, SYNCHRONIZE, library, own, recorded, report_of
from tests.support.scenarios.host_waits import SCENARIOS

BACKWARD = [library("torch/autograd/graph.py", "_engine_run_backward"), own("train", 2)]
# What the ranks that wait look like on a GPU: the main thread's stack, and that of backward's own thread.
GPU_WAITS = {
    "synchronize": ([SYNCHRONIZE, FETCH, MODULE_CALL, own("train", 2)], None),
    "item": ([own("train", 3)], None),
    "backward": (BACKWARD, [SYNCHRONIZE, FETCH]),
}


def stack(snapshot, frames):
    snapshot.stacks[key := stack_key(frames)] = frames
    return key


def standard(module, function):
    return Frame(function, f"/env/lib/python3.11/{module}", 1, module)


def finding_of(snapshot):
    (finding,) = diagnose(snapshot).findings
    return finding


def told(finding):
    return "\n".join([finding.summary, *(f"{link.who} {link.does}" for link in finding.chain), *finding.evidence])


def main_thread(process):
    return next(thread for thread in process.threads if thread.main)


def waiter(snapshot):
    return main_thread(snapshot.ranks[1].host_waits.processes[0])


def stuck_worker(snapshot):
    return next(each for each in snapshot.ranks[1].host_waits.processes[1:] if not each.idle)


def stretched(snapshot, factor=1000):
    """As if the samples had been far apart, with the same rates."""
    for rank in snapshot.ranks:
        start = rank.samples[0].time
        for sample in rank.samples:
            sample.time = (sample.time - start) * factor
            sample.cpu_seconds *= factor
            sample.children_cpu_seconds *= factor
        if rank.host_waits:
            rank.host_waits.time = rank.samples[-1].time
    return snapshot


def on_gpus(snapshot, shape, spared):
    main, hooks = GPU_WAITS[shape]
    snapshot.sources[SCRIPT] = SourceFile({1: "def train(loss):\n    loss.backward()\n    return loss.item()"})
    for rank in snapshot.ranks:
        rank.uses_cuda, spins = True, rank.rank not in spared
        for sample in rank.samples:
            sample.gpu = GpuLoad(100 * spins, 0, 100 * spins)
            if spins:
                sample.state, sample.cpu_seconds, sample.kernel_wait, sample.counters = "R", sample.time, "", {}
                sample.threads = [Thread(stack(snapshot, main), "MainThread", True)]
                sample.threads += [Thread(stack(snapshot, hooks))] if hooks else []
                rank.host_waits, rank.zero3, rank.replicas = None, [], []
    return snapshot


@pytest.mark.parametrize("shape", GPU_WAITS)
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_cause_comes_first_among_ranks_that_spin_on_their_gpus(scenario, shape):
    report = report_of(on_gpus(recorded(scenario.name), shape, {1, *scenario.suspects}))
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"]) == ("waiting", scenario.finding)
    assert (finding["suspect_ranks"], finding["location"]["line"]) == (scenario.suspects, scenario.line)
    assert re.match(r"waits? for rank", finding["chain"][0]["does"])


def test_a_hook_that_is_blocked_on_the_backward_thread_of_a_gpu():
    snapshot = on_gpus(recorded("host-report-zero3"), "backward", {1})
    rank, blocked = snapshot.ranks[1], waiter(snapshot)
    frames = snapshot.stacks[blocked.stack]
    hook = stack(snapshot, frames[: [frame.function for frame in frames].index("report") + 1])
    for sample in rank.samples:
        sample.threads = [Thread(stack(snapshot, BACKWARD), "MainThread", True), Thread(hook)]
    in_backward = HostThread(stack(snapshot, BACKWARD), True, state="S", call=Call("futex"))
    rank.host_waits.processes[0].threads = [in_backward, HostThread(hook, state="S", call=blocked.call)]
    finding = finding_of(snapshot)
    assert (finding.id, finding.suspect_ids, finding.location.function) == ("blocking-io", ["1"], "report")


def test_a_gpu_rank_waits_for_its_worker_through_the_thread_that_pins_memory():
    snapshot = on_gpus(recorded("host-pipe-fsdp"), "item", {1})
    frames = snapshot.stacks[(thread := waiter(snapshot)).stack]
    outer = frames[[frame.function for frame in frames].index("_try_get_data") :]
    thread.stack = stack(snapshot, [standard("threading.py", "wait"), standard("queue.py", "get"), *outer])
    thread.call = Call("futex", timed=True)
    for sample in snapshot.ranks[1].samples:
        sample.threads = [Thread(thread.stack, "MainThread", True)]
    finding = finding_of(snapshot)
    assert (finding.id, finding.confidence, finding.location.function) == ("dataloader-stall", "high", "__getitem__")


@pytest.mark.parametrize("name", ["host-build", "host-convert", "host-decode", "host-delegate", "host-prepare"])
def test_work_is_never_a_hang(name):
    assert diagnose(stretched(recorded(name))).verdict == "waiting"


@pytest.mark.parametrize("name", ["host-include", "host-chatty-fsdp", "host-order", "host-baton-zero3"])
def test_a_wait_without_work_is_a_hang_after_the_stall_time(name):
    diagnosis = diagnose(stretched(recorded(name)))
    assert (diagnosis.verdict, diagnosis.findings[0].id) == ("hung", finding_of(recorded(name)).id)


@pytest.mark.parametrize("name", ["host-fetch", "host-report-zero3"])
@pytest.mark.parametrize(("stall", "verdict"), [(None, "waiting"), (600, "hung")])
def test_a_wait_that_leads_out_of_sight_is_a_hang_only_by_a_given_stall_time(name, stall, verdict):
    snapshot = stretched(recorded(name))
    snapshot.stall_seconds = stall
    diagnosis = diagnose(snapshot)
    assert (diagnosis.verdict, diagnosis.findings[0].id) == (verdict, finding_of(recorded(name)).id)


@pytest.mark.parametrize("name", ["host-order", "host-fork", "host-twice-fsdp2", "host-fetch"])
def test_the_users_names_change_only_the_names(name):
    def renamed(text):
        names = r"\b(totals_lock|file_lock|vocabulary_lock|refresh_vocabulary|flush|Clips|Meter|url)\b"
        return re.sub(names, lambda word: word[0][::-1], text)

    before = finding_of(snapshot := recorded(name))
    after = finding_of(fileformat.decode(renamed(fileformat.encode(snapshot).decode()).encode()))
    assert (after.id, after.confidence, told(after)) == (before.id, before.confidence, renamed(told(before)))
    assert after.fixes[0].edits[0].lines == list(map(renamed, before.fixes[0].edits[0].lines))


@pytest.mark.parametrize(
    ("name", "found"),
    [("host-fetch", "dataloader-stall"), ("host-report-zero3", "blocking-io"), ("host-held-fsdp", "stale-lock")],
)
def test_a_close_look_from_before_the_rank_came_to_rest_is_not_used(name, found):
    snapshot = recorded(name)
    snapshot.ranks[1].host_waits.time = snapshot.ranks[1].samples[0].time - 1
    finding = finding_of(snapshot)
    assert finding.id == found
    assert not re.search(r"127\.0\.0\.1|cache\.lock|sample 5", told(finding))
    assert finding.confidence == ("high" if found == "blocking-io" else "medium")


def test_a_timeout_that_is_in_place_is_not_offered():
    snapshot = recorded("host-fetch")
    assert ["timeout" in fix.title for fix in finding_of(snapshot).fixes] == [True, False, True]
    main_thread(stuck_worker(snapshot)).call.timed = True
    (thread,) = (thread for thread in snapshot.ranks[1].samples[-1].threads if thread.main)
    position = [frame.function for frame in snapshot.stacks[thread.stack]].index("_try_get_data")
    thread.locals[position]["timeout"] = Value("int", scalar=900)
    fixes = finding_of(snapshot).fixes
    assert "silent" in fixes[0].title and not any(fix.title.startswith("Give") for fix in fixes)


def test_a_stopped_worker_is_to_be_continued():
    snapshot = recorded("host-fetch")
    (worker := stuck_worker(snapshot)).state = "T"
    assert finding_of(snapshot).fixes[0].example == [f"kill -CONT {worker.pid}"]


def test_a_worker_that_was_stopped_between_two_tasks_is_to_be_continued():
    snapshot = recorded("handover-read")
    worker = stuck_worker(snapshot)
    worker.state, worker.idle, worker.threads = "T", True, []
    finding = finding_of(snapshot)
    assert (finding.id, finding.fixes[0].example) == ("dataloader-stall", [f"kill -CONT {worker.pid}"])


def test_a_worker_on_a_native_lock_is_to_be_spawned():
    snapshot = recorded("host-fetch")
    main_thread(stuck_worker(snapshot)).call = Call("futex")
    finding = finding_of(snapshot)
    assert finding.id == "dataloader-stall"
    assert 'multiprocessing_context="spawn")' in finding.fixes[0].edits[0].lines[0]


RETRIES = "while True:\n  try: return get()\n  except OSError: n += 1\n  sleep(1)"


@pytest.mark.parametrize(
    ("body", "counts", "found", "verdict"),
    [
        ("for part in parts:\n  fetch(part)\n  pass\n  sleep(1)", True, ("busy-rank", "high"), "waiting"),
        (RETRIES, True, ("dataloader-stall", "medium"), "waiting"),
        ("while not exists(path):\n  n += 1\n  pass\n  sleep(1)", True, ("dataloader-stall", "high"), "hung"),
        ("pass\n pass\n pass\n sleep(9999)", False, ("dataloader-stall", "high"), "hung"),
    ],
    ids=["pauses", "retries", "polls", "sleeps"],
)  # fmt: skip
def test_a_worker_that_sleeps(body, counts, found, verdict):
    snapshot = stretched(recorded("host-fetch"))
    snapshot.sources[SCRIPT] = SourceFile({1: f"def read():\n {body}"})
    worker = stuck_worker(snapshot)
    thread = main_thread(worker)
    thread.stack = stack(snapshot, [own("read", 5), library("torch/utils/data/_utils/worker.py", "_worker_loop")])
    thread.call, thread.locals = Call("sleep"), {}
    for number, sample in enumerate(snapshot.ranks[1].samples):
        sample.sleepers = [Sleeper(worker.pid, thread.stack, [number * counts, 0])]
    finding = finding_of(snapshot)
    assert ((finding.id, finding.confidence), diagnose(snapshot).verdict) == (found, verdict)
    assert finding.location.function == "read"


def with_lock(**changes):
    snapshot = recorded("host-baton-zero3")
    waiter(snapshot).lock_file = msgspec.structs.replace(waiter(snapshot).lock_file, **changes)
    return snapshot


def test_every_rank_at_a_killed_builds_lock():
    snapshot = recorded("host-baton-zero3")
    snapshot.ranks = [msgspec.structs.replace(snapshot.ranks[1], id=str(n), rank=n) for n in range(3)]
    finding = finding_of(snapshot)
    assert (diagnose(snapshot).verdict, finding.confidence) == ("waiting", "high")
    assert finding.summary == "Ranks 0-2 wait for a lock file that nobody holds."
    assert finding.fixes[0].example == ["rm /job/extension/lock"]


def test_a_lock_on_a_shared_disk_may_be_another_hosts():
    finding = finding_of(with_lock(file_system="nfs4"))
    assert finding.confidence == "medium" and finding.fixes[0].title.startswith("Make sure that no other host")


@pytest.mark.parametrize("changes", [{"kind": "kernel"}, {"holders": [Party(7, "python", "S")]}, {"exists": None}])
def test_a_lock_that_may_be_in_use_is_never_to_be_deleted(changes):
    finding = finding_of(with_lock(**changes))
    assert finding.id == "stale-lock"
    assert not [line for fix in finding.fixes for line in fix.example if line.startswith("rm")]


@pytest.mark.parametrize(
    ("path", "command"), [("/a b/$(x)", ["rm '/a b/$(x)'"]), ("/cache/…/lock", []), ("/a\nb/lock", [])]
)
def test_a_path_is_quoted_or_left_out_of_the_command(path, command):
    assert finding_of(with_lock(path=path)).fixes[0].example == command


def test_a_holder_at_work_keeps_off_the_verdict_until_that_is_old_news():
    snapshot = stretched(with_lock(holders=[Party(7, "python", "S", works=True, programs=["ninja"])]))
    assert (diagnose(snapshot).verdict, finding_of(snapshot).confidence) == ("waiting", "medium")
    snapshot.ranks[1].host_waits.time -= 100
    assert diagnose(snapshot).verdict == "hung"


@pytest.mark.parametrize("name", ["host-build", "host-include"])
def test_ranks_that_wait_for_the_builders_lock_are_no_suspects(name):
    snapshot, locked = recorded(name), recorded("host-baton-zero3")
    waiter(locked).lock_file.holders = [Party(snapshot.ranks[1].pid, "python", "S")]
    snapshot.ranks[2] = msgspec.structs.replace(locked.ranks[1], id="2", rank=2, zero3=[], replicas=[])
    snapshot.stacks |= locked.stacks
    finding = finding_of(snapshot)
    assert (finding.id, finding.confidence, finding.suspect_ids) == ("compile-stall", "high", ["1"])
    assert "rank 2 waits for rank 1, on the lock file /job/extension/lock" in told(finding)


def test_code_that_was_compiled_earlier_is_not_compiling():
    snapshot = recorded("host-report-zero3")
    frames = snapshot.stacks[waiter(snapshot).stack]
    frames.append(library("torch/_dynamo/backends/distributed.py", "forward"))
    assert finding_of(snapshot).id == "blocking-io"


def test_a_wait_on_the_jobs_own_store_is_not_io():
    snapshot = recorded("host-report-zero3")
    waiter(snapshot).call.channel.to_store = True
    assert finding_of(snapshot).id == "unknown"


def test_a_frozen_mount_is_named():
    snapshot = recorded("host-report-zero3")
    channel = Channel("file", "/scratch/run/model.pt", mount="/scratch", file_system="lustre")
    waiter(snapshot).call, waiter(snapshot).state = Call("write", channel), "D"
    finding = finding_of(snapshot)
    assert re.search(r"(?s)writes /scratch/run/model\.pt.*state D.*lustre", told(finding))
    assert finding.fixes[0].title == "Bring back the file system at /scratch."


def test_a_rank_in_state_d_whose_stack_cannot_be_read():
    snapshot = recorded("host-report-zero3")
    snapshot.ranks[1].host_waits = None
    for sample in snapshot.ranks[1].samples:
        sample.state, sample.threads = "D", []
    finding = finding_of(snapshot)
    assert (finding.id, finding.suspect_ids) == ("blocking-io", ["1"]) and "disk or mount" in finding.summary


@pytest.mark.parametrize(("of_a_pool", "found"), [(False, "thread-deadlock"), (True, "blocking-io")])
def test_idle_loader_workers_are_not_the_pool_that_a_future_waits_for(of_a_pool, found):
    snapshot = recorded("host-orphan")
    snapshot.stacks[waiter(snapshot).stack][1] = standard("concurrent/futures/_base.py", "result")
    worker = Process(7, "python3.11", snapshot.ranks[1].pid, "S", forked=True, idle=True, of_a_pool=of_a_pool)
    snapshot.ranks[1].host_waits.processes.append(worker)
    assert finding_of(snapshot).id == found


def test_a_block_with_hidden_text_leaves_its_with_in_the_new_order():
    snapshot = recorded("host-order")
    blocks = snapshot.sources["/job/host_troubles.py"].blocks
    for first, block in blocks.items():
        blocks[first] = block.replace("pass", 'print("…")')
    outer, inner = (edit.lines for edit in finding_of(snapshot).fixes[0].edits)
    assert outer == ["        with self.file_lock, self.totals_lock:"]
    assert inner == ['            print("…")']


def test_no_new_order_is_pasted_around_a_wait_for_the_other_thread():
    snapshot = recorded("host-order")
    blocks = snapshot.sources["/job/host_troubles.py"].blocks
    for first, block in blocks.items():
        blocks[first] = block.replace("wait(1)", "wait()")
    (fix,) = finding_of(snapshot).fixes
    assert fix.edits == [] and "move `self.adding.wait()`" in fix.detail


def test_a_cycle_with_a_timeout_in_it_is_not_certain():
    snapshot = recorded("host-order")
    assert [place.function for place in finding_of(snapshot).related_locations] == ["flush"]
    waiter(snapshot).call.timed = True
    assert finding_of(snapshot).confidence == "medium"


def test_ranks_with_the_same_trouble_share_one_finding():
    snapshot = recorded("host-fetch")
    snapshot.ranks[2] = msgspec.structs.replace(snapshot.ranks[1], id="2", rank=2)
    finding = finding_of(snapshot)
    assert (finding.suspect_ids, len(finding.chain)) == (["1", "2"], 3)
    assert finding.summary == "Ranks 1-2 wait for DataLoader workers that are stuck, while rank 0 waits."


def test_a_deepspeed_op_is_built_ahead_by_its_own_builder():
    snapshot = recorded("host-build")
    frames = snapshot.stacks[waiter(snapshot).stack]
    users = next(index for index, frame in enumerate(frames) if frame.file.startswith("/job/"))
    caller = library("deepspeed/ops/adam/fused_adam.py", "__init__")
    frames[users:users] = [library("deepspeed/ops/op_builder/builder.py", "jit_load"), caller]
    snapshot.sources[caller.file] = SourceFile(lines={caller.line: "op = FusedAdamBuilder().load()"})
    assert finding_of(snapshot).fixes[0].example[0].endswith("import FusedAdamBuilder; FusedAdamBuilder().load()'")


def test_a_cache_folder_that_is_set_is_not_offered():
    snapshot = recorded("host-build")
    frames = snapshot.stacks[waiter(snapshot).stack]
    users = next(index for index, frame in enumerate(frames) if frame.file.startswith("/job/"))
    frames.insert(users, library("torch/_dynamo/convert_frame.py", "_compile"))
    assert finding_of(snapshot).fixes[0].example[0].startswith("export TORCHINDUCTOR_CACHE_DIR=")
    snapshot.ranks[1].host_waits.processes[0].build_settings = ["TORCHINDUCTOR_CACHE_DIR"]
    assert finding_of(snapshot).fixes[0].example == []


@pytest.mark.parametrize(
    ("function", "finding"),
    [("_try_get_data", "dataloader-stall"), ("_get_data", "dataloader-stall"), ("_next_data", "busy-rank")],
)
def test_loader_that_only_starts_its_wait_afresh_has_not_moved(function, finding):
    """Its first timeout, after 5 seconds, gives the waiting frames new variables."""
    snapshot = recorded("host-pipe-fsdp")
    main = next(thread for thread in snapshot.ranks[1].samples[-1].threads if thread.main)
    main.frame_digests[[frame.function for frame in snapshot.stacks[main.stack]].index(function)] += 1
    assert report_of(snapshot)["findings"][0]["id"] == finding
