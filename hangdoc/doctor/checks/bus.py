"""ACS and the IOMMU, which can swallow direct copies on the PCIe bus. They count only where such copies would go."""

from __future__ import annotations

import itertools
from pathlib import Path

from hangdoc.doctor import pci
from hangdoc.doctor.checks.peer_to_peer import PROBE, avoid
from hangdoc.doctor.machine import Machine
from hangdoc.doctor.result import Check, Remedy, some

Pair = tuple[Path, Path]

_ON_THE_HOST = "This is a virtual machine: {} of its host cannot be seen from here."


def _pairs_over_pcie(machine: Machine) -> list[Pair] | Check:
    """Or the answer, where there is nothing to look at."""
    if answer := machine.without_gpu_pairs():
        return answer
    gpus = machine.gpus
    if not (cards := gpus.pairs("pcie") + gpus.pairs("unknown")):
        return Check("n/a", "The GPUs do not copy to each other over PCIe.")
    if limit := machine.settings.peer_to_peer_limit:
        return Check("n/a", f"With {machine.settings.told(limit)}, NCCL makes no direct copies over PCIe.")
    found = [(pci.device(machine.root, a.address), pci.device(machine.root, b.address)) for a, b in cards]
    # A real card has a root port above it. A sandbox may make up a tree without.
    pairs = [(a, b) for a, b in found if a and b and pci.bridges_above(a) and pci.bridges_above(b)]
    if len(pairs) < len(cards) and not pci.is_virtual(machine.root):
        return Check("unknown", "/sys does not show where the GPUs are on the bus.", remedies=[PROBE])
    return pairs


def iommu(machine: Machine) -> Check:
    if isinstance(pairs := _pairs_over_pcie(machine), Check):
        return pairs
    if pci.is_virtual(machine.root):
        return Check("unknown", _ON_THE_HOST.format("the IOMMU"), remedies=[PROBE])
    modes = {device.name: pci.iommu(device) for pair in pairs for device in pair}
    if translated := [name for name, mode in modes.items() if mode == "translates"]:
        lasting = Remedy(
            "Add iommu=pt to the kernel's command line, or turn off VT-d or AMD-Vi in the BIOS.",
            cost="root, a reboot, and less isolation between devices.",
        )
        detail = "On many machines their direct copies then vanish, and the first collective hangs."
        summary = f"The IOMMU translates the addresses of the GPUs at {some(translated)}."
        return Check("warn", summary, [detail], [PROBE, avoid(machine), lasting])
    if None in modes.values():
        return Check("unknown", "The IOMMU is on, and /sys does not say in which mode.", remedies=[PROBE])
    return Check("ok", "It is off." if set(modes.values()) == {"off"} else "It passes the GPUs' addresses through.")


def acs(machine: Machine) -> Check:
    pairs = _pairs_over_pcie(machine)
    between_gpus = [] if isinstance(pairs, Check) else _bridges_between(pairs)
    cards = filter(None, (pci.device(machine.root, card.address) for card in machine.gpus.cards))
    beside = [pair for pair in itertools.product(cards, machine.rdma_cards) if _share_a_switch(*pair)]
    if isinstance(pairs, Check) and not beside:
        return pairs
    if pci.is_virtual(machine.root):
        return Check("unknown", _ON_THE_HOST.format("the PCIe switches"), remedies=[PROBE] * (not beside))
    if not (bridges := list(dict.fromkeys(between_gpus + _bridges_between(beside)))):
        return Check("ok", "No PCIe switch lies between the GPUs, so it has nothing to divert.")
    states = {bridge: pci.redirects(bridge) for bridge in bridges}
    if diverting := [bridge for bridge, state in states.items() if state]:
        return _diverted(machine, [bridge.name for bridge in diverting], not set(diverting).isdisjoint(between_gpus))
    if None in states.values():
        look = Remedy("As root on the host, look for ports with ReqRedir+.", ("sudo lspci -vvv | grep ACSCtl",))
        summary = "Only root on the host can read the PCIe ports' settings."
        return Check("unknown", summary, [], [PROBE] * bool(between_gpus) + [look])
    return Check("ok", f"It diverts nothing on the {len(bridges)} PCIe ports that direct copies pass.")


def _diverted(machine: Machine, ports: list[str], between_gpus: bool) -> Check:
    peers = "the GPUs" if between_gpus else "GPUs and network cards"
    summary = f"ACS sends traffic between {peers} up to the CPU, at {some(ports)}."
    rows = [" ".join(ports[start : start + 4]) for start in range(0, len(ports), 4)]
    loop = " \\\n    ".join(rows)
    off = Remedy(
        "Turn ACS off in the BIOS, or like this until the next boot. Not while a job runs, or on a host of virtual "
        "machines.",
        (*f"for port in {loop}; do".split("\n"), "  sudo setpci -s $port ECAP_ACS+0x6.w=0000", "done"),
        "root, and less isolation between devices.",
    )
    detail = "That slows direct copies, and on some machines hangs them."
    return Check("warn", summary, [detail], [PROBE, avoid(machine), off] if between_gpus else [off])


def _share_a_switch(one: Path, other: Path) -> bool:
    return not set(pci.bridges_above(one)).isdisjoint(pci.bridges_above(other))


def _bridges_between(pairs: list[Pair]) -> list[Path]:
    """Between two root ports traffic passes the CPU anyway. There ACS adds only the IOMMU, if that translates."""
    found: set[Path] = set()
    for one, other in pairs:
        if _share_a_switch(one, other) or "translates" in (pci.iommu(one), pci.iommu(other)):
            found |= set(pci.bridges_above(one)) ^ set(pci.bridges_above(other))
    return sorted(found)
