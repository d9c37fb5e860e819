"""What several checks need to know."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hangdoc.doctor import pci
from hangdoc.doctor.gpus import Gpus
from hangdoc.doctor.result import Check
from hangdoc.doctor.settings import Settings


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
