"""The PCI tree, as /sys shows it. A device is its folder, which lies inside those of the bridges above it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_HEADER_BYTES = 64  # all that a user who is not root gets
_EXTENDED = 0x100
_ACS, _ACS_CONTROL = 0x000D, 6
_REDIRECTS = 0x04 | 0x08  # of requests and of completions


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def device(root: Path, address: str) -> Path | None:
    link = root / "sys/bus/pci/devices" / address
    return link.resolve() if os.path.exists(link) else None


def nvidia_gpus(root: Path) -> list[Path]:
    """A container sees all of its host's."""
    devices = _entries(root / "sys/bus/pci/devices")
    ours = [each for each in devices if _text(each / "vendor") == _NVIDIA]
    return [each.resolve() for each in ours if _text(each / "class").startswith(_DISPLAY_CLASS)]


def rdma_cards(root: Path) -> list[Path]:
    """InfiniBand, RoCE and EFA, if this machine or container can open any."""
    if not _entries(root / "dev/infiniband"):
        return []
    return [(each / "device").resolve() for each in _entries(root / "sys/class/infiniband")]


def bridges_above(device: Path) -> list[Path]:
    """From its root port down."""
    return [folder for folder in reversed(device.parents) if _ADDRESS.fullmatch(folder.name)]


def redirects(bridge: Path) -> bool | None:
    """Whether its ACS sends traffic between peers up to the CPU. None where its registers may not be read."""
    try:
        return acs_redirects((bridge / "config").read_bytes())
    except OSError:
        return None


def acs_redirects(config: bytes) -> bool | None:
    if len(config) <= _HEADER_BYTES:
        return None
    offset, seen = _EXTENDED, set()
    while _EXTENDED <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header == 0xFFFFFFFF:  # the device does not answer
            return None
        if header & 0xFFFF == _ACS:
            return bool(config[offset + _ACS_CONTROL] & _REDIRECTS)
        offset = header >> 20 & 0xFFC
    return False


def iommu(device: Path) -> Literal["off", "passthrough", "translates"] | None:
    group = device / "iommu_group"
    if not os.path.lexists(group):
        return "off"
    kind = _text(group / "type")
    return "passthrough" if kind == "identity" else "translates" if kind.startswith("DMA") else None


def is_virtual(root: Path) -> bool:
    return re.search(r"^flags\s*:.*\bhypervisor\b", _text(root / "proc/cpuinfo"), re.MULTILINE) is not None
