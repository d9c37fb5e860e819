"""Loaded at the start of this environment's Python, so that the framework runs on the CPU build of torch."""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

# The native parts of these two need a CUDA build. Pictures need only torchvision's Python, and no job has sound.
for name in ("torchvision._meta_registrations", "torchaudio"):
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__spec__ = ModuleSpec(name, None)


def exec_module(loader, module, usual=SourceFileLoader.exec_module):
    usual(loader, module)
    if module.__name__ == "deepspeed.comm.torch":
        module.build_shm_op = lambda: None  # gloo does the work of this op, which takes a minute to compile


SourceFileLoader.exec_module = exec_module
