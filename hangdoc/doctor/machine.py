"""What several checks need to know."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hangdoc.collect.system import deadline
from hangdoc.doctor import pci, python
from hangdoc.doctor.gpus import Gpus
from hangdoc.doctor.python import Python
from hangdoc.doctor.result import Check
from hangdoc.doctor.settings import Settings

_READ_SECONDS = 5.0


@dataclass
class Machine:
    root: Path  # of /sys, /dev and /proc
    settings: Settings
    gpus: Gpus
    python: str | None = None  # the job's, if the user named it

    @property
    def has_several_gpus(self) -> bool:
        return len(self.gpus.cards) > 1

    @property
    def rdma_cards(self) -> list[Path]:
        return [] if self.settings.number("NCCL_IB_DISABLE") == 1 else pci.rdma_cards(self.root)

    @cached_property
    def job_python(self) -> Python | None:
        return python.find(self.python, self.settings.environment)

    def torch_file(self, name: str) -> bytes | None:
        """Of the job's torch, which may lie on a file system that does not answer."""
        if self.job_python:
            with suppress(OSError):
                return deadline.within(_READ_SECONDS, (self.job_python.torch / name).read_bytes)
        return None

    def without_gpu_pairs(self) -> Check | None:
        """The answer of any check of the way between GPUs, unless two or more are known."""
        if self.has_several_gpus:
            return None
        if self.gpus.unknown:
            return Check("unknown", self.gpus.unknown)
        if self.gpus.cards:
            return Check("n/a", "A job gets one GPU here.")
        if self.settings.environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return Check("n/a", "CUDA_VISIBLE_DEVICES hides every GPU.")
        if (count := len(pci.nvidia_gpus(self.root))) > 1:
            return Check("unknown", f"The PCI bus has {count} NVIDIA GPUs, but no driver offers one here.")
        if (self.root / "dev/kfd").exists():
            return Check("unknown", "hangdoc cannot check AMD GPUs.")
        return Check("n/a", "A job gets no NVIDIA GPU here.")
