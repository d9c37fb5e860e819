"""Loads the library, and gives the process its card."""

import functools
import importlib.util
import os
import sys
import types

import torch

from pretend_cuda import reads, streams


def switched_on(rank=0):
    """The library. The card is $TESTBED_CARD, or else the rank's own."""
    if "libtorch_cuda" not in sys.modules:
        spec = importlib.util.spec_from_file_location("libtorch_cuda", os.environ["TESTBED_LIBRARY"])
        native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
        card = os.environ.get("TESTBED_CARD") or os.environ.get("RANK") or max(rank, 0)
        native.switch_on(int(card), reads.caller_reads_from_the_card)
        reads.make_them_wait(native)
        streams.offer(native)
        _move_backward_to_its_thread(native)
        os.kill, os._exit = map(native.catching_up_first, (os.kill, os._exit))
    return sys.modules["libtorch_cuda"]


def _move_backward_to_its_thread(native):
    engine = torch.autograd.Variable._execution_engine
    torch.autograd.Variable._execution_engine = types.SimpleNamespace(
        run_backward=functools.partial(native.on_the_autograd_thread, engine.run_backward),
        queue_callback=engine.queue_callback,
        is_checkpoint_valid=engine.is_checkpoint_valid,
    )
