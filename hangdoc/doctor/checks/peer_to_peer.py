"""Direct copies between GPUs. Their lack is harmless. What hangs is a driver that offers them in vain."""

from __future__ import annotations

import re

from hangdoc.doctor.gpus import Card, Link
from hangdoc.doctor.machine import Machine
from hangdoc.doctor.result import Check, Remedy, some
from hangdoc.evidence.ranges import fold

_GEFORCE = re.compile(r"GeForce RTX ([2-5]0)\d0")
_FIRST_SOUND_DRIVER = (550, 40, 7)  # for the RTX 40 series
_WAYS: dict[Link, str] = {
    "nvlink": "copy directly over NVLink",
    "pcie": "copy directly over PCIe",
    "none": "have no peer-to-peer",
}

PROBE = Remedy(
    "See whether copies between the GPUs work.",
    ("hangdoc doctor --probe",),
    "if they do not, it can freeze the machine, as a job would.",
)


def avoid(machine: Machine) -> Remedy:
    setting = "NCCL_P2P_LEVEL=NVL" if machine.gpus.pairs("nvlink") else "NCCL_P2P_DISABLE=1"
    return Remedy("Keep NCCL's direct copies off the PCIe bus.", (f"export {setting}",), "slower collectives.")


def check(machine: Machine) -> Check:
    if answer := machine.without_gpu_pairs():
        return answer
    gpus, limit = machine.gpus, machine.settings.peer_to_peer_limit
    doubtful = [] if limit else [pair for pair in gpus.pairs("pcie") if any(_GEFORCE.search(c.name) for c in pair)]
    if doubtful:
        return _offered_in_vain(machine, sorted({card for pair in doubtful for card in pair}, key=lambda c: c.index))
    if unknown := gpus.pairs("unknown"):
        pairs = some(f"{one.index}-{other.index}" for one, other in unknown)
        return Check("unknown", f"The driver does not say whether GPUs {pairs} can copy directly.", remedies=[PROBE])
    counts = {way: count for link, way in _WAYS.items() if (count := len(gpus.pairs(link)))}
    if len(counts) == 1:
        summary = f"The driver says that the GPUs {next(iter(counts))}."
    else:
        told = ", ".join(f"{count} {way}" for way, count in counts.items())
        summary = f"The driver says that of {len(gpus.links)} pairs of GPUs, {told}."
    details = ["Without it NCCL goes through host memory, which is slower and sound."] * bool(gpus.pairs("none"))
    if limit == "NCCL_P2P_DISABLE" and gpus.pairs("nvlink"):
        details.append(f"{machine.settings.told(limit)} turns NVLink off too. NCCL_P2P_LEVEL=NVL would keep it.")
    elif limit and gpus.pairs("pcie"):
        details.append(f"{machine.settings.told(limit)} keeps NCCL from copying over PCIe.")
    return Check("ok", summary, details)


def _offered_in_vain(machine: Machine, cards: list[Card]) -> Check:
    driver = machine.gpus.driver
    version = tuple(map(int, re.findall(r"\d+", driver)))
    series = {found[1] for card in cards if (found := _GEFORCE.search(card.name))}
    summary = f"Driver {driver} offers peer-to-peer over PCIe between GPUs {fold(card.index for card in cards)}"
    if "40" in series and version and version < _FIRST_SOUND_DRIVER:
        upgrade = Remedy("Or upgrade the driver to 550.40.07 or later, which does not offer it.")
        return Check("fail", f"{summary}, which RTX 40 cards lack. NCCL hangs on it.", [], [avoid(machine), upgrade])
    detail = "GeForce RTX cards do not support that, unless their driver is patched. NCCL can hang on it."
    return Check("warn", f"{summary}.", [detail], [PROBE, avoid(machine)])
