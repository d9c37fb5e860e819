"""CUDA's events and streams, for the frameworks that wait on them. A rank rests in torch.cuda's own frames.

Every stream that Python makes is the compute stream.
"""

import contextlib
import functools
import sys
import types

import torch

from pretend_cuda import imports

_CYCLES_A_SECOND = 1_900_000_000


def _nothing(*_, **__):
    pass


def _event_class(native):
    class Base(torch._C._CudaEventBase):
        position = 0
        __init__ = _nothing
        synchronize = property(lambda self: functools.partial(native.wait_for, self.position))

        def __new__(cls, **_):
            return object.__new__(cls)

        def query(self):
            return native.has_reached(self.position)

    class Event(torch.cuda.Event, Base):
        wait, __repr__ = _nothing, object.__repr__

        def record(self, stream=None):
            self.position = native.position()

    return Event


def _stream_class(native, event_class):
    class Base(torch._C._CudaStreamBase):
        __init__ = _nothing
        synchronize = native.wait_for_the_stream

    class Stream(torch.cuda.Stream, Base):
        wait_stream = wait_event = _nothing
        __eq__, __hash__, __repr__ = object.__eq__, object.__hash__, object.__repr__

        def __new__(cls, *_, **__):
            return object.__new__(cls)

        def record_event(self, event=None):
            (event := event or event_class()).record()
            return event

    return Stream


def _synchronize(native):
    """torch.cuda.synchronize(), among names that need no driver."""
    stand_in = types.SimpleNamespace(
        cuda=types.SimpleNamespace(device=contextlib.nullcontext),
        _C=types.SimpleNamespace(_cuda_synchronize=native.wait_for_the_device),
    )
    names = {"__name__": "torch.cuda", "_lazy_init": _nothing, "torch": stand_in}
    return types.FunctionType(torch.cuda.synchronize.__code__, names, argdefs=(None,))


def _current_device(real=torch.cuda.current_device):
    """Libraries must see no card. But the job's own `device=torch.cuda.current_device()` has to work."""
    return real() if "-packages/" in sys._getframe(1).f_code.co_filename else torch.device("cpu")


def offer(native):
    event_class = _event_class(native)
    stream_class = _stream_class(native, event_class)
    stream = stream_class()
    torch.cpu.Event = event_class  # FSDP's limit on gathers
    torch.cpu.synchronize, torch.cuda.synchronize = _synchronize(native), _synchronize(native)  # Dynamo needs two
    torch._C._cuda_sleep = functools.partial(native.sleep, _CYCLES_A_SECOND)
    torch.Tensor.record_stream = _nothing
    torch.cuda.current_device = _current_device

    def to_deepspeed(module):
        accelerator = module.CPU_Accelerator
        accelerator.is_synchronized_device, accelerator.use_host_timers = lambda _: False, lambda _: True
        accelerator.Event, accelerator.Stream = event_class, stream_class
        accelerator.current_stream = accelerator.default_stream = lambda *_: stream
        accelerator.synchronize = staticmethod(torch.cuda.synchronize)

    imports.after("deepspeed.accelerator.cpu_accelerator", to_deepspeed)
