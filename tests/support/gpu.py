"""A pretended GPU: a library in NVML's place, which the real bindings load, and ranks that spin as CUDA's do."""

import os
import subprocess
from contextlib import contextmanager

from tests.support.machine import program

_LIBRARY = r"""
#include <stdio.h>
#include <stdlib.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
/* Card 0 is someone else's and always busy, card 1 is the job's, and card 2 refuses. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return index == 2 ? 4 : 0; }
int nvmlDeviceGetMinorNumber(long card, unsigned *minor) { *minor = card - 1; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, void *users) { *count = 0; return 0; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *rates) {
    if (card == 1) { rates[0] = rates[1] = 99; return 0; }
    FILE *load = fopen(getenv("GPU_LOAD"), "r");
    int fields = fscanf(load, "%u %u", rates, rates + 1);
    fclose(load);
    return fields == 2 ? 0 : 999;
}
"""


class Gpu:
    WAIT = """
        import mmap, torch.cuda
        card = mmap.mmap(os.open("dev/nvidia1", os.O_RDWR), 1)
        print("on the GPU")
        torch.cuda.synchronize()
    """

    def __init__(self, folder):
        self._load = folder / "load"
        self.env = {"LD_LIBRARY_PATH": str(folder), "GPU_LOAD": str(self._load)}

    def set_load(self, kernel_percent, memory_percent):
        (draft := self._load.with_suffix(".new")).write_text(f"{kernel_percent} {memory_percent}")
        draft.replace(self._load)

    def wedge(self):
        os.mkfifo(self._load)


@contextmanager
def pretend_gpu(folder):
    compiler = [program("gcc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", "-xc", "-"]
    subprocess.run(compiler, input=_LIBRARY, text=True, check=True)
    files = {
        "dev/nvidia1": "x",
        "torch/__init__.py": "",
        "torch/cuda/__init__.py": "def synchronize():\n    while True: pass\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    yield Gpu(folder)
