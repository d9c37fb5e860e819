"""Pretended GPUs for the probe: a library in NVML's place, which the real bindings load, and two kinds of NCCL."""

import subprocess
import sys

from tests.support.machine import program

# The file $CARDS has a letter for each: idle, with a Process, with Memory taken, under Load, or Forbidden to us.
_NVML = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static char *cards(void) {
    static char text[16];
    FILE *file = fopen(getenv("CARDS"), "r");
    fgets(text, sizeof text, file);
    fclose(file);
    return text;
}
static int is(long card, char state) { return cards()[card - 1] == state; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "535.104.05"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = strlen(cards()); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return is(*card, 'F') ? 4 : 0; }
int nvmlDeviceGetName(long card, char *text, unsigned size) { strcpy(text, getenv("CARD_NAME")); return 0; }
int nvmlDeviceGetUUID(long card, char *text, unsigned size) { sprintf(text, "GPU-%ld", card - 1); return 0; }
int nvmlDeviceGetPciInfo_v3(long card, unsigned *bus) { bus[4] = 0xabcd; bus[5] = card + 9; bus[6] = 0; return 0; }
int nvmlDeviceGetP2PStatus(long one, long other, int kind, unsigned *status) { *status = kind < 2 ? 0 : 5; return 0; }
int nvmlDeviceGetMemoryInfo(long card, long long *bytes) { bytes[2] = is(card, 'M') ? 9LL << 30 : 1 << 29; return 0; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *rates) { rates[0] = is(card, 'L') ? 99 : 2; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, unsigned *users) {
    *count = is(card, 'P');
    if (*count && !users) return 7;
    if (*count) users[0] = 4121;
    return 0;
}
"""

# No torch and no traffic. $WHEN_BROKEN is run in an all-reduce over a transport that $BROKEN lists.
_TORCH = """
import os, sys, threading, types
__version__ = "0.0"
class Tensor:
    right = True
    def __eq__(self, other): return self
    def __getitem__(self, index): return self
    def all(self): return self
    def item(self): return self.right
    def numel(self): return 2**22
    def element_size(self): return 4
def full(*arguments, **options): return Tensor()
def all_reduce(tensor):
    usable = [way for way in ("P2P", "SHM") if os.environ.get(f"NCCL_{way}_DISABLE") != "1"]
    way = [*usable, "NET"][0]
    with open(os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid())), "w") as log:
        log.write(f"NCCL INFO Channel 00/0 : 0[0] -> 1[1] via {way}/direct")
    with open(f"{os.getpid()}.seen", "w") as seen:
        seen.write(repr(dict(os.environ)))
    if way in os.environ.get("BROKEN", ""):
        exec(os.environ.get("WHEN_BROKEN", "threading.Event().wait()"))
yes = lambda *arguments, **options: True
cuda = types.SimpleNamespace(is_available=lambda: "NO_CUDA" not in os.environ, set_device=yes)
distributed = sys.modules["torch.distributed"] = types.SimpleNamespace(
    is_available=yes, is_nccl_available=yes, FileStore=yes, init_process_group=yes, all_reduce=all_reduce
)
"""

# Real torch, with gloo in NCCL's place. Each rank is on a host of its own, unless peer-to-peer is off.
_ON_GLOO = """#!{python}
import os, runpy, sys
if sys.argv[1] == "-c":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
if "GLOO_SOCKET_IFNAME" not in os.environ:
    enter = {hosts!r}[0 if os.environ.get("NCCL_P2P_DISABLE") == "1" else int(sys.argv[3])]
    os.execve(enter[0], [*enter, *sys.argv], {{**os.environ, "GLOO_SOCKET_IFNAME": "eth0"}})
sys.argv = [sys.argv[1], "gloo", *sys.argv[3:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def nvml(folder):
    compiler = [program("gcc"), "-shared", "-fPIC", "-w", "-o", folder / "libnvidia-ml.so.1", "-xc", "-"]
    subprocess.run(compiler, input=_NVML, text=True, check=True)
    return folder


def cards(library, folder, states, name="NVIDIA L40"):
    (folder / "cards").write_text(states)
    return {"LD_LIBRARY_PATH": str(library), "CARDS": str(folder / "cards"), "CARD_NAME": name}


def python_with_a_pretended_torch(folder):
    """A wrapper that stays the parent of its Python, as `conda run` and `singularity exec` do."""
    (folder / "site/torch").mkdir(parents=True)
    (folder / "site/torch/__init__.py").write_text(_TORCH)
    return _executable(folder / "python", f'#!/bin/sh\nPYTHONPATH="{folder}/site" "{sys.executable}" -S "$@"\n')


def python_with_gloo_for_nccl(folder, network):
    return _executable(folder / "python", _ON_GLOO.format(python=sys.executable, hosts=[network.on(0), network.on(1)]))


def _executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path
