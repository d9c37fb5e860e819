"""Follows a rank's cards, to tell a new fault from an old count, and to know them once the rank or a card is gone."""

from __future__ import annotations

import math
import time
from typing import Any

from msgspec.structs import replace

from hangdoc.collect.gpu import cards, usage
from hangdoc.collect.system import procfs
from hangdoc.evidence.device import Device, Fault, FaultKind
from hangdoc.evidence.profile import Card
from hangdoc.evidence.snapshot import GpuLoad
from hangdoc.readers.faults import Xid

_COUNTS_ARE_FRESH_SECONDS = 10.0
_MOST_LINKS = 18
# Older bindings lack these names.
_RECOVERY_ACTION = 230
_RESETS = (1, 2, 6, 7)  # of the card, its bus or the host. The other actions let running work go on.
_ERRORS: dict[int, FaultKind] = {15: "lost", 16: "reset"}


class Devices:
    def __init__(self, pid: int | None) -> None:
        self._pid = pid
        self._own: dict[int, Device] = {}
        self._counts: dict[tuple[int, FaultKind], int] = {}
        self._faults: dict[tuple[int, FaultKind], Fault] = {}
        self._counted_at = -math.inf
        self._seen: list[cards.Seen] = []  # as of the last sample, where they can be told

    def load(self, pid: int, mapped: set[str]) -> GpuLoad | None:
        def ask(nvml: Any) -> GpuLoad | None:
            own, is_certain = cards.of_process(cards.listed(nvml), pid, mapped)
            self.learn(own, is_certain)
            self._seen = own if is_certain or len(own) == 1 else []
            if time.monotonic() - self._counted_at > _COUNTS_ARE_FRESH_SECONDS:
                self.count(nvml)
            return usage.load_on(nvml, own, pid)

        return usage.ask(ask)

    def card(self, pid: int) -> Card | None:
        return usage.ask(lambda nvml: usage.pace_of(nvml, self._seen, pid)) if self._seen else None

    def learn(self, own: list[cards.Seen], is_certain: bool) -> None:
        """What was certain once stays: a lost card lists no users."""
        known = {index: each for index, each in self._own.items() if each.is_certain}
        if own and (is_certain or not known):
            self._own = {each.card.index: Device(each.card.index, each.card.address, is_certain) for each in own}
            self._own |= known

    def count(self, nvml: Any) -> None:
        was_counted = {index for index, _ in self._counts}
        self._counted_at = now = round(time.monotonic(), 3)
        for index in list(self._own):
            for kind, count in _counts(nvml, index).items():
                before = self._counts.get((index, kind))
                self._counts[index, kind] = count
                if not count:
                    self._faults.pop((index, kind), None)
                elif before is not None and count > before:
                    self._faults[index, kind] = Fault(kind, time=now)
                elif before is None and not (kind == "link" or index in was_counted):  # unused links are down too
                    self._faults[index, kind] = Fault(kind)

    def found(self, xids: list[tuple[float, Xid]]) -> list[Device]:
        faults = list(self._faults.items())
        found = [
            replace(each, faults=[fault for (on, _), fault in faults if on == index])
            for index, each in list(self._own.items())
        ]
        # The log's PIDs are the host's. One of them shows a card to be the rank's, and that the others are not its.
        named = {xid.address for _, xid in xids if xid.pid and xid.pid == self._pid}
        found += [Device(None, address, faults=[]) for address in sorted(named - {each.address for each in found})]
        for device in found:
            device.is_certain |= device.address in named
            last = {
                (xid.number, self._is_own(xid, device.address in named)): round(at, 3)
                for at, xid in xids
                if xid.address == device.address
            }
            device.faults += [Fault("xid", number, at, is_own) for (number, is_own), at in last.items()]
        return found

    def _is_own(self, xid: Xid, is_named: bool) -> bool | None:
        return xid.pid == self._pid if xid.pid and self._pid and (is_named or procfs.has_the_hosts_pids()) else None


def _counts(nvml: Any, index: int) -> dict[FaultKind, int]:
    found: dict[FaultKind, int] = {"lost": 0, "mute": 0, "reset": 0}

    def ask(question: Any, *arguments: object) -> Any:
        try:
            return question(*arguments)
        except nvml.NVMLError as error:
            if error.value in _ERRORS:
                found[_ERRORS[error.value]] = 1
            return None

    if (card := ask(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
        return found | {"mute": int(not any(found.values()))}  # a card off the bus often gives an "unknown error"
    uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    if (errors := ask(nvml.nvmlDeviceGetTotalEccErrors, card, *uncorrected)) is not None:
        found["ecc"] = errors
    if rows := ask(nvml.nvmlDeviceGetRemappedRows, card):
        found["remap"] = rows[3]
    action = ask(nvml.nvmlDeviceGetFieldValues, card, [_RECOVERY_ACTION])
    if action and action[0].nvmlReturn == 0 and action[0].value.uiVal in _RESETS:
        found["reset"] = 1
    found["link"] = [ask(nvml.nvmlDeviceGetNvLinkState, card, link) for link in range(_MOST_LINKS)].count(0)
    return found
