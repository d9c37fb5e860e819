"""Where a rank's time goes: many light samples of the thread that trains."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hangdoc.evidence.device import GpuLoad

Throttle = Literal["heat", "slowdown", "power-brake", "setting"]


class Card(Struct, omit_defaults=True):
    load: GpuLoad | None = None
    megahertz: int | None = None  # of the slowest, if the rank has several
    throttle: Throttle | None = None


class Gauges(Struct, omit_defaults=True):
    """What the host gives the rank. The counts run from its start."""

    starved_seconds: float | None = None  # ready to run, and without a core
    cores: str = ""  # those that it may use, as the kernel lists them
    quota: float | None = None  # in cores: the tightest among its cgroups
    periods: int = 0  # of that quota
    throttled_periods: int = 0
    major_faults: int = 0
    is_swapped: bool = False
    card: Card | None = None


class Tick(Struct, array_like=True):
    time: float  # as Sample.time, and equal for the ranks that were read together
    stack: str | None  # with few of the libraries' frames. None where it changed under the read.
    state: str  # as in ps
    calls: dict[str, tuple[int, int]]  # as Sample.calls
    gauges: Gauges | None = None
