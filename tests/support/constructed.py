"""Snapshots made by hand, for shapes that no job here can produce or that need no job to be judged."""

import json
import textwrap

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Snapshot, SourceFile, Thread, stack_key
from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Method, Model, Module, Zero3State
from hangdoc.report import as_json
from tests.support.jobs import SNAPSHOTS

SCRIPT = "/job/train.py"


def library(short_file, function):
    return Frame(function, f"/env/site-packages/{short_file}", 1, short_file)


def own(function, line):
    return Frame(function, SCRIPT, line, "train.py")


def c10d(function):
    return library("torch/distributed/distributed_c10d.py", function)


SYNCHRONIZE = library("torch/cuda/streams.py", "synchronize")
FETCH = library("deepspeed/runtime/zero/partitioned_param_coordinator.py", "fetch_sub_module")
MODULE_CALL = library("torch/nn/modules/module.py", "_call_impl")


def tensor(*shape, dtype="float32"):
    return Value("tensor", "Tensor", shape=list(shape), dtype=dtype)


def recorded(name):
    return fileformat.decode((SNAPSHOTS / f"{name}.json").read_bytes())


def report_of(snapshot):
    return json.loads(as_json.render(diagnose(snapshot)))


def job(*stacks, seconds=2.0, spinning=(), cuda=False, **sample_fields):
    """One rank for each stack, at rest in it for `seconds`."""
    snapshot = Snapshot([], len(stacks))
    for number, frames in enumerate(stacks):
        snapshot.stacks[key := stack_key(frames)] = list(frames)
        spins = cuda or number in spinning
        samples = [
            Sample(
                time, "SR"[spins], cpu_seconds=time * spins, threads=[Thread(key, "MainThread", True)], **sample_fields
            )
            for time in (0.0, seconds / 2, seconds)
        ]
        snapshot.ranks.append(Rank(str(number), number, "node", 100 + number, uses_cuda=cuda, samples=samples))
    return snapshot


def divergence(source, paths, skipped, skipping_locals, running_locals):
    """Two GPU ranks about to run `head` of a one-class model. Rank 1 got there without the modules in `skipped`.

    The modules run in the order of `paths`. The line that calls `head` must have "self.head" on it.
    """
    lines = textwrap.dedent(source).strip("\n").split("\n")
    starts = [number for number, text in enumerate(lines, 1) if text.startswith("def ")]
    modules = [Module("", "Net")]
    for path in paths:
        parent = next(index for index, module in enumerate(modules) if module.path == path.rpartition(".")[0])
        is_list = any(other.startswith(f"{path}.") for other in paths)
        modules.append(Module(path, "ModuleList" if is_list else "Linear", parent, 0 if is_list else 16))
    order = [index for index, module in enumerate(modules) if module.type != "ModuleList"]
    index_of = {module.path: index for index, module in enumerate(modules)}
    left_out = [index_of[path] for path in skipped]
    head_line = max(number for number, text in enumerate(lines, 1) if "self.head" in text)
    snapshot = job(*[[SYNCHRONIZE, FETCH, MODULE_CALL, own("forward", head_line), MODULE_CALL]] * 2, cuda=True)
    entering = index_of["head"]
    for rank, variables in zip(snapshot.ranks, (running_locals, skipping_locals), strict=True):
        ran = [index for index in order[: order.index(entering)] if rank.rank == 0 or index not in left_out]
        pending = [int(index in ran and index != 0) for index in range(len(modules))]
        trace, known = ("complete", order + order[:1] + order[:0:-1]) if rank.rank == 0 else ("invalid", [])
        rank.zero3 = [Zero3State("net", trace, known, len(ran), entering, True, 3, 3, pending)]
        rank.samples[-1].threads[0].locals = {3: {"self": Value("module", "Net", path=""), **variables}}
    methods = {lines[start - 1][4:].partition("(")[0]: Method(SCRIPT, start) for start in starts}
    snapshot.models = {"net": Model(modules, {"Net": methods})}
    ends = [*starts[1:], len(lines) + 1]
    blocks = {start: "\n".join(lines[start - 1 : end - 1]) for start, end in zip(starts, ends, strict=True)}
    snapshot.sources = {SCRIPT: SourceFile(blocks)}
    return snapshot
