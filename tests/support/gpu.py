"""A pretended GPU: a library in NVML's place, which the real bindings load, and ranks that spin as CUDA's do."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.support.machine import program

# Each answer is a line of numbers in the file $GPU_STATE/CARD.QUESTION. Without the file, it is not supported.
_LIBRARY = r"""
#include <stdio.h>
#include <stdlib.h>
static long long n[64];
static int numbers(long card, const char *question) {
    char path[4096];
    int count = 0;
    sprintf(path, "%s/%ld.%s", getenv("GPU_STATE"), card - 1, question);
    FILE *file = fopen(path, "r");
    if (!file) return -1;
    while (fscanf(file, "%lld", n + count) == 1) count++;
    fclose(file);
    return count;
}
#define ASK(question) int count = numbers(card, question); if (count < 0) return 3;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 5; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) {
    *card = index + 1;
    return numbers(*card, "error") > 0 ? n[0] : 0;
}
int nvmlDeviceGetMinorNumber(long card, unsigned *minor) { *minor = card - 1; return 0; }
int nvmlDeviceGetPciInfo_v3(long card, unsigned *bus) { bus[4] = bus[6] = 0; bus[5] = card + 9; return 0; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *rates) {
    ASK("load") rates[0] = n[0]; rates[1] = n[1]; return 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *size, unsigned (*users)[6]) {
    ASK("users")
    if ((*size = count) && !users) return 7;
    for (int at = 0; at < count; at++) users[at][0] = n[at];
    return 0;
}
struct sample { unsigned pid; long long time; unsigned kernel, memory, encoder, decoder; };
int nvmlDeviceGetProcessUtilization(long card, struct sample *samples, unsigned *size, long long since) {
    ASK("shares")
    if (!(*size = count / 3)) return 6;
    if (!samples) return 7;
    for (int at = 0; at < count; at += 3) samples[at / 3] = (struct sample){n[at], since + at, n[at + 1], n[at + 2]};
    return 0;
}
int nvmlDeviceGetTotalEccErrors(long card, int uncorrected, int lifelong, long long *errors) {
    ASK("ecc") *errors = uncorrected && !lifelong ? n[0] : 77; return 0;
}
int nvmlDeviceGetClockInfo(long card, int kind, unsigned *clock) { ASK("clock") *clock = n[0]; return kind != 1; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long card, long long *bits) { ASK("throttle") *bits = n[0]; return 0; }
int nvmlDeviceGetRemappedRows(long card, void *a, void *b, void *pending, unsigned *failed) {
    ASK("remap") *failed = n[0]; return 0;
}
int nvmlDeviceGetNvLinkState(long card, unsigned link, unsigned *up) {
    ASK("links") *up = n[link]; return link < count ? 0 : 2;
}
int nvmlDeviceGetFieldValues(long card, int fields, unsigned *field) {
    ASK("recovery") field[7] = field[0] == 230 ? 0 : 3; field[8] = n[0]; return 0;
}
"""
# The product has no switch for these paths.
_WITH_PATHS = """
import os
from hangdoc.collect.gpu import cards, kernel_log
kernel_log.PATH, cards.ADDRESSES = (f"{os.environ['GPU_STATE']}/{name}" for name in ("kmsg", "gpus"))
"""
LOST, FORBIDDEN = 15, 4


def address(card):
    return f"0000:{card + 10:02x}:00.0"


class Gpu:
    """Of five cards, the first is someone else's and always busy, and the last is forbidden. WAIT takes the second."""

    WAIT = """
        import mmap, torch.cuda
        card = mmap.mmap(os.open("dev/nvidia1", os.O_RDWR), 1)
        print("on the GPU")
        torch.cuda.synchronize()
    """

    def __init__(self, folder):
        self._state = folder / "state"
        self.env = {"LD_LIBRARY_PATH": str(folder), "GPU_STATE": str(self._state)}
        for card in range(4):
            (self._state / "gpus" / address(card)).mkdir(parents=True)
            self.set(card, users=[])
        self.set(0, load=[99, 99])
        self.set(4, error=[FORBIDDEN])

    def set(self, card, **answers):
        for question, numbers in answers.items():
            (draft := self._state / "draft").write_text(" ".join(map(str, numbers)))
            draft.replace(self._state / f"{card}.{question}")

    def set_load(self, kernel_percent, memory_percent):
        self.set(1, load=[kernel_percent, memory_percent])

    def wedge(self):
        os.mkfifo(self._state / "1.load")

    def log_xid(self, card, number, rest="", ago=0.0, priority=4):
        line = f"NVRM: Xid (PCI:{address(card)[:-2]}): {number}, {rest}"
        with open(self._state / "kmsg", "a") as log:
            log.write(f"{priority},900,{int((time.monotonic() - ago) * 1e6)},-;{line}\n SUBSYSTEM=pci\n")

    def python(self, code, *arguments):
        """Runs code where hangdoc's modules see these cards and this kernel's log."""
        command = [sys.executable, "-c", _WITH_PATHS + code, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, timeout=120)
        assert done.stdout, done.stderr
        return done.stdout

    def hangdoc(self, *arguments):
        return self.python("from hangdoc.cli import main; main()", *arguments)


@contextmanager
def pretend_gpu(folder):
    compiler = [program("gcc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", "-xc", "-"]
    subprocess.run(compiler, input=_LIBRARY, text=True, check=True)
    files = {
        **{f"dev/nvidia{card}": "x" for card in range(4)},
        "torch/__init__.py": "",
        "torch/cuda/__init__.py": "def synchronize():\n    while True: pass\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    yield Gpu(folder)
