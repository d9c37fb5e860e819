"""The timing of CUDA and NCCL for a job on the CPU, modelled on torch's source.

What it imitates:

- Calls and `wait()` return at once. The default group is a `c10d::ProcessGroupNCCL` of the bed's, and a thread works
  through a compute stream and a stream for each communicator. A new group that asks for gloo gets gloo.
- Results are right, however late a peer is. An operator that touches an awaited result runs at once on made-up data,
  and again on that thread in its turn.
- Calls match by order. Those that differ in operation, size, type or root never end. A barrier is an all-reduce of one
  float.
- The host spins, in no frame of the bed's: in a read of a value, `.to(device)`, `torch.save`, a barrier,
  `destroy_process_group`, a communicator's first call, the event and stream waits of DeepSpeed and FSDP1, and after
  1024 queued launches.
- Backward has its own thread, so hooks have none of the caller's frames, and DDP's buckets have none at all.
- The status, Flight Recorder, dump pipe and watchdog are torch's own types, in a `libtorch_cuda.so`, filled as torch
  fills them. The file `time-is-up` in `$TESTBED` makes open calls time out at once.
- NVML has a card for each rank, or `$TESTBED_CARD`. A call that waits shows 100% with idle memory.
- `torch.cuda._sleep(cycles)` is a long kernel, `pretend_cuda.work(seconds)` one with busy memory, and `neighbour.py`
  another user of the card.

Its limits:

- Every tensor is the CPU's, so `reads.py` guesses from the calling file whether a read or a `.to()` would wait.
  `torch.tensor(..., device=...)` never does. All of Python's streams are one.
- An extension that reads memory without an operator, as DeepSpeed's CPU Adam does, can see made-up data. Inductor's
  kernels wait for the device instead.
- The job's own operators do not load the card, and the device stops with a process that is stopped from outside.
- A small send waits for its receive, though NCCL may buffer it. Calls that differ always hang, where NCCL may also
  crash or return wrong data. A dead peer never causes an error.
- There is no RAS, network, proxy thread, CUDA graph, device fault, JSON dump, `TORCH_NCCL_BLOCKING_WAIT` or
  `TORCH_NCCL_ENABLE_TIMING`. The members of the backend's class are not at their real offsets.
"""

import os
from pathlib import Path

from tests.testbed.build import libraries

_PYTHON_PATH = Path(__file__).with_name("path")


def _first_in(variable, entry):
    return os.pathsep.join(filter(None, (str(entry), os.environ.get(variable))))


def for_hangdoc(folder):
    """The variables with which hangdoc sees the cards of the job in this folder."""
    return {
        "TESTBED": str(Path(folder, "testbed").absolute()),
        "LD_LIBRARY_PATH": _first_in("LD_LIBRARY_PATH", libraries()),
    }


def prefix(folder):
    """The same, as the start of a command. It is empty for a job that is not on the test bed."""
    if not Path(folder, "testbed").exists():
        return []
    return ["env", *(f"{name}={value}" for name, value in for_hangdoc(folder).items())]


def environment(folder):
    """The variables that put a job on the test bed, or `hangdoc run` and its job. Each job needs its own folder."""
    for part in ("dev", "messages"):
        Path(folder, "testbed", part).mkdir(parents=True, exist_ok=True)
    own = {
        "TESTBED_LIBRARY": str(libraries() / "libtorch_cuda.so"),
        "PYTHONPATH": _first_in("PYTHONPATH", _PYTHON_PATH),
    }
    return {**for_hangdoc(folder), **own}
