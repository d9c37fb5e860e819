"""The recorder's hooks, in stand-ins for torch and DeepSpeed that have just the parts that it touches."""

import sys
from contextlib import contextmanager

import pytest

from hangdoc.agent import wire
from hangdoc.collect.agent import rings
from hangdoc.collect.system import agents
from tests.support import machine
from tests.support.agent import with_agent
from tests.support.jobs import started

pytestmark = [pytest.mark.live, pytest.mark.light]
FRAMEWORKS = {
    "torch/__init__.py": """if 1:
        class Size(tuple):
            def numel(self): return self[0] * self[1]
        class Tensor:
            shape, dtype = Size([2, 3]), "torch.float32"
        class Module:
            def __init__(self, **children): self._modules = children
            def __getattr__(self, name): return self._modules[name]
            def _call_impl(self, *args, **kwargs):
                Module.offload.pre_forward(self)
                return self.forward(*args, **kwargs)
            __call__ = _call_impl
            def forward(self): pass
        def on_a_dead_worker(*_): raise RuntimeError("worker died")
    """,
    "torch/distributed/distributed_c10d.py": """if 1:
        class ProcessGroup:
            def rank(self): return 0
        class GroupMember:
            WORLD = ProcessGroup()
        class _world:
            pg_names, pg_group_ranks = {GroupMember.WORLD: "0"}, {GroupMember.WORLD: [0, 1]}
        def _check_valid_timeout(timeout): pass
        def init_process_group(): _check_valid_timeout(None)
        def _rank_not_in_group(group): pass
        def all_reduce(tensor, group=None): _rank_not_in_group(group)
    """,
    "deepspeed/__init__.py": "",
    "deepspeed/comm/comm.py": """if 1:
        from torch.distributed.distributed_c10d import all_reduce
        def beneath(depth, tensor): return beneath(depth - 1, tensor) if depth > 1 else all_reduce(tensor)
    """,
    "deepspeed/runtime/zero/partitioned_param_coordinator.py": """if 1:
        class PartitionedParameterCoordinator:
            def trace_prologue(self, sub_module): pass
        class Offload:
            def __init__(self, module): self.module = module
            def pre_forward(self, module): PartitionedParameterCoordinator().trace_prologue(module)
            def pre_backward(self, module): PartitionedParameterCoordinator().trace_prologue(module)
    """,
}
START = (
    "import os, signal, sys, torch, torch.distributed.distributed_c10d as dist;"
    "from deepspeed.comm.comm import beneath;"
    "from deepspeed.runtime.zero.partitioned_param_coordinator import Offload\n"
)


@contextmanager
def job_at_its_end(folder, script, python=sys.executable, changes=()):
    for name, text in FRAMEWORKS.items():
        for old, new in changes:
            text = text.replace(old, new)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "job.py").write_text(f"{START}{script}\nprint('the end', flush=True); input()")
    with started([python, "-X", "dev", "job.py"], folder, with_agent(folder)) as job:
        job.wait_for("the end\n", seconds=30)
        yield job


def recorded(job, folder, kind):
    """Each such record, with the comment on its line."""
    lines = ["", *(folder / "job.py").read_text().splitlines()]
    records = rings.read(agents.find(job.pid)).records
    return [(each, lines[each.line].partition("# ")[2]) for each in records if each.kind == kind]


@pytest.mark.parametrize("version", machine.JOB_PYTHONS)
def test_a_module_has_the_line_that_called_it_this_time(version, tmp_path):
    script = """
def helper(module):
    module()  # helper
class Net(torch.Module):
    def forward(self, way):
        if way == "a":
            self.leaf()  # a
        elif way == "b":
            self.leaf()  # b
        else:
            helper(self.leaf)
net = Net(leaf=torch.Module())
torch.Module.offload = Offload(net)
for way in "aabbcca":
    net(way)
    for module in (net.leaf, net, net.leaf):
        torch.Module.offload.pre_backward(module)
    net.leaf()  # recomputed
"""
    with job_at_its_end(tmp_path, script, machine.python(version)) as job:
        entered = [(each.number, line) for each, line in recorded(job, tmp_path, wire.FORWARD) if each.name]
        assert entered == list(enumerate(["a", "a", "b", "b", "helper", "helper", "a"], 1))
        assert [each.number for each, _ in recorded(job, tmp_path, wire.BACKWARD)] == list(range(1, 8))
        assert job.log == "the end\n"


def test_a_collective_of_a_sharded_model_has_its_line_if_that_is_near(tmp_path):
    script = """
beneath(20, torch.Tensor())  # before
torch.Module.offload = Offload(net := torch.Module())
net()
for _ in range(2):
    dist.all_reduce(torch.Tensor())  # direct
    beneath(5, torch.Tensor())  # near
    beneath(20, torch.Tensor())  # far
"""
    with job_at_its_end(tmp_path, script) as job:
        calls = [(each.number, each.size, line) for each, line in recorded(job, tmp_path, wire.CALL)]
    assert calls == [(number, 6, line) for number, line in enumerate(["before", *["direct", "near", ""] * 2], 1)]


def test_on_a_python_without_memfd_create_as_condas_are(tmp_path):
    with job_at_its_end(tmp_path, "vars(os).pop('memfd_create', 0); dist.all_reduce(None)  # here") as job:
        assert [line for _, line in recorded(job, tmp_path, wire.CALL)] == ["here"]


def test_a_process_with_no_ranks_variable_listens_once_it_joins(tmp_path):
    with job_at_its_end(tmp_path, "") as job:
        assert agents.find(job.pid) is None
    with job_at_its_end(tmp_path, "dist.init_process_group()") as job:
        assert agents.find(job.pid).thread_id


def test_the_recorder_goes_on_where_no_thread_can_start(tmp_path):
    script = """
import threading
threading.stack_size(1 << 60)
dist.all_reduce(None)
threading.stack_size(0)
dist.all_reduce(None)
dist.init_process_group()
"""
    with job_at_its_end(tmp_path, script) as job:
        assert [each.number for each, _ in recorded(job, tmp_path, wire.CALL)] == [1, 2]
        assert job.log == "the end\n"


def test_what_a_frameworks_signal_handler_raises_inside_the_recorder_reaches_the_job(tmp_path):
    script = """
signal.signal(signal.SIGCHLD, torch.on_a_dead_worker)
try:
    dist.all_reduce(None)
except RuntimeError as error:
    print(error)
"""
    signals = [("def rank(self): return 0", "def rank(self): import signal; signal.raise_signal(signal.SIGCHLD)")]
    with job_at_its_end(tmp_path, script, changes=signals) as job:
        assert job.log == "worker died\nthe end\n"


@pytest.mark.parametrize(
    "changes",
    [
        [("trace_prologue(self, sub_module)", "trace_prologue(self, module, new=1)"), ("(module)", "(module, new=2)")],
        [("_rank_not_in_group(group): pass", "_rank_not_in_group(group, new=1): pass"), ("(group)", "(group, 2)")],
        [("self.module = module", "pass"), ("pg_names", "names"), ("_check_valid_timeout", "_check")],
    ],
    ids=["zero3", "c10d", "state"],
)
def test_hooked_functions_that_have_changed(changes, tmp_path):
    script = "torch.Module.offload = Offload(net := torch.Module()); net(); dist.all_reduce(None); net()"
    with job_at_its_end(tmp_path, script, changes=changes) as job:
        assert job.log == "the end\n"
