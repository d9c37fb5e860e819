"""A rank's GPUs, and what the driver has reported of them. A fault here need not be the card's, or the cause."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

FaultKind = Literal[
    "xid",  # a line in the kernel's log
    "lost", "mute", "reset", "ecc", "remap", "link",  # from NVML
    "cuda-ecc", "cuda-link",  # errors that CUDA gave the rank
]  # fmt: skip
CUDA_ERRORS: dict[FaultKind, str] = {"cuda-ecc": "uncorrectable ecc error", "cuda-link": "uncorrectable nvlink error"}


class GpuLoad(Struct):
    """Shares of the driver's last sample period. On a card with other users, they are the rank's own."""

    kernel_percent: int  # a kernel ran, which may be one that spins
    memory_percent: int  # the GPU's memory was read or written
    least_kernel_percent: int = 0  # of the idlest of the rank's GPUs; the others are of the busiest


class Fault(Struct, frozen=True, omit_defaults=True):
    kind: FaultKind
    xid: int | None = None
    time: float | None = None  # as Sample.time. None if it was there at the first look, and may be older than the job.
    is_own: bool | None = None  # whether an Xid names the rank's process or another; None where that cannot be told


class Device(Struct, omit_defaults=True):
    index: int | None = None  # as nvidia-smi counts
    address: str = ""  # on the PCI bus, as /sys writes it
    is_certain: bool = False  # that the rank uses it. Else its local rank points there, or it is one of several.
    faults: list[Fault] = []


class LoggedFault(Struct, omit_defaults=True):
    """The last of its kind in a file, for one card or rank."""

    fault: Fault
    line: int
    address: str = ""
    rank: int | None = None
    index: int | None = None  # of the card, as nvidia-smi counts
