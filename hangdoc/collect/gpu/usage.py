"""Whether a process uses an accelerator, and through NVML, how busy it keeps it."""

from __future__ import annotations

import functools
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from hangdoc.collect.gpu import cards
from hangdoc.collect.system import deadline, procfs
from hangdoc.evidence.profile import Card, Throttle
from hangdoc.evidence.snapshot import GpuLoad

Result = TypeVar("Result")

_SECONDS = 1.0
_RECENT_SECONDS = 2.0  # the driver takes a sample at least once a second
# Ascend, Intel's XPU and WSL, whose devices need not show among the mappings. Intel's also serves mere drawing.
_OPENED_BY = {"/libascend_hal.so": r"davinci\w*", "/libze_intel_gpu.so": r"dri/\w+", "/libdxcore.so": "dxg"}
# NVML's reasons for a lower clock. Not the power cap, which any card at full load meets, nor idleness.
_THROTTLES: dict[int, Throttle] = {0x40: "heat", 0x20: "heat", 0x80: "power-brake", 0x8: "slowdown", 0x2: "setting"}
# Held for as long as a call is in the driver, so that a wedged one costs a single thread.
_in_the_driver = threading.Lock()


def mapped_devices(pid: int) -> set[str]:
    """A CUDA build of torch loads its libraries on any machine. Only a process that uses a GPU holds the device."""
    held = procfs.read(pid, "maps") or ""
    others = [device for driver, device in _OPENED_BY.items() if driver in held]
    held += "\n".join(name for _, name in (procfs.open_files(pid) if others else ()))
    names = "|".join([r"nvidia[\w-]*", "kfd", *others])
    return set(re.findall(f"/dev/({names})", held))


def ask(question: Callable[[Any], Result]) -> Result | None:
    """Of NVML. None without a driver, or if it does not answer."""
    if not _in_the_driver.acquire(timeout=_SECONDS):
        return None

    def in_the_driver() -> Result | None:
        try:
            return None if (nvml := library()) is None else question(nvml)
        finally:
            _in_the_driver.release()

    return deadline.within(_SECONDS, in_the_driver)


@functools.cache
def library() -> Any:
    """NVML, or None. Any call into it can block on a wedged driver."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no driver, or another distribution's module of this name
        return None
    return pynvml


def load(pid: int, devices: set[str]) -> GpuLoad | None:
    return ask(lambda nvml: load_on(nvml, cards.of_process(cards.listed(nvml), pid, devices)[0], pid))


def load_on(nvml: Any, own: list[cards.Seen], pid: int) -> GpuLoad | None:
    """None unless the process's part of each card's load is known."""
    shares = [_share(nvml, each, pid) for each in own]
    if not (known := list(filter(None, shares))) or None in shares:
        return None
    kernels, memory = zip(*known, strict=True)
    return GpuLoad(max(kernels), max(memory), min(kernels))


def pace_of(nvml: Any, own: list[cards.Seen], pid: int) -> Card:
    found = Card(load_on(nvml, own, pid))
    for handle in filter(None, (each.handle for each in own)):
        megahertz = cards.answer(nvml, nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM)
        if megahertz and megahertz <= (found.megahertz or megahertz):
            reasons = cards.answer(nvml, nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
            found.megahertz = megahertz
            found.throttle = next((name for bit, name in _THROTTLES.items() if reasons & bit), None)
    return found


def _share(nvml: Any, seen: cards.Seen, pid: int) -> tuple[int, int] | None:
    rates = seen.handle and cards.answer(nvml, nvml.nvmlDeviceGetUtilizationRates, seen.handle)
    if not rates:  # lost, or in MIG mode, which has no such figures
        return None
    if len(users := seen.users or []) < 2 or not (rates.gpu or rates.memory):
        return rates.gpu, rates.memory
    since = int((time.time() - _RECENT_SECONDS) * 1e6)
    samples = cards.answer(nvml, nvml.nvmlDeviceGetProcessUtilization, seen.handle, since) or []
    # Under MPS the work is its server's. And some drivers fill the list with garbage.
    samples = [each for each in samples if each.pid in users and max(each.smUtil, each.memUtil) <= 100]
    if pid not in users or not samples:
        return None
    own = max((each for each in samples if each.pid == pid), key=lambda each: each.timeStamp, default=None)
    return (own.smUtil, own.memUtil) if own else (0, 0)  # an idle process has no sample
