"""A machine for doctor's checks: a tree from fixtures/sysfs/, and constructed answers of the GPUs' driver."""

import itertools
import struct

from hangdoc.doctor import pci, settings
from hangdoc.doctor.gpus import Card, Gpus
from hangdoc.doctor.machine import Machine
from tests.support.jobs import ROOT


def config_space(acs):
    """Error reporting comes first in the list of extended capabilities, as on real ports."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x0001 | 1 << 16 | (0 if acs is None else 0xF24) << 20)
    if acs is not None:
        struct.pack_into("<IHH", space, 0xF24, 0x000D | 1 << 16, 0x005F, acs)
    return bytes(space)


def build(root, name, changes=(), as_root=True):
    text = (ROOT / "fixtures/sysfs" / f"{name}.txt").read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    _, flags, *devices = text.splitlines()
    _write(root / "proc/cpuinfo", f"processor\t: 0\nflags\t\t: {flags.partition(' ')[2]}\n")
    for number, (path, *pairs) in enumerate(map(str.split, devices)):
        files, folder = dict(pair.split("=") for pair in pairs), root / "sys/devices" / path
        _write(folder / "vendor", f"{files['vendor']}\n")
        _write(folder / "class", f"{files['class']}\n")
        space = config_space(int(files["acs"], 16) if "acs" in files else None)
        (folder / "config").write_bytes(space if as_root else space[:64])
        _link(root / "sys/bus/pci/devices" / folder.name, folder)
        if "iommu" in files:
            _write(root / f"sys/kernel/iommu_groups/{number}/type", f"{files['iommu']}\n")
            _link(folder / "iommu_group", root / f"sys/kernel/iommu_groups/{number}")
        if "rdma" in files:
            _link(root / "sys/class/infiniband" / files["rdma"] / "device", folder)
            _write(root / "dev/infiniband/uverbs0", "")


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def machine(root, link="pcie", card="NVIDIA RTX A6000", driver="570.86.15", **variables):
    """With every GPU of the tree, or with no driver if `link` is None."""
    devices = pci.nvidia_gpus(root) if link else []
    cards = [Card(index, card, f"GPU-{index}", device.name) for index, device in enumerate(devices)]
    gpus = Gpus(cards, dict.fromkeys(itertools.combinations(cards, 2), link), driver)
    return Machine(root, settings.read({"HOME": str(root), **variables}, root), gpus)
