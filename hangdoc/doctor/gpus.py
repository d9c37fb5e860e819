"""The NVIDIA GPUs that a job started from here would get. NVML only asks the driver, and puts nothing on a card."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hangdoc.collect.gpu import usage
from hangdoc.collect.gpu.cards import Card as Card
from hangdoc.collect.gpu.cards import answer, describe, text, visible
from hangdoc.collect.system import deadline

Link = Literal["nvlink", "pcie", "none", "unknown"]

NO_ANSWER = "the driver does not answer"
_SECONDS = 20.0  # without persistence mode, the driver first wakes every card
# pynvml's own name for the first of these is a tuple.
_READ, _WRITE, _NVLINK = 0, 1, 2
_OFFERED, _NOT_KNOWN = 0, 6
# A desktop and the driver's reserve stay below these. They show a job whose processes a container hides from us.
_BUSY_BYTES = 2 * 2**30
_BUSY_PERCENT = 30


@dataclass
class Gpus:
    cards: list[Card] = field(default_factory=list)
    links: dict[tuple[Card, Card], Link] = field(default_factory=dict)
    driver: str = ""
    unknown: str = ""  # why they could not be listed, as a sentence
    is_a_guess: bool = False  # CUDA_VISIBLE_DEVICES could mean any of them, so all are listed

    def pairs(self, link: Link) -> list[tuple[Card, Card]]:
        return [pair for pair, found in self.links.items() if found == link]


def read(environment: Mapping[str, str], root: Path) -> Gpus:
    def ask() -> Gpus:
        if (nvml := usage.library()) is None:
            has_a_driver = (root / "dev/nvidiactl").exists()
            return Gpus(unknown="NVIDIA's driver is here, but NVML does not start; see nvidia-smi." * has_a_driver)
        try:
            return _listed(nvml, environment)
        except nvml.NVMLError as error:
            return Gpus(unknown=f"NVIDIA's driver cannot list the GPUs ({error}); see nvidia-smi and dmesg.")

    if environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Gpus()
    return deadline.within(_SECONDS, ask) or Gpus(unknown="NVIDIA's driver does not answer; see dmesg.")


def _listed(nvml: Any, environment: Mapping[str, str]) -> Gpus:
    handles: dict[Card, Any] = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError_NoPermission:  # another job's; CUDA does not count it either
            continue
        nvml.nvmlDeviceGetPciInfo(handle)  # raises for a card that has failed
        handles[describe(nvml, index, handle)] = handle
    chosen = visible(list(handles), environment)
    cards = list(handles) if chosen is None else chosen
    links = {(a, b): _link(nvml, handles[a], handles[b]) for a, b in itertools.combinations(cards, 2)}
    return Gpus(cards, links, text(nvml.nvmlSystemGetDriverVersion()), is_a_guess=chosen is None)


def _link(nvml: Any, one: Any, other: Any) -> Link:
    """NCCL asks the same, and copies directly only where both reading and writing are offered."""
    read, write, nvlink = (
        answer(nvml, nvml.nvmlDeviceGetP2PStatus, one, other, kind) for kind in (_READ, _WRITE, _NVLINK)
    )
    if {read, write} & {None, _NOT_KNOWN}:
        return "unknown"
    if read != _OFFERED or write != _OFFERED:
        return "none"
    return "nvlink" if nvlink == _OFFERED else "pcie"


def in_use(cards: list[Card]) -> dict[Card, str]:
    """With the sign of it. A card that cannot be shown to be idle counts as in use."""
    signs = deadline.within(_SECONDS, lambda: [_use(usage.library(), card) for card in cards])
    told = signs if signs is not None else [NO_ANSWER] * len(cards)
    return {card: sign for card, sign in zip(cards, told, strict=True) if sign}


def _use(nvml: Any, card: Card) -> str:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(card.index)
        if users := nvml.nvmlDeviceGetComputeRunningProcesses(handle):
            return f"process {users[0].pid}"
        if (used := nvml.nvmlDeviceGetMemoryInfo(handle).used) > _BUSY_BYTES:
            return f"{used / 2**30:.0f} GB taken"
        load = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return f"{load}% load" if load >= _BUSY_PERCENT else ""
    except nvml.NVMLError:  # as in MIG mode
        return "its use cannot be read"
