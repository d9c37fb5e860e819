"""Which reads and copies wait for the device. Every tensor here is the CPU's, so its user tells where it would be."""

import re
import sys

import torch

from pretend_cuda import imports

# These keep counters, seeds and tables of ranks on the host.
_READS_THE_HOSTS = re.compile(r"/torch/(optim/|utils/data/|random|distributed/(device_mesh|_mesh_layout|tensor/))")
# These call .to(device) on what is there already, which copies nothing.
_MOVES_THE_CARDS = re.compile(
    r"/(deepspeed/|transformers/(models/|loss/|masking)|torch/(?!distributed/distributed_c10d))"
)


def _caller():
    frame = sys._getframe(1).f_back
    return frame.f_code.co_filename if frame else ""


def caller_reads_from_the_card():
    return not _READS_THE_HOSTS.search(_caller())


def make_them_wait(native):
    """Those that read through an operator, as .item() and bool() do, are the library's concern."""

    def reads(tensor, *_, **__):
        return native.awaits(tensor) or not _READS_THE_HOSTS.search(_caller())

    def uploads(tensor, *arguments, device=None, non_blocking=False, **_):
        names_a_device = device is not None or any(isinstance(each, str | torch.device) for each in arguments[:1])
        is_there = tensor.requires_grad or native.awaits(tensor) or _MOVES_THE_CARDS.search(_caller())
        return names_a_device and not non_blocking and not is_there

    for name, waits in {"tolist": reads, "cpu": reads, "numpy": reads, "to": uploads}.items():
        setattr(torch.Tensor, name, native.waiting_first(getattr(torch.Tensor, name), waits))
    for owner, name in ((torch._C.PyTorchFileWriter, "write_record"), (torch.UntypedStorage, "_write_file")):
        setattr(owner, name, native.waiting_first(getattr(owner, name), _always))
    imports.after("torch._inductor.codecache", lambda module: _make_compiled_kernels_wait(native, module))


def _always(*_, **__):
    return True


def _make_compiled_kernels_wait(native, codecache):
    """On a GPU they would not. But they touch memory without an operator, so the device could not run them again."""
    cache = codecache.CppPythonBindingsCodeCache
    start_loading = cache.load_pybinding_async.__func__

    def load_pybinding_async(*arguments, **named):
        kernel = start_loading(*arguments, **named)
        return lambda: native.waiting_first(kernel(), _always)

    cache.load_pybinding_async = classmethod(load_pybinding_async)
