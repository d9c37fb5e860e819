"""How busy a rank's GPUs are, through NVML."""

from __future__ import annotations

import functools
import re
import threading
from contextlib import suppress
from typing import Any

from hangdoc.collect import deadline, procfs
from hangdoc.evidence.snapshot import GpuLoad

_SECONDS = 1.0
# Held for as long as a call is in the driver, so that a wedged one costs a single thread.
_in_the_driver = threading.Lock()


def mapped_devices(pid: int) -> set[str]:
    """A CUDA build of torch loads its libraries on any machine. Only a process that uses a GPU maps the device."""
    maps = procfs.read(pid, "maps") or ""
    return set(re.findall(r"/dev/(nvidia[\w-]*|kfd)", maps))


def load(pid: int, devices: set[str]) -> GpuLoad | None:
    """None without a driver, or if it does not answer."""
    if not _in_the_driver.acquire(timeout=_SECONDS):
        return None

    def ask() -> GpuLoad | None:
        try:
            return _ask(pid, devices)
        finally:
            _in_the_driver.release()

    return deadline.within(_SECONDS, ask)


@functools.cache
def library() -> Any:
    """NVML, or None. Any call into it can block on a wedged driver."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no driver, or another distribution's module of this name
        return None
    return pynvml


def _ask(pid: int, devices: set[str]) -> GpuLoad | None:
    if (nvml := library()) is None:
        return None
    listed, mapped = [], []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # a card that is not ours, or in MIG mode, which has no such figures
                card = nvml.nvmlDeviceGetHandleByIndex(index)
                rates = nvml.nvmlDeviceGetUtilizationRates(card)
                found = GpuLoad(rates.gpu, rates.memory)
                if f"nvidia{nvml.nvmlDeviceGetMinorNumber(card)}" in devices:
                    mapped.append(found)
                if any(user.pid == pid for user in nvml.nvmlDeviceGetComputeRunningProcesses(card)):
                    listed.append(found)
    # In a container NVML may list the host's PIDs, which are not ours.
    if not (loads := listed or mapped):
        return None
    kernels = [each.kernel_percent for each in loads]
    return GpuLoad(max(kernels), max(each.memory_percent for each in loads), min(kernels))
