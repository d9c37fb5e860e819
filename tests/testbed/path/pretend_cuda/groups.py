"""Makes the default group NCCL's, whatever the job asks for. Other groups inherit that, unless they ask for gloo."""

import datetime
import functools
import sys


def make_nccl_the_default(c10d):
    as_given = c10d.Backend.__new__

    def choose(cls, name):
        caller = sys._getframe(1)
        if caller.f_code.co_name != "init_process_group":
            return as_given(cls, name)
        _register(c10d, caller.f_locals["rank"])
        # These two keep gloo's longer timeout, as they do on a GPU.
        return "cpu:nccl" if ":" in name or name == "undefined" else "nccl"

    c10d.Backend.__new__ = choose


@functools.cache
def _register(c10d, rank):
    import torch

    from pretend_cuda import device

    native = device.switched_on(rank)
    c10d.ProcessGroupNCCL = torch.distributed.ProcessGroupNCCL = native.ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    c10d.Backend.backend_capability["nccl"] = ["cpu"]
    torch._C._nccl_version = lambda: 2 << 32 | 29 << 16 | 7  # torch.distributed logs it
    torch._C._nccl_version_suffix = bytes
    torch._C._distributed_c10d._dump_nccl_trace = native.dump
