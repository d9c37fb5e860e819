"""The host's NVIDIA cards, and which of them a process uses."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hangdoc.collect.discovery.markers import markers, number
from hangdoc.collect.system import procfs

# A folder for each card, named by its address. Listing them asks nothing of a card.
ADDRESSES = "/proc/driver/nvidia/gpus"


@dataclass(frozen=True)
class Card:
    index: int  # as nvidia-smi counts
    name: str
    uuid: str
    address: str  # on the PCI bus, as /sys writes it


@dataclass(frozen=True)
class Seen:
    """A card as NVML shows it now. Of a lost one it shows nothing."""

    card: Card
    handle: Any = None
    file: str | None = None  # its name in /dev
    users: list[int] | None = None


def answer(nvml: Any, question: Callable[..., Any], *arguments: object) -> Any:
    try:
        return question(*arguments)
    except nvml.NVMLError:
        return None


def text(said: str | bytes | None) -> str:
    return said.decode(errors="replace") if isinstance(said, bytes) else said or ""


def describe(nvml: Any, index: int, handle: Any) -> Card:
    name, uuid = (text(answer(nvml, ask, handle)) for ask in (nvml.nvmlDeviceGetName, nvml.nvmlDeviceGetUUID))
    bus = answer(nvml, nvml.nvmlDeviceGetPciInfo, handle)
    return Card(index, name, uuid, f"{bus.domain:04x}:{bus.bus:02x}:{bus.device:02x}.0" if bus else "")


def listed(nvml: Any) -> list[Seen]:
    found = []
    for index in range(answer(nvml, nvml.nvmlDeviceGetCount) or 0):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError_NoPermission:  # another job's; CUDA does not count it either
            continue
        except nvml.NVMLError:
            found.append(Seen(Card(index, "", "", "")))
            continue
        minor = answer(nvml, nvml.nvmlDeviceGetMinorNumber, handle)
        users = answer(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        pids = None if users is None else [user.pid for user in users]
        found.append(Seen(describe(nvml, index, handle), handle, None if minor is None else f"nvidia{minor}", pids))
    lost = [position for position, each in enumerate(found) if not each.card.address]
    left = sorted(set(_addresses()) - {each.card.address for each in found}) if lost else []
    for position, address in zip(lost, left, strict=True) if len(lost) == len(left) else ():
        found[position] = replace(found[position], card=replace(found[position].card, address=address))
    return found


def without_nvml(mapped: set[str]) -> list[Seen]:
    """Only for a process that maps them all, since a cgroup may give it any few."""
    addresses = _addresses()
    has_all = len(addresses) == len(_files(mapped))
    return [Seen(Card(index, "", "", address)) for index, address in enumerate(addresses) if has_all]


def _addresses() -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(ADDRESSES))
    return []


def _files(mapped: set[str]) -> set[str]:
    return {name for name in mapped if re.fullmatch(r"nvidia\d+", name)}


def of_process(cards: list[Seen], pid: int, mapped: set[str]) -> tuple[list[Seen], bool]:
    """And whether that is certain. A process may map every card that it can see, and not only its own."""
    if own := [each for each in cards if pid in (each.users or ())]:
        return own, True
    unexplained = _files(mapped) - {each.file for each in cards}
    possible = [each for each in cards if each.file in mapped or (each.file is None and unexplained)]
    # In a container NVML may list the host's PIDs. If they are ours, a card that does not list the process is not its.
    if any(procfs.read_stat(user) for each in cards for user in each.users or ()):
        possible = [each for each in possible if each.users is None]
    if len(possible) < 2:
        return possible, True
    chosen = by_local_rank(cards, pid)
    return [each for each in possible if each is chosen] or possible, False


def by_local_rank(cards: list[Seen], pid: int, further: int = 0) -> Seen | None:
    """The card that launchers and frameworks give that rank by default, or one that many ranks further on."""
    given = procfs.environment(pid) or {}
    local = next((number(given, marker.family.local_rank) for marker in markers(given)), None)
    shown = visible([each.card for each in cards], given) or []
    if local is None or not 0 <= local + further < len(shown):
        return None
    return next(each for each in cards if each.card is shown[local + further])


def visible(cards: list[Card], environment: Mapping[str, str]) -> list[Card] | None:
    """None if numbers are given for unlike cards: CUDA then counts the fastest first, and NVML does not."""
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    in_order = (
        len({card.name for card in cards if card.name}) < 2 or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    )
    entries = [entry.strip() for entry in listed.split(",")]
    chosen: list[Card] = []
    for entry in entries:
        if entry.isascii() and entry.isdecimal() and len(entry) < 6:
            if not in_order and len(entries) > 1:
                return None
            named = cards[int(entry) : int(entry) + 1]
        else:
            named = [card for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry)]
        if len(named) != 1 or named[0] in chosen:  # CUDA stops at the first that it cannot use
            break
        chosen += named
    return chosen
