"""The close look at the cards of the ranks, living and exited."""

from __future__ import annotations

import time
from collections.abc import Sequence

from hangdoc.collect.gpu import cards, kernel_log, usage
from hangdoc.collect.gpu.card_faults import Devices
from hangdoc.collect.rank import RankReader
from hangdoc.collect.system import deadline
from hangdoc.evidence.device import Device
from hangdoc.evidence.lifecycle import ExitedRank
from hangdoc.evidence.snapshot import Rank

_SECONDS = 4.0


def add_devices(readers: Sequence[RankReader], departures: list[ExitedRank]) -> None:
    """`readers` has those that have ended too."""
    for owner, found in deadline.within(_SECONDS, lambda: _look(readers, departures)) or ():
        owner.devices = found


def _look(readers: Sequence[RankReader], departures: list[ExitedRank]) -> list[tuple[Rank | ExitedRank, list[Device]]]:
    living = [(each, mapped) for each in readers if not each.ended and (mapped := usage.mapped_devices(each.pid))]
    if not living:
        return []
    sibling, mapped = living[0]
    listed = usage.ask(cards.listed)
    seen = listed or cards.without_nvml(mapped)
    followed: list[tuple[Rank | ExitedRank, Devices]] = [(reader.rank, reader.devices) for reader, _ in living]
    for reader, mapped in living:
        reader.devices.learn(*cards.of_process(seen, reader.pid, mapped))
    ended = {reader.rank.rank: reader.devices for reader in readers if reader.ended}
    for gone in departures:
        followed.append((gone, devices := ended.get(gone.rank) or Devices(gone.pid)))
        if sibling.rank.rank is not None and (
            card := cards.by_local_rank(seen, sibling.pid, gone.rank - sibling.rank.rank)
        ):
            devices.learn([card], False)
    for _, devices in followed if listed else ():
        usage.ask(devices.count)
    began = time.monotonic() - time.time() + min(reader.started for reader in readers)
    xids = [(at, xid) for at, xid in kernel_log.xids() if at >= began]
    return [(owner, devices.found(xids)) for owner, devices in followed]
